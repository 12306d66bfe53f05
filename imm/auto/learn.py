"""How `auto` trains on one task."""

import copy
import math
from dataclasses import replace

from torch import Tensor, nn

from imm.auto.anchor import CovarianceAnchor
from imm.auto.policy import evidence_share, keeps_trained_head, moment_head, votes_of
from imm.auto.probe import Probe, moments_before, sample_of
from imm.hardware import device_of
from imm.models.outputs import Inputs, evaluating, logits_of
from imm.moments.classes import Moments
from imm.moments.features import feature_batches, features_and_logits, linear_head
from imm.moments.linear import linear_rows, whitener
from imm.moments.quadratic import use_quadratic_head
from imm.posterior import Posterior
from imm.seeds import derive_seed, seeded
from imm.training.lesson import Lesson
from imm.training.loop import make_optimizer
from imm.training.losses import Loss, restrictor

RECONSTRUCTION = 12.0
# The reconstruction's weight falls to 0 at this many classes. They ask for varied features by themselves, and
# a network that also reconstructs forgets faster under later anchored training.
ENOUGH_CLASSES = 10
RECONSTRUCTED_VALUES = 1024
ANCHOR = 1.5
DISTILLATION = 0.3
TEMPERATURE = 6.0
SMOOTHING = 0.1
# A trunk that is already good takes this share of the step size that trains one from scratch.
GENTLY = 0.3


def learn_auto(lesson: Lesson, pretrained: bool = False, decay: float = 1.0) -> None:
    """Train `lesson.model`, which holds the previous merge, `lesson.earlier[-1]`, if there is one.

    `lesson.notes["training"]` says how: `fresh`, `anchored`, `gentle`, or `none` if the trunk stays.
    """
    previous = lesson.earlier[-1] if lesson.earlier else None
    use_quadratic_head(linear_head(lesson.model, lesson.head), None)
    lesson = replace(lesson, settings=replace(lesson.settings, schedule="cosine"))
    if previous is None and not pretrained:
        lesson.notes["training"] = "fresh"
        _learn_fresh(lesson)
    elif previous is not None and keeps_trained_head(previous, lesson.examples.labels):
        lesson.notes["training"] = "anchored"
        _learn_anchored(lesson, previous, evidence_share(previous, len(lesson.examples), decay))
    elif previous is not None and moment_head(Moments.of(previous), votes_of(previous)) == "quadratic":
        # Carrying each class's covariance loses more than a better trunk gains.
        lesson.notes["training"] = "none"
    else:
        lesson.notes["training"] = "gentle" if _learn_gently(lesson, previous) else "none"


def _learn_fresh(lesson: Lesson) -> None:
    """Classify, and also reconstruct the input from the features, so that they will serve later classes."""
    model, device = lesson.model, device_of(lesson.model)
    sample = next(sample_of(lesson.examples, 256).batches(256, device=device))[0]
    weight = RECONSTRUCTION * (1 - len(lesson.examples.labels.unique()) / ENOUGH_CLASSES)
    if weight <= 0 or not isinstance(sample, Tensor) or not sample.is_floating_point():
        lesson.train(loss=_classification(lesson))
        return
    targets = _thumbnails(sample)
    centre, spread = targets.mean(0), float(targets.var(0, correction=0).mean().sqrt()) or 1.0
    with seeded(derive_seed(lesson.seed, "decoder")):
        decoder = nn.Linear(linear_head(model, lesson.head).in_features, len(centre)).to(targets)

    def loss(inputs: Inputs, labels: Tensor) -> Tensor:
        assert isinstance(inputs, Tensor)
        features, logits = features_and_logits(model, lesson.head, inputs)
        missed = nn.functional.mse_loss(decoder(features), (_thumbnails(inputs) - centre) / spread)
        return _cross_entropy(lesson, logits, labels) + weight * missed

    lesson.train(loss=loss, optimizer=make_optimizer(nn.ModuleList([model, decoder]), lesson.settings))


