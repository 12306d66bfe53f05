"""Directions in logit space whose outer products sum to an estimator's curvature.

Backpropagating each direction and summing the squared gradients gives the diagonal Fisher.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from imm.errors import ImmError
from imm.hardware import constant

Estimator = Literal["exact", "sampled", "empirical"]


class Directions:
    """An estimator, over the softmax of the logit columns `outputs` (all of them if None)."""

    def __init__(self, estimator: str, outputs: Sequence[int] | None, seed: int) -> None:
        if estimator not in get_args(Estimator):
            raise ImmError(f"Unknown estimator {estimator!r}: use exact, sampled or empirical.")
        self.estimator = estimator
        self.outputs = None if outputs is None else [int(output) for output in outputs]
        self.generator = torch.Generator().manual_seed(seed)

    def columns(self, classes: int) -> list[int]:
        if self.outputs is None:
            if classes < 2:
                raise ImmError("The model returns one logit, but the Fisher needs one for each class.")
            return list(range(classes))
        if not self.outputs or len(set(self.outputs) & set(range(classes))) != len(self.outputs):
            raise ImmError(f"outputs must be distinct columns from 0 to {classes - 1}, not {self.outputs}.")
        return self.outputs

    def count(self, classes: int) -> int:
        columns = self.columns(classes)
        return len(columns) - 1 if self.estimator == "exact" else 1

    def __call__(self, logits: Tensor, labels: Tensor) -> Iterator[Tensor]:
        """Yield tensors shaped like `logits`, one at a time: there may be thousands."""
        columns = constant(tuple(self.columns(logits.shape[1])), logits.device, torch.int64)
        dtype = torch.promote_types(logits.dtype, torch.float32)
        probabilities = logits.detach()[:, columns].softmax(1, dtype=dtype)
        if self.estimator == "exact":
            directions = _hessian_factor(probabilities)
        elif self.estimator == "sampled":
            directions = _score(probabilities, self._sample(probabilities))
        else:
            directions = _score(probabilities, _positions(labels, columns))
        for direction in directions:
            yield torch.zeros_like(logits).index_copy_(1, columns, direction.to(logits.dtype))

    def _sample(self, probabilities: Tensor) -> Tensor:
        # One uniform number an example, drawn on the CPU: the same for any batch size and device.
        uniform = torch.rand(len(probabilities), 1, generator=self.generator, dtype=torch.float32)
        cumulative = probabilities.cumsum(1)
        return (cumulative[:, :-1] <= uniform.to(cumulative) * cumulative[:, -1:]).sum(1)


def _hessian_factor(probabilities: Tensor) -> Iterator[Tensor]:
    """The C - 1 Cholesky columns of diag(p) - ppᵀ. No subtraction, so confident examples stay exact."""
    tiny = torch.finfo(probabilities.dtype).tiny
    tails = probabilities.flip(1).cumsum(1).flip(1)
    for k in range(probabilities.shape[1] - 1):
        tail, rest = tails[:, k, None], tails[:, k + 1, None]
        column = probabilities / -rest.clamp_min(tiny)
        column[:, :k] = 0
        column[:, k] = 1
        yield column * (probabilities[:, k, None] / tail.clamp_min(tiny) * rest).sqrt()


def _score(probabilities: Tensor, positions: Tensor) -> Iterator[Tensor]:
    """p - onehot, with 1 - p summed from the other classes so that it does not round to zero."""
    others = probabilities.scatter(1, positions[:, None], 0.0)
    yield others.scatter(1, positions[:, None], -others.sum(1, keepdim=True))


def _positions(labels: Tensor, columns: Tensor) -> Tensor:
    if labels.numel() != len(labels):
        raise ImmError("The empirical Fisher needs one class index for each example.")
    found, positions = (labels.reshape(-1, 1) == columns).max(1)
    if not found.all():
        raise ImmError(f"Label {labels[~found][0].item()} is not one of the softmax's outputs.")
    return positions
