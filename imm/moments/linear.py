"""The linear head of class moments: linear discriminant analysis, with all classes equally likely."""

from typing import NamedTuple

import torch
from torch import Tensor

from imm.moments.classes import Moments, with_ridge

NEVER = -1e4
"""The logit of a class that has no examples."""


def ridge_of(moments: Moments) -> float:
    """What is added to a covariance's diagonal: its mean variance times d / (N + d), for N examples."""
    within = float(moments.pooled().diagonal().mean())
    # With one example a class there is no spread within classes, and the means set the scale.
    between = float(moments.means[moments.counts > 0].var(0, correction=0).mean())
    share = moments.width / (float(moments.counts.sum()) + moments.width)
    return max(max(share, 1e-3) * max(within, 1e-2 * between), 1e-20)


def _factor(moments: Moments) -> Tensor:
    """The Cholesky factor of the covariance within classes, ridge included."""
    factor: Tensor = torch.linalg.cholesky(with_ridge(moments.pooled(), ridge_of(moments)))
    return factor


def whitener(moments: Moments) -> Tensor:
    """S such that features @ S have unit covariance within classes, ridge included."""
    factor = _factor(moments)
    inverse: Tensor = torch.linalg.solve_triangular(factor, torch.eye(moments.width).double(), upper=False).T.float()
    return inverse


class Overfit(NamedTuple):
    """How a linear head of these moments follows their noise, when examples and features are both many."""

    excess: float
    """The logits of new examples spread more widely than those of the stored ones, by this share."""
    noise: float
    """One example's squared distance from its class's true mean, as the head measures it."""


def overfit_of(moments: Moments) -> Overfit:
    return _overfit(moments, _factor(moments))


def _overfit(moments: Moments, factor: Tensor) -> Overfit:
    fitted = moments.width - ridge_of(moments) * float(torch.cholesky_inverse(factor).trace())
    examples = float(moments.counts.sum()) / moments.mean_weight
    free = max(examples - int(moments.counts.count_nonzero()), 0)
    excess = fitted / max(free - fitted, 1)
    return Overfit(excess, excess * examples)


def linear_rows(moments: Moments, has_bias: bool = True) -> tuple[Tensor, ...]:
    """The head's weight and bias. Without a bias, the weight is the least-squares fit to one-hot labels."""
    seen, means = moments.counts > 0, moments.means.double()
    if not has_bias:
        within = with_ridge(moments.pooled(), ridge_of(moments))
        return (torch.linalg.solve(within + means.T @ means / seen.sum(), means.T).T.float(),)
    centre, factor = means[seen].mean(0), _factor(moments)
    weight = torch.cholesky_solve((means - centre).T, factor).T * seen[:, None]
    # A noisy mean lies further from its class, so small classes would lose to large ones. The 1 tempers tiny ones.
    handicap = _overfit(moments, factor).noise / (moments.sizes + 1)
    bias = torch.where(seen, (handicap - handicap[seen].mean() - (weight * (means + centre)).sum(1)) / 2, NEVER)
    return weight.float(), bias.float()
