"""What a first task with few classes also learns, so that its features keep more than those classes need."""

import math

from torch import Tensor, nn

from imm.data.examples import Examples
from imm.methods.auto.probe import sample_of

# This many classes ask for varied features by themselves, and a network that also reconstructs its input
# forgets faster under later anchored training.
ENOUGH_CLASSES = 10
RECONSTRUCTION = 12.0
RECONSTRUCTED_VALUES = 1024


class Reconstruction(nn.Module):
    """Recover the input from the features by a linear map."""

    def __init__(self, width: int, sample: Tensor, strength: float) -> None:
        super().__init__()
        targets = _thumbnails(sample)
        self.strength, self.centre = strength, targets.mean(0)
        self.spread = float(targets.var(0, correction=0).mean().sqrt()) or 1.0
        self.decoder = nn.Linear(width, len(self.centre)).to(sample)

    def loss(self, features: Tensor, inputs: Tensor) -> Tensor:
        targets = (_thumbnails(inputs) - self.centre) / self.spread
        return self.strength * nn.functional.mse_loss(self.decoder(features), targets)


def reconstruction_for(head: nn.Linear, examples: Examples) -> Reconstruction | None:
    """None unless the classes are few and the inputs real-valued."""
    sample = next(sample_of(examples, 256).batches(256, device=head.weight.device))[0]
    need = 1 - len(examples.labels.unique()) / ENOUGH_CLASSES
    if need <= 0 or not isinstance(sample, Tensor) or not sample.is_floating_point():
        return None
    return Reconstruction(head.in_features, sample, RECONSTRUCTION * need)


def _thumbnails(inputs: Tensor) -> Tensor:
    """The inputs as flat vectors, averaged down to about `RECONSTRUCTED_VALUES` values."""
    if inputs[0].numel() <= RECONSTRUCTED_VALUES:
        return inputs.flatten(1)
    if inputs.ndim == 4:
        side = max(1, math.isqrt(RECONSTRUCTED_VALUES // inputs.shape[1]))
        stride = [math.ceil(size / side) for size in inputs.shape[2:]]
        return nn.functional.avg_pool2d(inputs, stride).flatten(1)
    return nn.functional.avg_pool1d(inputs.flatten(1), math.ceil(inputs[0].numel() / RECONSTRUCTED_VALUES))
