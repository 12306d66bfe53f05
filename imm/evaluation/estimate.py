"""Accuracy estimated from stored moments, for classes whose examples are gone."""

import torch
from torch import Tensor

from imm.statistics.moments import Moments
from imm.symmetric import quadratic_form

SAMPLES = 400


class Simulation:
    """A linear head's scores for random samples of each class. The same draws serve every head that is compared."""

    def __init__(self, weight: Tensor, bias: Tensor, moments: Moments, optimism: Tensor) -> None:
        """The moments' classes are the head's first.

        The head was fitted to their noise, so a new example scores less for its own class, by `optimism`.
        """
        self._centres = moments.means @ weight.T + bias
        self._centres.diagonal().sub_(optimism[: len(self._centres)])
        covariance = (quadratic_form(moments.scatter, weight) / moments.counts.sum()).double()
        # It is singular, and rounding can make it indefinite.
        eigenvalues = torch.linalg.eigvalsh(covariance)
        covariance.diagonal().add_(2 * (-eigenvalues[0]).clamp_min(0) + 1e-6 * eigenvalues[-1].abs() + 1e-12)
        # A Cholesky factor is triangular, so new classes do not change the draws of the earlier ones.
        draws = torch.randn(len(weight) + 1, SAMPLES, generator=torch.Generator().manual_seed(0))[: len(weight)]
        # Most mistakes are made on untypical examples, so the draws follow Student's t with four degrees of freedom.
        tails = torch.randn(4, SAMPLES, generator=torch.Generator().manual_seed(1)).square().sum(0).div(2).rsqrt()
        self._noise = (torch.linalg.cholesky(covariance).float() @ (draws * tails)).T

    def match_noise(self, scores: Tensor, labels: Tensor, columns: Tensor) -> None:
        """Make these columns vary within classes as much as they do for real examples that the head has not learnt.

        The stored moments understate that, the more so the fewer examples they rest on.
        """
        members = torch.nn.functional.one_hot(labels.unique(return_inverse=True)[1]).float()
        means = members.T @ scores / members.sum(0)[:, None]
        measured = (scores - members @ means)[:, columns].var(1).sum() / (len(labels) - members.shape[1])
        self._noise *= (measured / self._noise[:, columns].var(1).mean().clamp_min(1e-20)).sqrt()

    def accuracy(self, inflation: float, offset: Tensor | None = None, among: int | None = None) -> Tensor:
        """Each class's accuracy with the noise inflated, `offset` added to the scores, and only the first competing."""
        centres = (self._centres if offset is None else self._centres + offset)[:, :among]
        noise = inflation * self._noise[:, :among]
        return torch.stack([((one + noise).argmax(1) == row).float().mean() for row, one in enumerate(centres)])

    def inflation_for(self, accuracy: Tensor, weights: Tensor, offset: Tensor) -> float:
        """The inflation at which the weighted mean accuracy is as measured."""
        low, high = 0.25, 8.0
        for _ in range(7):
            middle = (low * high) ** 0.5
            too_good = weights @ (self.accuracy(middle, offset) - accuracy) > 0
            low, high = (middle, high) if too_good else (low, middle)
        return float((low * high) ** 0.5)