def _learn_anchored(lesson: Lesson, previous: Posterior, share: float) -> None:
    """Train everything, in the directions that earlier tasks' inputs leave free."""
    model, optimizer = lesson.model, make_optimizer(lesson.model, lesson.settings)
    anchor = CovarianceAnchor(model, previous.covariances, ANCHOR * (1 - share) / share, optimizer)
    lesson.train(loss=_classification(lesson), optimizer=optimizer, penalties=[anchor])


def _learn_gently(lesson: Lesson, previous: Posterior | None) -> bool:
    """Tune the trunk under the fixed head of all classes' moments, and say whether it moved.

    Earlier classes compete in the softmax, so even a task of one class teaches something.
    """
    model, head = lesson.model, lesson.head
    layer = linear_head(model, head)
    own = {id(parameter) for parameter in layer.parameters()}
    trunk = nn.ParameterList(one for one in model.parameters() if one.requires_grad and id(one) not in own)
    if not trunk:
        return False
    moments = moments_before(layer, previous).add(feature_batches(model, head, sample_of(lesson.examples)))
    for parameter, rows in zip(layer.parameters(), linear_rows(moments, layer.bias is not None), strict=True):
        parameter.detach().copy_(rows)
    scale = whitener(moments).to(layer.weight)
    start = copy.deepcopy(model).eval().requires_grad_(False)

    def loss(inputs: Inputs, labels: Tensor) -> Tensor:
        with evaluating(model):
            features, logits = features_and_logits(model, head, inputs)
        drift = (features - features_and_logits(start, head, inputs)[0]) @ scale
        return _cross_entropy(lesson, logits / TEMPERATURE, labels) + DISTILLATION * drift.square().mean()

    settings = replace(lesson.settings, learning_rate=GENTLY * lesson.settings.learning_rate, batch_norm="freeze")
    lesson.train(loss=loss, settings=settings, optimizer=make_optimizer(trunk, settings))
    model.zero_grad()
    # A later task's move is judged when it is merged. The first has no merge, so it is judged here.
    if previous is None:
        now, then = (Probe.run(one, head, lesson.examples, lesson.validation) for one in (model, start))
        empty = moments_before(layer, None)
        if not now.accuracy(empty, lesson.softmaxes) >= then.accuracy(empty, lesson.softmaxes):
            model.load_state_dict(start.state_dict())
            return False
    return True


def _classification(lesson: Lesson) -> Loss:
    return lambda inputs, labels: _cross_entropy(lesson, logits_of(lesson.model, inputs), labels)


def _cross_entropy(lesson: Lesson, logits: Tensor, labels: Tensor) -> Tensor:
    """With labels smoothed over the outputs that compete, which stops features from growing without end."""
    logits = restrictor(lesson.softmaxes, logits.device)(logits.float(), labels)
    surprise, competing = -logits.log_softmax(1), logits > -1e3
    smooth = surprise.masked_fill(~competing, 0).sum(1) / competing.sum(1).clamp_min(1)
    return surprise.gather(1, labels[:, None])[:, 0].lerp(smooth, SMOOTHING).mean()


def _thumbnails(inputs: Tensor) -> Tensor:
    """The inputs as flat vectors, averaged down to about `RECONSTRUCTED_VALUES` values."""
    if inputs[0].numel() <= RECONSTRUCTED_VALUES:
        return inputs.flatten(1)
    if inputs.ndim == 4:
        side = max(1, math.isqrt(RECONSTRUCTED_VALUES // inputs.shape[1]))
        stride = [math.ceil(size / side) for size in inputs.shape[2:]]
        return nn.functional.avg_pool2d(inputs, stride).flatten(1)
    return nn.functional.avg_pool1d(inputs.flatten(1), math.ceil(inputs[0].numel() / RECONSTRUCTED_VALUES))
