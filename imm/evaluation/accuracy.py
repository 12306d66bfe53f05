"""A model's accuracy on examples."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from imm.data.examples import Examples
from imm.data.passes import batch_size_for as batch_size_for
from imm.data.passes import in_order
from imm.data.stores import Inputs
from imm.hardware import device_of, fast_products
from imm.models.convolutions import fast_convolutions
from imm.models.outputs import evaluating, logits_of
from imm.training.losses import Softmaxes, restrictor


class Score(NamedTuple):
    accuracy: float
    loss: float


@torch.no_grad()
def logit_batches(model: nn.Module, examples: Examples) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield logits and labels in order, from the model in evaluation mode."""

    def logits(inputs: Inputs) -> Tensor:
        with fast_products():
            return logits_of(model, inputs)

    with evaluating(model), fast_convolutions(model, fixed=True):
        yield from in_order(logits, examples, device_of(model))


def score(model: nn.Module, examples: Examples, softmaxes: Softmaxes = ()) -> Score:
    """The accuracy from 0 to 1 and the mean cross-entropy. Labels index the model's outputs."""
    restrict = restrictor(softmaxes, device_of(model))
    right, loss = torch.zeros(2, device=device_of(model)).unbind()
    for logits, labels in logit_batches(model, examples):
        logits = restrict(logits.float(), labels)
        right += (logits.argmax(1) == labels).sum()
        loss += nn.functional.cross_entropy(logits, labels, reduction="sum")
    return Score(right.item() / len(examples), loss.item() / len(examples))
