"""Fitting the weights of a sum of logits, so that probabilities mean what they say."""

from dataclasses import dataclass

import torch
from torch import Tensor

from imm.models.classifier import NEVER

MISTAKES = 0.25


@dataclass(frozen=True)
class Mixture:
    """A Gaussian belief about each term's weight. A small task then moves the weights less than a large one."""

    weights: tuple[float, ...]
    precision: tuple[tuple[float, ...], ...]

    @classmethod
    def unknown(cls, scores: Tensor) -> "Mixture":
        """A weak belief about the weight of these scores: that a typical one should be about 1."""
        size = float(scores[scores > NEVER].square().mean().sqrt().nan_to_num(1.0)) + 1e-6
        return cls((1 / size,), ((1e-2 * size**2,),))

    @classmethod
    def starting_from(cls, first: float) -> "Mixture":
        """A first weight that is held loosely, and a second that starts at 0."""
        return cls((first, 0.0), ((4 / first**2, 0.0), (0.0, 4.0)))

    def faded(self, share: float) -> "Mixture":
        return Mixture(self.weights, tuple(tuple(share * one for one in row) for row in self.precision))

    def losses(self, terms: Tensor, offset: Tensor, labels: Tensor) -> Tensor:
        """Each example's cross-entropy once the weights are fitted to these examples."""
        logits = self.fitted(terms, offset, labels).logits(terms, offset)
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    def logits(self, terms: Tensor, offset: Tensor) -> Tensor:
        """`terms` is [terms, examples, classes]. Where the first is `NEVER`, so is the result."""
        summed = (terms.new_tensor(self.weights)[:, None, None] * terms).sum(0) + offset
        return summed.masked_fill(terms[0] <= NEVER, NEVER)

    def fitted(self, terms: Tensor, offset: Tensor, labels: Tensor) -> "Mixture":
        """The belief after these examples, by Newton's method. No weight is negative."""
        if not len(labels):
            return self
        possible, labels = (terms[0] > NEVER).cpu(), labels.cpu()
        terms, offset = terms.cpu().double() * possible, offset.cpu().double().masked_fill(~possible, -torch.inf)
        # Even examples that are all classified right leave room for a mistake (Platt 1999), to the likeliest rival.
        targets = torch.zeros_like(offset).scatter_(1, labels[:, None], 1.0)
        rivals = terms[0].masked_fill(~possible | targets.bool(), -torch.inf)
        doubt = MISTAKES * (possible.sum(1, keepdim=True) > 1) / (len(labels) + 2)
        targets = (targets * (1 - doubt)).scatter_add_(1, rivals.argmax(1, keepdim=True), doubt.double())
        wanted = (targets * terms).sum((1, 2))
        start, precision = terms.new_tensor(self.weights), terms.new_tensor(self.precision)
        floor = torch.zeros_like(start).index_fill_(0, torch.tensor(0), 1e-2 * self.weights[0])

        def loss(weights: Tensor) -> Tensor:
            normaliser: Tensor = (torch.tensordot(weights, terms, 1) + offset).logsumexp(1).sum()
            return normaliser - weights @ wanted + (weights - start) @ precision @ (weights - start) / 2

        weights = start
        for _ in range(30):
            chances = (torch.tensordot(weights, terms, 1) + offset).softmax(1)
            expected = (chances * terms).sum(2)
            curvature = (chances * terms).flatten(1) @ terms.flatten(1).T - expected @ expected.T + precision
            slope = expected.sum(1) - wanted + precision @ (weights - start)
            free = (weights > floor) | (slope < 0)
            step = torch.zeros_like(weights)
            step[free] = torch.linalg.solve(curvature[free][:, free], slope[free])
            tried, before = (torch.maximum(weights - step / 2**half, floor) for half in range(12)), loss(weights)
            if (better := next((one for one in tried if loss(one) < before - 1e-4), None)) is None:
                break
            weights = better
        return Mixture(tuple(weights.tolist()), tuple(map(tuple, curvature.tolist())))
