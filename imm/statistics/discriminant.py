"""Linear discriminant analysis (LDA) of class moments, with exact leave-one-out scores."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from imm.models.classifier import NEVER
from imm.statistics.moments import Moments
from imm.symmetric import unpack, upper_half


class _Solver:
    """A covariance's Cholesky factor. Several steps in a row solve for the same rows, so the latest are kept."""

    def __init__(self, moments: Moments, ridge: float) -> None:
        self.moments, self.ridge = moments, ridge
        # LAPACK reads one half and works in place, given the transpose. Other devices' solvers get the whole matrix.
        in_place = moments.scatter.is_cpu
        covariance = (upper_half if in_place else unpack)(moments.scatter / moments.counts.sum(), moments.width).T
        # With one example a class there is no spread within classes, and the means set the scale.
        between = moments.means[moments.counts > 0].var(0, correction=0).mean()
        variance = torch.maximum(covariance.diagonal().mean(), 1e-2 * between).clamp_min(1e-12)
        covariance.diagonal().add_(ridge * variance)
        self.factor: Tensor = torch.linalg.cholesky(covariance, out=covariance if in_place else None)
        self._solved: deque[tuple[Tensor, Tensor]] = deque(maxlen=3)

    def whitened(self, rows: Tensor) -> Tensor:
        """The result is shared, so never write to it."""
        for known, kept in list(self._solved):
            if torch.equal(known, rows):
                return kept
        whitened: Tensor = torch.linalg.solve_triangular(self.factor, rows.T, upper=False).T
        self._solved.append((rows, whitened))
        return whitened


# A search for the ridge tries one on each side of the best.
_latest: deque[_Solver] = deque(maxlen=3)


@dataclass(frozen=True)
class Discriminant:
    """Each class is a Gaussian, and all share one covariance. Scores are log-likelihoods, up to a constant."""

    moments: Moments
    ridge: float
    """The share of the mean variance that is added to the covariance's diagonal."""
    least_examples: int = 1
    """A class with fewer is not served."""

    @cached_property
    def served(self) -> Tensor:
        return self.moments.sizes > self.least_examples - 0.5

    @cached_property
    def centre(self) -> Tensor:
        return self.served.to(self.moments.means) @ self.moments.means / self.served.sum().clamp_min(1)

    @property
    def factor(self) -> Tensor:
        """The covariance's Cholesky factor."""
        return self._solver.factor

    @cached_property
    def _solver(self) -> _Solver:
        """Several steps in a row need the same one."""
        for solver in list(_latest):
            if solver.ridge == self.ridge and solver.moments.equals(self.moments):
                return solver
        _latest.append(solver := _Solver(self.moments, self.ridge))
        return solver

    def rows(self, spread: float) -> tuple[Tensor, Tensor]:
        """The weight and bias that give the scores. `spread` is as `left_out` measures it."""
        means = (self.moments.means - self.centre) * self.served[:, None]
        whitened = self._solver.whitened(means)
        weight = torch.linalg.solve_triangular(self.factor, whitened, upper=False, left=False)
        bias = self._allowance(spread, self.moments.sizes) - whitened.square().sum(1) / 2 - weight @ self.centre
        return weight, bias.masked_fill(~self.served, NEVER)

    def left_out(self, features: Tensor, labels: Tensor, spread: float | None = None) -> tuple[Tensor, float]:
        """The scores that each example would get from moments without it, and the `spread`.

        The examples must be in the moments, and their classes must have others. Taking one out changes the covariance
        by a matrix of rank one, so the Sherman-Morrison formula gives its distances without another factorisation.
        The spread is an example's mean squared distance from its class.
        """
        moments, total = self.moments, self.moments.counts.sum()
        points = self._solver.whitened(features - self.centre)
        # The last mean is the centre, whose distance is the constant that scores leave out.
        means = torch.nn.functional.pad(self._solver.whitened(moments.means - self.centre), (0, 0, 0, 1))
        own = points - means[labels]
        inflation = (moments.counts / (moments.counts - 1).clamp_min(1e-3))[labels, None]
        length = own.square().sum(1, keepdim=True)
        slack = (1 - inflation * length / total).clamp_min(1e-5)
        along = (own * points).sum(1, keepdim=True) - own @ means.T
        norms = points.square().sum(1, keepdim=True)
        distances = means.square().sum(1) - 2 * points @ means.T + inflation * along.square() / (total * slack)
        own_distance = inflation.square() * length / slack
        distances = distances.scatter(1, labels[:, None], own_distance - norms)
        spread = float((own_distance / inflation).mean()) if spread is None else spread
        sizes = moments.sizes - torch.nn.functional.one_hot(labels, len(moments.classes))
        scores = (distances[:, -1:] - distances[:, :-1]) / 2 + self._allowance(spread, sizes)
        return scores.masked_fill(~self.served, NEVER), spread

    @staticmethod
    def _allowance(spread: float, sizes: Tensor) -> Tensor:
        """The mean of few examples is noisy, and so lies further from everything. This makes up for it.

        One example is added to each size, so that the allowance of a class with one or two stays moderate.
        """
        return spread / (2 * (sizes.clamp_min(0) + 1))
