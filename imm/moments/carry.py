"""Carrying class moments across a change of the trunk, without the classes' examples."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from imm.moments.classes import Moments, with_ridge
from imm.moments.linear import whitener

RIDGE = 0.1


@dataclass(frozen=True)
class Carry:
    """new features = old features @ matrix + offset, plus noise with the covariance `residual`."""

    matrix: Tensor
    offset: Tensor
    residual: Tensor

    @classmethod
    def fit(cls, before: Tensor, after: Tensor) -> "Carry":
        """Ridge regression of the features' change, so a direction that the examples lack stays as it is."""
        centred, change = before - before.mean(0), after - before
        drift = change.mean(0)
        change -= drift
        spread = centred.T @ centred
        ridge = max(RIDGE * float(spread.diagonal().mean()), 1e-30)
        slope = torch.linalg.solve(with_ridge(spread, ridge), (centred.T @ change).double()).float()
        missed = change - centred @ slope
        return cls(slope + torch.eye(len(slope)), drift - before.mean(0) @ slope, missed.T @ missed / len(missed))

    def __call__(self, moments: Moments) -> Moments:
        seen = moments.counts > 0
        covariances = moments.covariances.clone()
        for row in [0] if moments.is_pooled else seen.nonzero().flatten().tolist():
            covariances[row] = torch.addmm(self.residual, self.matrix.T, covariances[row] @ self.matrix)
        return replace(
            moments, means=(moments.means @ self.matrix + self.offset) * seen[:, None], covariances=covariances
        )

    def error(self, before: Tensor, after: Tensor, moments: Moments) -> float:
        """The share of these features' spread that the map misses, as the head of `moments` weighs it.

        0 is exact, and 1 is no better than guessing the mean. Give it examples that it was not fitted on.
        """
        scale = whitener(moments)
        missed = (after - before @ self.matrix - self.offset) @ scale
        spread = (after - moments.counts @ moments.means / moments.counts.sum()) @ scale
        return float(missed.square().sum() / spread.square().sum().clamp_min(1e-30))
