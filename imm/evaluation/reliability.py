"""How well predicted probabilities match accuracy, for one network or for draws from a posterior."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from imm.posterior import Posterior

BINS = 10


class Reliability(NamedTuple):
    accuracy: float
    loss: float
    """The mean negative log-likelihood."""
    error: float
    """The expected calibration error: the mean gap between confidence and accuracy over equal-width bins."""
    curve: list[tuple[float, float, int]]
    """The confidence, accuracy and number of examples of each bin that has any."""


def reliability_of(probabilities: Tensor, labels: Tensor) -> Reliability:
    confidence, predicted = probabilities.double().max(1)
    right = (predicted == labels).double()
    bins = (confidence * BINS).long().clamp_max(BINS - 1)
    members = [bins == number for number in bins.unique()]
    curve = [(confidence[one].mean().item(), right[one].mean().item(), int(one.sum())) for one in members]
    error = sum(abs(sure - accuracy) * count for sure, accuracy, count in curve) / len(labels)
    loss = -probabilities.gather(1, labels[:, None]).clamp_min(1e-12).log().mean().item()
    return Reliability(right.mean().item(), loss, error, curve)


def draws(posterior: Posterior, count: int, seed: int = 0) -> Iterator[dict[str, Tensor]]:
    """State dicts drawn from a merge that holds its `variance`."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        state = dict(posterior.mean)
        for name, variance in posterior.variance.items():
            state[name] = state[name] + variance.sqrt() * torch.randn(variance.shape, generator=generator)
        yield {name: state[posterior.tied.get(name, name)] for name in state}
