"""The features of the current task's examples under some weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from imm.data.examples import Examples
from imm.data.passes import in_order
from imm.data.preprocessing import preprocessing_from_json
from imm.data.stores import sha256
from imm.errors import ImmError
from imm.hardware import device_of
from imm.models.classifier import features_in
from imm.models.convolutions import fast_convolutions
from imm.models.head import load_posterior
from imm.models.outputs import Inputs, evaluating
from imm.models.wrappers import eagerly
from imm.posterior import Posterior, Tensors
from imm.statistics.moments import Moments

# Choices are made on at most this many training examples, and half as many held-out ones.
SAMPLE = 2048
CHUNK = 4096
MOST_REMEMBERED = 4

# Several steps need the same features. They are forgotten together with the examples.
_remembered: WeakKeyDictionary[object, dict[str, tuple[Tensor, Tensor]]] = WeakKeyDictionary()
# The digests of tensors in files, and of those in memory.
_digest_at: dict[str, str] = {}
_digest_of: Any = WeakIdKeyDictionary()


def seeded_subset(examples: Examples, size: int) -> Examples:
    return _cut(examples, size)[0]


def roles_in(preprocessing: Mapping[str, Any] | None) -> Sequence[str]:
    """What each input of an encoded table stands for, or nothing for other inputs."""
    is_table = preprocessing is not None and preprocessing["kind"] == "encoded table"
    return getattr(preprocessing_from_json(dict(preprocessing or {})), "roles", ()) if is_table else ()


def _digests(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """A posterior's tensors never change, so each is read and hashed only once."""

    def digest(name: str) -> str:
        if place := cast(Tensors, tensors).place(name):
            return _digest_at.get(place) or _digest_at.setdefault(place, sha256(tensors[name]))
        return str(_digest_of.get(tensor := tensors[name]) or _digest_of.setdefault(tensor, sha256(tensor)))

    return {name: digest(name) for name in tensors}


def _cut(examples: Examples, size: int) -> tuple[Examples, Examples]:
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(0))
    return examples.select(order[:size].sort().values), examples.select(order[size:].sort().values)


@dataclass(frozen=True)
class Sample:
    """Some of a task's examples, as the head sees them."""

    features: Tensor
    logits: Tensor
    """The network's own."""
    labels: Tensor
    held_out: Tensor
    """Which of them training did not see."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> "Sample":
        return Sample(self.features[rows], self.logits[rows], self.labels[rows], self.held_out[rows])


@dataclass(frozen=True)
class Reader:
    """Reads the features of one task's examples. Their labels index `classes`."""

    model: nn.Module
    layout: Posterior
    classes: Sequence[str]
    train: Examples
    validation: Examples

    def sample(self, weights: Posterior, classes: Sequence[str]) -> Sample:
        """Always the same examples, with labels that index these classes, or -1 for another class."""
        parts = [seeded_subset(self.train, SAMPLE), seeded_subset(self.validation, SAMPLE // 2)]
        described = str([self.layout.details["readings"], roles_in(weights.details.get("preprocessing"))])
        digest = sha256(_digests(weights.mean), _digests(self.layout.readout), described)
        outputs = []
        for part in filter(len, parts):
            known = _remembered.setdefault(part.store, {})
            if (key := sha256(digest, str(device_of(self.model)), part.rows)) not in known:
                known[key] = self._outputs(weights, part)
                for old in list(known)[:-MOST_REMEMBERED]:
                    del known[old]
            outputs.append(known[key])
        features, logits = map(torch.cat, zip(*outputs, strict=True))
        labels = self._labels(torch.cat([part.labels for part in parts]), classes)
        return Sample(features, logits, labels, torch.arange(len(labels), device=labels.device) >= len(parts[0]))

    def moments(self, weights: Posterior, classes: Sequence[str]) -> Moments:
        """Of all the examples, the held-out ones included."""
        sample = self.sample(weights, classes)
        moments = Moments.measure(classes, sample.features, sample.labels)
        for chunk in self._beyond_the_sample():
            moments += Moments.measure(classes, self._outputs(weights, chunk)[0], self._labels(chunk.labels, classes))
        return moments

    def _beyond_the_sample(self) -> Iterator[Examples]:
        for rest in (_cut(self.train, SAMPLE)[1], _cut(self.validation, SAMPLE // 2)[1]):
            yield from (rest.select(rows) for rows in torch.arange(len(rest)).split(CHUNK) if len(rows))

    def _labels(self, labels: Tensor, classes: Sequence[str]) -> Tensor:
        rows = {name: row for row, name in enumerate(classes)}
        return torch.tensor([rows.get(name, -1) for name in self.classes])[labels].to(device_of(self.model))

    @torch.no_grad()
    def _outputs(self, weights: Posterior, examples: Examples) -> tuple[Tensor, Tensor]:
        model, device = self.model, device_of(self.model)
        load_posterior(model, weights)
        read = features_in(self.layout).to(device)
        spare = [slot for slot, role in enumerate(roles_in(weights.details.get("preprocessing"))) if role == "spare"]

        def call(inputs: Inputs) -> tuple[Tensor, Tensor]:
            # These weights were served without the columns and categories that have come since.
            if spare and isinstance(inputs, Tensor):
                inputs = inputs.index_fill(1, torch.tensor(spare, device=device), 0)
            outputs: tuple[Tensor, Tensor] = read(model, inputs)
            return outputs

        with read.attached(model), evaluating(model), eagerly(model), fast_convolutions(model, fixed=True):
            outputs = [one for one, _ in in_order(call, examples, device)]
        features, logits = (torch.cat(one).float() for one in zip(*outputs, strict=True))
        if not features.sum().isfinite():
            raise ImmError("The model's features hold NaN or infinity. Check the inputs and the weights.")
        return features, logits
