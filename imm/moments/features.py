"""A model's features: what its head is given, and then what its taps hear."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import torch
from torch import Tensor, nn

from imm.data.examples import Examples
from imm.errors import ImmError
from imm.evaluation.accuracy import batch_size_for
from imm.hardware import device_of
from imm.models.head import head_layer
from imm.models.outputs import Inputs, evaluating, logits_of
from imm.models.small_maps import fast_small_maps
from imm.moments.taps import Listener, Tap


def linear_head(model: nn.Module, head: Sequence[str]) -> nn.Linear:
    layer = head_layer(model, head) if head else None
    if not isinstance(layer, nn.Linear):
        raise ImmError("Class moments need a model that ends in nn.Linear. Use another learner and merge.")
    return layer


def features_and_logits(
    model: nn.Module, head: Sequence[str], inputs: Inputs, taps: Sequence[Tap] = ()
) -> tuple[Tensor, Tensor]:
    seen: list[Tensor] = []
    with (
        closing(Listener(model, taps)) as listener,
        linear_head(model, head).register_forward_pre_hook(lambda _, args: seen.append(args[0])),
    ):
        logits = logits_of(model, inputs)
    if len(seen) != 1 or seen[0].shape[:-1] != logits.shape[:-1]:
        raise ImmError("Class moments need a head that is called once, on one feature vector an example.")
    return listener.features(seen[0]), logits


@torch.no_grad()
def feature_batches(
    model: nn.Module, head: Sequence[str], taps: Sequence[Tap], examples: Examples
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield float32 features and labels in order, on the CPU, from the model in evaluation mode."""
    if not len(examples):
        return
    with evaluating(model), fast_small_maps(model):
        for inputs, labels in examples.batches(batch_size_for(examples), device=device_of(model)):
            features = features_and_logits(model, head, inputs, taps)[0].float().cpu()
            if not features.isfinite().all():
                raise ImmError("The model's features hold NaN or infinity. Check the inputs and the weights.")
            yield features, labels.cpu()


def features_of(model: nn.Module, head: Sequence[str], taps: Sequence[Tap], examples: Examples) -> Tensor:
    return torch.cat([features for features, _ in feature_batches(model, head, taps, examples)])
