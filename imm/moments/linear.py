"""The linear head of class moments: linear discriminant analysis, with all classes equally likely."""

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


def linear_rows(moments: Moments, has_bias: bool = True) -> tuple[Tensor, ...]:
    """The head's weight and bias. Without a bias, the weight is the least-squares fit to one-hot labels."""
    seen = moments.counts > 0
    means, within = moments.means.double(), with_ridge(moments.pooled(), ridge_of(moments))
    if not has_bias:
        return (torch.linalg.solve(within + means.T @ means / seen.sum(), means.T).T.float(),)
    centre = means[seen].mean(0)
    weight = torch.cholesky_solve((means - centre).T, torch.linalg.cholesky(within)).T * seen[:, None]
    bias = torch.where(seen, -(weight * (means + centre)).sum(1) / 2, NEVER)
    return weight.float(), bias.float()
