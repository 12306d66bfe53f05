"""Mode-IMM with each layer's input covariance as the precision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from imm.errors import ImmError
from imm.merging.mean import Mean
from imm.merging.mode import Mode
from imm.merging.rule import MergeRule
from imm.merging.terms import Merged, Terms, total
from imm.statistics.covariance import bias_name, layer_matrix, layer_tensors


@dataclass(frozen=True)
class Cov(MergeRule):
    needs = ("fisher", "covariances")
    running = True

    damping: float = 1e-3
    """The share of its mean diagonal that is added to each covariance."""

    def __post_init__(self) -> None:
        if not self.damping > 0:
            raise ImmError(f"damping must be above 0, not {self.damping}.")

    def merge(self, terms: Terms) -> Merged:
        """W = (Σ αₖWₖPₖ)(Σ αₖPₖ)⁻¹ (RegMean, Jin et al. 2023), with the running sum Σ αₖAₖ.

        Pₖ is Aₖ plus a share of its mean diagonal. That is linear in Aₖ, so merging one task at a time gives the
        merge of all at once. W holds the bias as a last column. Other tensors follow the diagonal rule.
        """
        name, last = terms.name, terms.posteriors[-1]
        layer = name.removesuffix("bias") + "weight" if name.endswith("bias") else name
        diagonal = (Mode() if name in last.fisher else Mean()).merge(terms)
        if all(layer not in posterior.covariances for posterior in terms.posteriors):
            return diagonal
        weights = replace(terms, name=layer)
        weight, bias = _merge_layer(weights, replace(terms, name=bias_name(layer)), self.damping)
        if name != layer:
            assert bias is not None
            return diagonal | {"mean": bias}
        summed = total(alpha * _covariance(terms, number) for number, alpha in enumerate(terms.alpha))
        return diagonal | {"mean": weight, "covariances": summed}


def _merge_layer(weights: Terms, biases: Terms, damping: float) -> tuple[Tensor, Tensor | None]:
    parts = [weights, biases] if biases.name in weights.posteriors[-1].mean else [weights]
    for part in parts:
        part.check_shapes()
    # A head's rows differ in which tasks had their class, and each such set of rows has its own precision.
    alphas = torch.stack([term.alpha.flatten() for term in weights], 1)
    patterns, pattern_of_row = alphas.unique(dim=0, return_inverse=True)
    solution = _solve(parts, patterns[0], damping)
    for number in range(1, len(patterns)):
        rows = pattern_of_row == number
        solution[:, :, rows] = _solve(parts, patterns[number], damping)[:, :, rows]
    return layer_tensors(solution, next(iter(weights)).mean.shape, has_bias=len(parts) == 2)


def _solve(parts: Sequence[Terms], alpha: Tensor, damping: float) -> Tensor:
    weighted = summed = torch.zeros(())
    for number, tensors in enumerate(zip(*parts, strict=True)):
        if alpha[number]:
            precision = _damped(_covariance(parts[0], number), damping).mul_(alpha[number])
            matrix = layer_matrix([term.mean for term in tensors], precision)
            if alpha.count_nonzero() == 1:
                return matrix.clone()
            weighted, summed = weighted + matrix @ precision, summed + precision
    factor, failed = torch.linalg.cholesky_ex(summed)
    if failed.any():
        raise ImmError(f"The covariances of '{parts[0].name}' are not positive semi-definite.")
    return torch.cholesky_solve(weighted.mT, factor).mT


def _damped(covariance: Tensor, damping: float) -> Tensor:
    precision = covariance.clone()
    diagonal = precision.diagonal(dim1=-2, dim2=-1)
    # A layer that saw only zeros has a zero covariance. The tiny floor makes its merge the plain mean.
    diagonal += max(damping * float(diagonal.mean()), 1e-30)
    return precision


def _covariance(terms: Terms, number: int) -> Tensor:
    name, posterior = terms.name, terms.posteriors[number]
    first = next(one for one in terms.posteriors if name in one.covariances)
    if name not in posterior.covariances:  # this task never called the layer
        return torch.zeros_like(first.covariances[name], dtype=torch.float64)
    covariance = posterior.covariances[name]
    columns = math.prod(posterior.mean[name].shape[1:]) + (bias_name(name) in posterior.mean)
    blocks = first.covariances[name].shape[:2]
    expected = [*blocks, *[math.ceil(columns / blocks[-1])] * 2]
    if list(covariance.shape) != expected:
        raise ImmError(
            f"The covariance of '{name}' in posterior {number + 1} has shape {list(covariance.shape)}, not {expected}."
        )
    if not covariance.isfinite().all():
        raise ImmError(f"The covariance of '{name}' in posterior {number + 1} holds NaN or infinity.")
    return covariance.double()
