"""Drift compensation: carrying class moments across a change of the backbone, without the classes' examples."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from imm.posterior import Posterior
from imm.statistics.moments import Moments
from imm.symmetric import add_to_diagonal, packed_gram, unpack

_LARGE = ("basis", "slopes", "noise")


@dataclass(frozen=True)
class Drift:
    """New features = old + old @ basis @ slopes + offset, plus noise with the covariance noiseᵀ noise + diag(rest)."""

    basis: Tensor
    slopes: Tensor
    offset: Tensor
    noise: Tensor
    rest: Tensor
    error: Tensor
    """The variance that the map misses on examples that it was not fitted on, as a share of the features'."""

    @classmethod
    def fit(cls, before: Tensor, after: Tensor, ridge: float, rank: int) -> "Drift":
        """A ridge regression of the features' change, so a direction that these examples lack stays as it is.

        `ridge` is relative to an example's mean squared norm. The noise is that of the leave-one-out residuals.
        """
        centred, change = before - before.mean(0), after - before
        shift = change.mean(0)
        change = change - shift
        energies, left = _principal(centred, rank)
        penalty = ridge * centred.square().sum(1).mean() + 1e-20
        shrinkage = energies / (energies + penalty)
        explained = left.T @ change
        leverage = left.square() @ shrinkage + 1 / len(before)
        missed = (change - left @ (shrinkage[:, None] * explained)) / (1 - leverage).clamp_min(1e-2)[:, None]
        missed = missed / len(before) ** 0.5
        basis = centred.T @ left / energies.sqrt()
        slopes = (energies.sqrt() / (energies + penalty))[:, None] * explained
        noise = _principal(missed, rank // 2)[1].T @ missed
        # These are stored in half the space, and the rest is worked out for what is stored.
        basis, slopes, noise = (one.bfloat16().to(before) for one in (basis, slopes, noise))
        rest = (missed.square().sum(0) - noise.square().sum(0)).clamp_min(0)
        error = missed.square().sum() / after.var(0, correction=0).sum().clamp_min(1e-20)
        return cls(basis, slopes, shift - before.mean(0) @ basis @ slopes, noise, rest, error)

    @classmethod
    def of(cls, posterior: Posterior) -> "Drift":
        return cls(**{name: tensor.float() for name, tensor in posterior.moments.items()})

    def stored(self) -> Posterior:
        tensors = {name: one.bfloat16() if name in _LARGE else one for name, one in vars(self).items()}
        return Posterior({}, moments=tensors, details={"carry_error": float(self.error)})

    def __call__(self, moments: Moments) -> Moments:
        basis, slopes, offset, noise, rest = (one.to(moments.means) for one in list(vars(self).values())[:-1])
        along, examples = unpack(moments.scatter, moments.width) @ basis, moments.counts.sum()
        half = along.T + (along.T @ basis) @ slopes / 2
        scatter = packed_gram(torch.cat([half, slopes, examples * noise]), torch.cat([slopes, half, noise]))
        add_to_diagonal(scatter.add_(moments.scatter), examples * rest)
        means = (moments.means + moments.means @ basis @ slopes + offset) * (moments.counts > 0)[:, None]
        return replace(moments, means=means, scatter=scatter)


def _principal(rows: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The largest squared singular values that are not rounding errors, and their left singular vectors."""
    energies, vectors = torch.linalg.eigh(rows @ rows.T)
    kept = (energies > 1e-6 * energies[-1].clamp_min(1e-20)).nonzero().flatten()[-rank:]
    return energies[kept], vectors[:, kept]
