"""What a first task with few classes also learns, so that its features keep more than those classes need."""

import math

import torch
from torch import Tensor, nn

from imm.auto.probe import sample_of
from imm.data.examples import Examples

# This many classes ask for varied features by themselves, and a network that also reconstructs its input
# forgets faster under later anchored training.
ENOUGH_CLASSES = 10
RECONSTRUCTION = 12.0
RECONSTRUCTED_VALUES = 1024
DECORRELATION = 32


class Reconstruction(nn.Module):
    """Recover the input from the features by a linear map."""

    def __init__(self, width: int, sample: Tensor, strength: float) -> None:
        super().__init__()
        targets = _thumbnails(sample)
        self.strength, self.centre = strength, targets.mean(0)
        self.spread = float(targets.var(0, correction=0).mean().sqrt()) or 1.0
        self.decoder = nn.Linear(width, len(self.centre)).to(sample)

    def show(self, inputs: Tensor) -> tuple[Tensor, slice]:
        """What the model is given, and which of those examples are as they were."""
        return inputs, slice(None)

    def loss(self, features: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
        targets = (_thumbnails(inputs) - self.centre) / self.spread
        return self.strength * nn.functional.mse_loss(self.decoder(features), targets)


class Rotation(Reconstruction):
    """Also treat each quarter turn of each class as a class of its own, and keep the features varied.

    Rotation alone leaves worse features than a random network's when the first classes are hard to tell apart.
    """

    def __init__(self, width: int, sample: Tensor, strength: float, outputs: int) -> None:
        super().__init__(width, sample, strength)
        self.head = nn.Linear(width, 4 * outputs).to(sample)

    def show(self, inputs: Tensor) -> tuple[Tensor, slice]:
        turned = inputs.clone()
        for turns in (1, 2, 3):
            turned[turns::4] = inputs[turns::4].rot90(turns, (2, 3))
        return turned, slice(None, None, 4)

    def loss(self, features: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
        turns = torch.arange(len(labels), device=labels.device) % 4
        turning = nn.functional.cross_entropy(self.head(features), 4 * labels + turns)
        return turning + collapse(features) + super().loss(features, inputs, labels)


def collapse(features: Tensor) -> Tensor:
    """Grows as features correlate or fall silent, as up to half of a wide layer's otherwise do."""
    centred = features.float() - features.float().mean(0)
    scaled = centred / (centred.square().mean(0) + 1e-4).sqrt()
    # The examples' products have the same sum of squares as the features', and are fewer.
    squared_correlation = (scaled @ scaled.T / scaled.numel()).float().square().sum()
    # B examples correlate by 1/B through chance, so a weight above B would pay for silencing features.
    return min(len(features), DECORRELATION) * squared_correlation - 2 * scaled.square().mean()


def side_task(model: nn.Module, head: nn.Linear, examples: Examples) -> Reconstruction | None:
    """Reconstruction of real-valued inputs, with rotation for a convolutional network on square images."""
    sample = next(sample_of(examples, 256).batches(256, device=head.weight.device))[0]
    need = 1 - len(examples.labels.unique()) / ENOUGH_CLASSES
    if need <= 0 or not isinstance(sample, Tensor) or not sample.is_floating_point():
        return None
    is_square = sample.ndim == 4 and sample.shape[2] == sample.shape[3]
    if is_square and any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        return Rotation(head.in_features, sample, RECONSTRUCTION * need, head.out_features)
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
