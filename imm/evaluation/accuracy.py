"""A model's accuracy on examples."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from imm.data.examples import Examples
from imm.hardware import device_of, fast_products
from imm.models.outputs import evaluating, logits_of
from imm.models.small_maps import fast_small_maps
from imm.training.losses import Softmaxes, restrictor

_VALUES_IN_BATCH = 2**20


class Score(NamedTuple):
    accuracy: float
    loss: float


def batch_size_for(examples: Examples) -> int:
    """A batch size for passes without gradients that keeps activations small, whatever the input's size."""
    inputs, _ = next(iter(examples.select(torch.arange(1)).batches(1)))
    return max(8, min(1024, _VALUES_IN_BATCH // inputs.numel())) if isinstance(inputs, Tensor) else 32


@torch.no_grad()
def logit_batches(model: nn.Module, examples: Examples) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield logits and labels in order, from the model in evaluation mode."""
    with evaluating(model), fast_small_maps(model):
        for inputs, labels in examples.batches(batch_size_for(examples), device=device_of(model)):
            with fast_products():
                logits = logits_of(model, inputs)
            yield logits, labels


def score(model: nn.Module, examples: Examples, softmaxes: Softmaxes = ()) -> Score:
    """The accuracy from 0 to 1 and the mean cross-entropy. Labels index the model's outputs."""
    restrict = restrictor(softmaxes, device_of(model))
    right, loss = torch.zeros(2, device=device_of(model)).unbind()
    for logits, labels in logit_batches(model, examples):
        logits = restrict(logits.float(), labels)
        right += (logits.argmax(1) == labels).sum()
        loss += nn.functional.cross_entropy(logits, labels, reduction="sum")
    return Score(right.item() / len(examples), loss.item() / len(examples))
