"""A bounded sample of the current task's features, from which `auto` judges a trunk."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from imm.data.examples import Examples
from imm.evaluation.accuracy import batch_size_for
from imm.hardware import device_of
from imm.models.head import load_posterior
from imm.moments.carry import Carry
from imm.moments.classes import Moments
from imm.moments.features import features_of, linear_head
from imm.moments.linear import linear_rows
from imm.moments.taps import Tap, choose_taps
from imm.posterior import Posterior
from imm.training.losses import Softmaxes, restrictor

SAMPLE = 4096


def split_sample(examples: Examples, size: int = SAMPLE) -> tuple[Examples, Examples]:
    """A fixed random sample of about `size` examples that has every class, and the rest."""
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(0))
    chosen = torch.zeros(len(examples), dtype=torch.bool)
    chosen[order[:size]] = True
    for label in set(examples.labels.tolist()) - set(examples.labels[chosen].tolist()):
        chosen[(examples.labels == label).nonzero()[0]] = True
    return examples.select(chosen.nonzero().flatten()), examples.select((~chosen).nonzero().flatten())


def sample_of(examples: Examples, size: int = SAMPLE) -> Examples:
    return split_sample(examples, size)[0]


def load_weights(model: nn.Module, posterior: Posterior) -> nn.Linear:
    """Load the posterior's mean, without any deep or quadratic head, and return the head's layer."""
    load_posterior(model, posterior)
    return linear_head(model, posterior.head)


def first_taps(model: nn.Module, head: Sequence[str], examples: Examples) -> list[Tap]:
    sample = sample_of(examples, 128)
    inputs, _ = next(sample.batches(max(32, batch_size_for(sample)), device=device_of(model), seed=0))
    return choose_taps(model, linear_head(model, head), inputs)


def moments_before(layer: nn.Linear, previous: Posterior | None, width: int) -> Moments:
    """The earlier tasks' moments of `width` features, with a row for each of this head's outputs."""
    if previous is None:
        return Moments.empty(layer.out_features, width)
    return Moments.of(previous).first(width).grown(layer.out_features)


@dataclass(frozen=True)
class Probe:
    """One trunk's features of a sample of the training examples, and of a sample of the held-out ones."""

    features: Tensor
    labels: Tensor
    held_out: Tensor
    held_out_labels: Tensor

    @classmethod
    def run(
        cls, model: nn.Module, head: Sequence[str], taps: Sequence[Tap], train: Examples, validation: Examples
    ) -> "Probe":
        train, validation = sample_of(train), sample_of(validation)
        features = features_of(model, head, taps, train)
        held_out = features_of(model, head, taps, validation) if len(validation) else features[:0]
        return cls(features, train.labels, held_out, validation.labels)

    @property
    def width(self) -> int:
        return self.features.shape[1]

    def carry(self, moments: Moments, before: "Probe") -> tuple[Moments, float | None]:
        """Move moments from the trunk of `before` to this one. The error is None with nothing held out."""
        carry = Carry.fit(before.features, self.features)
        carried = carry(moments)
        if not len(self.held_out):
            return carried, None
        return carried, carry.error(before.held_out, self.held_out, carried.add([(self.features, self.labels)]))

    def linear_logits(self, moments: Moments) -> Tensor:
        return nn.functional.linear(self.held_out, *linear_rows(moments))

    def restricted(self, logits: Tensor, softmaxes: Softmaxes) -> Tensor:
        return restrictor(softmaxes, logits.device)(logits, self.held_out_labels)

    def logits(self, earlier: Moments, softmaxes: Softmaxes) -> Tensor:
        """Of the held-out examples, under the linear head of `earlier` and this sample."""
        return self.restricted(self.linear_logits(earlier.add([(self.features, self.labels)])), softmaxes)

    def accuracy(self, earlier: Moments, softmaxes: Softmaxes) -> float:
        """NaN with nothing held out."""
        return float((self.logits(earlier, softmaxes).argmax(1) == self.held_out_labels).float().mean())
