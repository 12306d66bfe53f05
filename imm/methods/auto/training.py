"""How `auto` trains on one task: at full strength, from the last task's own weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from imm.data.passes import batch_size_for, in_order
from imm.methods.auto.anchor import CovarianceAnchor
from imm.methods.auto.sample import Reader, seeded_subset
from imm.methods.lesson import Lesson
from imm.methods.method import Measurement
from imm.models.classifier import NEVER, features_in
from imm.models.convolutions import fast_convolutions
from imm.models.features import Features
from imm.models.head import call_order
from imm.models.outputs import Inputs, evaluating, logits_of
from imm.models.wrappers import eagerly
from imm.posterior import Posterior
from imm.statistics.covariance import estimate_covariances
from imm.statistics.moments import Moments
from imm.training.descent import make_optimizer
from imm.training.distortion import distorted


@dataclass(frozen=True)
class Train(Measurement):
    """Inputs: the last task's weights, the features' layout and, after the first task, the merge and the moments."""

    kind = "train"
    pretrained: bool = False
    decay: float = 1.0
    least_examples: int = 1
    """A class with fewer in this task is left out, since the weights could give its examples away."""
    steps_in_epoch: int = 64
    """A small task takes smaller batches, down to 32 examples, to get this many steps."""
    cosine_scale: float = 16.0
    peak: float = 2.0
    """One cycle rises to this many times the learning rate, so that its mean is the rate that was asked for."""
    gentle: tuple[float, float] = (0.1, 0.4)
    """The peak, and the share of the epochs, for a pretrained network without BatchNorm, such as a transformer."""
    mirrored: float = 0.5
    """The share of training images that are mirrored."""
    shifted: float = 0.2
    """Beyond this `shift`, the same classes have come with other inputs."""
    replaced: float = 0.6
    """Beyond this, the inputs lie in other directions, and the earlier ones need an anchor."""
    anchor: tuple[float, float] = (0.1, 2.0)
    """The anchor's strength on the first layer, which has to adapt to the new inputs, and on the others."""

    def measure(self, lesson: Lesson, *inputs: Posterior) -> Posterior:
        _, layout, *earlier = inputs
        counts = torch.cat([lesson.examples.labels, lesson.validation.labels]).bincount(minlength=len(lesson.classes))
        examples = lesson.examples.select((counts >= self.least_examples)[lesson.examples.labels].nonzero().flatten())
        size = min(lesson.settings.batch_size, max(32, len(examples) // self.steps_in_epoch))
        settings = replace(lesson.settings, schedule="one-cycle", batch_size=size, batch_norm="match")
        is_delicate = self.pretrained and not any(hasattr(one, "running_var") for one in lesson.model.modules())
        peak, share = self.gentle if is_delicate else (self.peak, 1)
        settings = replace(
            settings, learning_rate=peak * settings.learning_rate, epochs=math.ceil(share * settings.epochs)
        )
        lesson, features = replace(lesson, examples=examples, settings=settings), features_in(layout)
        if len(examples.labels.unique()) < 2:
            return lesson.snapshot(trains="nothing")
        if len(features.readings) > 1:
            self._train_features(lesson, features)
            return _halved(lesson.snapshot(trains="features"))
        if features.readings or not earlier:
            self._train_head(lesson, None, 0.0)
        else:
            merged, moments = earlier[0], Moments.of(earlier[1]).decayed(self.decay)
            lesson.notes["shift"] = shift = self._shift(lesson, layout, moments)
            lesson.notes["shifted"] = shift > self.shifted
            self._train_head(lesson, merged if shift > self.replaced else None, float(moments.counts.sum()))
        trained = lesson.snapshot(trains="head")
        if features.readings:
            return trained
        sample = seeded_subset(examples, 8192)
        covariances = estimate_covariances(lesson.model, sample.batches(batch_size_for(sample)))
        return replace(trained, covariances=covariances)

    def _train_head(self, lesson: Lesson, anchored_by: Posterior | None, evidence: float) -> None:
        """The task's class frequencies are added to the logits, so the network learns none, and absent classes rest."""
        model, counts = lesson.model, lesson.examples.labels.bincount(minlength=len(lesson.classes))
        log_prior = counts.log().clamp_min(NEVER).to(lesson.device)
        optimizer, penalties = make_optimizer(model, lesson.settings), []
        if anchored_by is not None:
            layers = (f"{name}.weight".lstrip(".") for name in call_order(model, lesson.sample())[0])
            names = [name for name in layers if name in anchored_by.covariances]
            strengths = {name: evidence / len(lesson.examples) * self.anchor[name != names[0]] for name in names}
            steps = lesson.settings.epochs * math.ceil(len(lesson.examples) / lesson.settings.batch_size)
            penalties.append(CovarianceAnchor(model, anchored_by.covariances, strengths, optimizer, steps))

        def loss(inputs: Inputs, labels: Tensor) -> Tensor:
            return nn.functional.cross_entropy(logits_of(model, inputs).float() + log_prior, labels)

        lesson.train(loss=loss, optimizer=optimizer, penalties=penalties)

    def _train_features(self, lesson: Lesson, features: Features) -> None:
        """Train all that the head reads, under a cosine classifier of this task's classes, which is then discarded."""
        model, (_, places) = lesson.model, lesson.examples.labels.unique(return_inverse=True)
        lesson = replace(lesson, examples=replace(lesson.examples, labels=places))
        with features.attached(model), eagerly(model), self._early_layers_fixed(lesson, features) as fixed:
            centre, directions = _class_directions(lesson, features)
            # A mirrored sign may be another sign, so mirror images have directions of their own.
            directions = nn.Parameter(directions.repeat(2, 1))

            def loss(inputs: Inputs, labels: Tensor) -> Tensor:
                for layer in fixed:
                    layer.training = False
                plain = len(labels)
                if isinstance(inputs, Tensor) and lesson.examples.store.holds_images:
                    plain -= int(self.mirrored * plain)
                    inputs = distorted(torch.cat([inputs[:plain], inputs[plain:].flip(-1)]))
                read = features(model, inputs)[0]
                # The features' mean moves as they train, and a handful of examples says too little about it.
                read = read - (read.mean(0) if len(read) >= 8 else centre)
                own, mirror = (nn.functional.normalize(read) @ nn.functional.normalize(directions).T).chunk(2, 1)
                cosines = torch.cat([own[:plain], mirror[plain:]])
                return nn.functional.cross_entropy(self.cosine_scale * cosines.float(), labels)

            trained = nn.ParameterList([*model.parameters(), directions])
            lesson.train(loss=loss, optimizer=make_optimizer(trained, lesson.settings))

    @contextmanager
    def _early_layers_fixed(self, lesson: Lesson, features: Features) -> Iterator[list[nn.Module]]:
        """A pretrained network keeps what comes before its first reading. That is general, and costly to train."""
        called = call_order(lesson.model, lesson.sample())[0]
        names = called[: called.index(features.readings[0].layer)] if self.pretrained else []
        layers = [lesson.model.get_submodule(name) for name in names]
        parameters = [one for layer in layers for one in layer.parameters(recurse=False) if one.requires_grad]
        for parameter in parameters:
            parameter.requires_grad_(False)
        try:
            yield [layer for layer in layers if hasattr(layer, "running_var")]
        finally:
            for parameter in parameters:
                parameter.requires_grad_(True)

    def _shift(self, lesson: Lesson, layout: Posterior, earlier: Moments) -> float:
        """How far known classes' means have moved, beyond their noise, as a share of the variance within classes."""
        reader = Reader(lesson.model, layout, lesson.classes, lesson.examples, lesson.validation)
        sample = reader.sample(lesson.snapshot(), earlier.classes)
        sample, earlier = sample[sample.labels >= 0], earlier.to(sample.features.device)
        members = nn.functional.one_hot(sample.labels, len(earlier.classes)).float() * (earlier.counts > 0)
        counts = members.sum(0)
        means = members.T @ sample.features / counts.clamp_min(1)[:, None]
        within = (sample.features - means[sample.labels]).square().sum() / (len(sample) - (counts > 0).sum())
        noise = 1 / counts.clamp_min(1) + 1 / earlier.sizes.clamp_min(1)
        shifts = (means - earlier.means).square().sum(1) / within - noise
        return float((counts @ shifts / counts.sum()).nan_to_num(0, 0, 0))


@torch.no_grad()
def _class_directions(lesson: Lesson, features: Features) -> tuple[Tensor, Tensor]:
    """The mean of some examples' features, and the direction from it to each class's mean."""
    examples, classes = seeded_subset(lesson.examples, 1024), int(lesson.examples.labels.max()) + 1
    with evaluating(lesson.model), fast_convolutions(lesson.model, fixed=True):
        outputs = in_order(partial(features, lesson.model), examples, lesson.device)
        read = torch.cat([one for (one, _), _ in outputs])
    sums = 1e-3 * torch.randn(classes, read.shape[1]).to(read)
    sums.index_add_(0, examples.labels.to(read.device), read - read.mean(0))
    return read.mean(0), nn.functional.normalize(sums)


def _halved(trained: Posterior) -> Posterior:
    """Large weights in float16, whose rounding is far below the noise of training."""

    def stored(tensor: Tensor) -> Tensor:
        fits = tensor.dtype == torch.float32 and tensor.numel() >= 2**16 and tensor.abs().max() < 1e4
        return tensor.half() if fits else tensor

    return replace(trained, mean={name: stored(tensor) for name, tensor in trained.mean.items()})
