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


def whitener(moments: Moments) -> Tensor:
    """S such that features @ S have unit covariance within classes, ridge included."""
    factor = torch.linalg.cholesky(with_ridge(moments.pooled(), ridge_of(moments)))
    inverse: Tensor = torch.linalg.solve_triangular(factor, torch.eye(moments.width).double(), upper=False).T.float()
    return inverse


class Overfit(NamedTuple):
    """How a linear head of these moments follows their noise, when examples and features are both many."""

    excess: float
    """The logits of new examples spread more widely than those of the stored ones, by this share."""
    noise: float
    """One example's squared distance from its class's true mean, as the head measures it."""


def overfit_of(moments: Moments) -> Overfit:
    ridge, seen = ridge_of(moments), moments.counts > 0
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(with_ridge(moments.pooled(), ridge)))
    fitted = moments.width - ridge * float(inverse.trace())
    examples = float(moments.counts.sum()) / moments.mean_weight
    free = max(examples - int(seen.sum()), 0)
    excess = fitted / max(free - fitted, 1)
    return Overfit(excess, excess * examples)


def linear_rows(moments: Moments, has_bias: bool = True) -> tuple[Tensor, ...]:
    """The head's weight and bias. Without a bias, the weight is the least-squares fit to one-hot labels."""
    seen = moments.counts > 0
    means, within = moments.means.double(), with_ridge(moments.pooled(), ridge_of(moments))
    if not has_bias:
        return (torch.linalg.solve(within + means.T @ means / seen.sum(), means.T).T.float(),)
    centre = means[seen].mean(0)
    weight = torch.cholesky_solve((means - centre).T, torch.linalg.cholesky(within)).T * seen[:, None]
    # A noisy mean lies further from its class, so small classes would lose to large ones. The 1 tempers tiny ones.
    handicap = overfit_of(moments).noise / (moments.sizes + 1)
    bias = torch.where(seen, (handicap - handicap[seen].mean() - (weight * (means + centre)).sum(1)) / 2, NEVER)
    return weight.float(), bias.float()
