"""Format 1, in which release 0.1.0 stored a model of `auto`, turned into format 2.

Such a model names one of four heads in `details["head"]`. A trained or linear head is the network's own last layer.
A deep or quadratic one reads that layer's input and then the `taps`, which are earlier layers' inputs. The `moments`
are of those features, with a covariance for each class or one pooled over all.

Every number here belongs to one of the two formats, so none follows a default that is set elsewhere.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from imm.posterior import Posterior

STATISTICS = ("features", "moments", "calibration")
_OLD_DETAILS = ("head", "taps", "training", "carry_error", "merge")
_NEVER = -1e4
_BAND = 64
_COSINES, _DRAWS, _FREQUENCY = 2048, 2048, 0.7


def is_format_1(posterior: Posterior) -> bool:
    return "taps" in posterior.details and bool(posterior.moments)


def with_readout(posterior: Posterior) -> Posterior:
    """The model as format 2 serves it. One that is in that format already is returned as it is."""
    if not is_format_1(posterior):
        return posterior
    return _weights(posterior) | _head(posterior)


def state_part(old: Posterior, name: str) -> Posterior:
    """The `weights`, the `head` or one of the `STATISTICS` of the state that the next task builds on."""
    parts = {"weights": _weights, "head": _head, "features": _layout, "moments": _moments, "calibration": _calibration}
    return parts[name](old)


def head_rows(calibrated: Posterior) -> Posterior:
    """What a `head` run of format 1 holds. The last layer has a linear head's rows under a deep or quadratic one."""
    kind, rows = calibrated.details["head"], {name: calibrated.mean[name] for name in calibrated.head}
    if kind != "trained":
        narrow = _Gaussians.of(calibrated, calibrated.shape("mean", calibrated.head[0])[1])
        found = narrow.linear_rows(has_bias=len(rows) == 2)
        rows = {name: tensor.to(rows[name].dtype) for name, tensor in zip(rows, found, strict=True)}
    deep = _Gaussians.of(calibrated).linear_rows() if kind == "deep" else ()
    return Posterior(rows, moments=dict(zip(("deep_weight", "deep_bias"), deep, strict=False)))


@dataclass(frozen=True)
class _Gaussians:
    counts: Tensor
    sizes: Tensor
    means: Tensor
    covariances: Tensor
    pooled: Tensor

    @classmethod
    def of(cls, old: Posterior, width: int | None = None) -> "_Gaussians":
        counts, covariances = old.moments["counts"], old.moments["covariances"][:, :width, :width]
        is_pooled = len(covariances) < len(counts)
        pooled = covariances[0] if is_pooled else torch.tensordot(counts / counts.sum(), covariances, 1)
        return cls(counts, old.moments["sizes"], old.moments["means"][:, :width], covariances, pooled)

    @property
    def share(self) -> float:
        """The ridge as a share of the mean variance: d / (N + d), for N examples of d features."""
        return max(len(self.pooled) / (float(self.counts.sum()) + len(self.pooled)), 1e-3)

    @cached_property
    def ridge(self) -> float:
        between = float(self.means[self.counts > 0].var(0, correction=0).mean())
        return max(self.share * max(float(self.pooled.diagonal().mean()), 1e-2 * between), 1e-20)

    @property
    def spread(self) -> float:
        """One example's expected squared distance from its class's true mean, as a linear head measures it."""
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(self.widened(self.pooled)))
        fitted = len(inverse) - self.ridge * float(inverse.trace())
        examples = float(self.counts.sum() ** 2 / (self.counts.square() / self.sizes.clamp_min(1)).sum())
        return examples * fitted / max(examples - int(self.counts.count_nonzero()) - fitted, 1)

    def widened(self, covariance: Tensor) -> Tensor:
        return covariance.double() + self.ridge * torch.eye(len(covariance), dtype=torch.float64)

    def linear_rows(self, has_bias: bool = True) -> tuple[Tensor, ...]:
        seen, means, within = self.counts > 0, self.means.double(), self.widened(self.pooled)
        if not has_bias:
            return (torch.linalg.solve(within + means.T @ means / seen.sum(), means.T).T.float(),)
        centre, factor = means[seen].mean(0), torch.linalg.cholesky(within)
        weight = torch.cholesky_solve((means - centre).T, factor).T * seen[:, None]
        allowance = self.spread / (self.sizes + 1)
        bias = (allowance - allowance[seen].mean() - (weight * (means + centre)).sum(1)) / 2
        return weight.float(), torch.where(seen, bias, _NEVER).float()

    def scales(self) -> Tensor:
        """For each class, the matrix that whitens its features. A small class borrows its shape from the others."""
        width, scales = len(self.pooled), []
        for count, own in zip(self.counts.tolist(), self.covariances, strict=True):
            factor = torch.linalg.cholesky(self.widened(own.lerp(self.pooled, (width / (count + width)) ** 2)))
            scales.append(torch.linalg.solve_triangular(factor.float(), torch.eye(width), upper=False).T)
        return torch.stack(scales)


def _weights(old: Posterior) -> Posterior:
    details = {name: value for name, value in old.details.items() if name not in _OLD_DETAILS}
    trains = {"trains": "head"} if old.details["head"] == "trained" else {}
    return replace(old, covariances={}, moments={}, details=details | trains)


def _readings(old: Posterior) -> list[list[object]]:
    return [[old.head[0].rpartition(".")[0], 1, 1.0, False], *([*tap, True] for tap in old.details["taps"])]


def _head(old: Posterior) -> Posterior:
    if old.details["head"] == "deep":
        weight, bias = old.moments["deep_weight"], old.moments["deep_bias"]
        head = {"weight": weight, "bias": bias, "rows": torch.arange(len(bias)), "trust": torch.zeros(len(bias))}
    elif old.details["head"] == "quadratic":
        gaussians = _Gaussians.of(old)
        head = {"served": gaussians.counts > 0, "means": gaussians.means, "scales": gaussians.scales()}
    else:
        return Posterior({})
    readout = {f"head.{name}": tensor for name, tensor in head.items()}
    return Posterior({}, readout=readout, details={"readings": _readings(old)})


def _layout(old: Posterior) -> Posterior:
    cosines = _cosines(_Gaussians.of(old)) if old.details["head"] == "quadratic" else {}
    readout = {f"features.cosines.{name}": tensor for name, tensor in cosines.items()}
    return Posterior({}, readout=readout, details={"readings": _readings(old)})


def _cosines(gaussians: _Gaussians) -> dict[str, Tensor]:
    """Format 2 has only linear heads. One on random cosines of the features can still tell classes by their shapes."""
    width, seeded = len(gaussians.pooled), torch.Generator().manual_seed(0)
    variances, directions = torch.linalg.eigh(gaussians.widened(gaussians.pooled))
    damping = (directions * (variances + variances.mean()).rsqrt() @ directions.T).float()
    projection = damping @ torch.randn(width, _COSINES, generator=seeded)
    spread = (projection * (gaussians.pooled @ projection)).sum(0).mean().sqrt().clamp_min(1e-12)
    scale = math.sqrt(_COSINES / 2 / max(float(gaussians.pooled.trace()), 1e-12))
    return {
        "used": torch.arange(width),
        "projection": _FREQUENCY * projection / spread,
        "phase": 2 * math.pi * torch.rand(_COSINES, generator=seeded),
        "scale": torch.full((width,), scale),
    }


def _moments(old: Posterior) -> Posterior:
    gaussians = _Gaussians.of(old)
    means, scatter = gaussians.means, gaussians.counts.sum() * gaussians.pooled
    if old.details["head"] == "quadratic":
        means, scatter = _moments_with_cosines(gaussians, _cosines(gaussians))
    bands = [scatter[start : start + _BAND, start:].flatten() for start in range(0, len(scatter), _BAND)]
    moments = {"counts": gaussians.counts, "sizes": gaussians.sizes, "means": means, "scatter": torch.cat(bands)}
    return Posterior({}, moments=moments, classes=old.classes, head=())


def _moments_with_cosines(gaussians: _Gaussians, cosines: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The class means and the scatter that the cosines and the scaled features have, if each class is Gaussian."""
    projection, scale, means = cosines["projection"].double(), cosines["scale"].double(), []
    scatter = torch.zeros(2 * [projection.shape[1] + len(scale)], dtype=torch.float64)
    for count, mean, own in zip(gaussians.counts, gaussians.means.double(), gaussians.covariances, strict=True):
        along = own.double() @ projection
        shared, angle = projection.T @ along, mean @ projection + cosines["phase"]
        # For a Gaussian z, the mean of cos z is cos(mean) exp(-variance / 2). Products of cosines are sums of those.
        fading = -shared.diagonal() / 2
        both = fading[:, None] + fading
        among = ((both + shared).exp() - both.exp()) * (angle[:, None] - angle).cos()
        among += ((both - shared).exp() - both.exp()) * (angle[:, None] + angle).cos()
        across = -scale[:, None] * along * angle.sin() * fading.exp()
        blocks = [torch.cat([among / 2, across.T], 1), torch.cat([across, scale[:, None] * own * scale], 1)]
        scatter += count * torch.cat(blocks)
        means.append(torch.cat([angle.cos() * fading.exp(), scale * mean]) * (count > 0))
    return torch.stack(means).float(), scatter.float()


def _calibration(old: Posterior) -> Posterior:
    """The numbers with which the old head answered. They rest on no examples, so the next task fits them anew."""
    gaussians = _Gaussians.of(old)
    details: dict[str, object] = {"ridge": gaussians.share, "spread": gaussians.spread, "alone": 1.0}
    if old.details["head"] == "trained":
        details |= {"together": {"weights": [0.01, 1.0], "precision": [[4.0, 0.0], [0.0, 4.0]]}, "trusted": True}
    return Posterior({}, details=details)
