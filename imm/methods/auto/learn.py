"""How `auto` trains on one task."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from imm.methods.auto.anchor import CovarianceAnchor
from imm.methods.auto.policy import clearly_lost, evidence_share, keeps_trained_head, moving_can_pay, vote
from imm.methods.auto.probe import Probe, first_taps, moments_before
from imm.methods.auto.reconstruction import reconstruction_for
from imm.methods.lesson import Lesson
from imm.models.head import call_order
from imm.models.outputs import Inputs, evaluating, logits_of
from imm.moments.features import features_and_logits, linear_head
from imm.moments.heads import use_own_weights
from imm.moments.linear import linear_rows, whitener
from imm.moments.taps import Tap, taps_of
from imm.posterior import Posterior
from imm.seeds import derive_seed, seeded
from imm.training.descent import make_optimizer
from imm.training.losses import Loss, restrictor

# Where the classes stay and the inputs change, it is the first layer that has to adapt.
FIRST_ANCHOR, ANCHOR = 0.8, 16.0
DISTILLATION = 0.3
# The more features a head has, the surer it is of the examples that it was set from.
TEMPERATURE, DEEP_TEMPERATURE = 6.0, 20.0
SMOOTHING = 0.1
# A trunk that is already good takes this share of the step size that trains one from scratch.
GENTLY = 0.3


def learn_auto(lesson: Lesson, pretrained: bool = False, decay: float = 1.0, plain_head: bool = False) -> None:
    """Train `lesson.model`, which holds the previous merge, `lesson.earlier[-1]`, if there is one.

    `lesson.notes["training"]` says how: `fresh`, `anchored`, `gentle`, or `none` if the trunk stays.
    """
    previous = lesson.earlier[-1] if lesson.earlier else None
    use_own_weights(lesson.model)
    lesson = replace(lesson, settings=replace(lesson.settings, schedule="cosine"))
    taps = taps_of(previous) if previous or plain_head else first_taps(lesson.model, lesson.head, lesson.examples)
    if previous is None and not pretrained:
        lesson.notes["training"] = "fresh"
        _learn_fresh(lesson, taps)
    elif previous is not None and keeps_trained_head(previous, lesson.examples.labels):
        lesson.notes["training"] = "anchored"
        _learn_anchored(lesson, previous, evidence_share(previous, len(lesson.examples), decay))
    elif previous is not None and not moving_can_pay(previous):
        lesson.notes["training"] = "none"
    else:
        lesson.notes["training"] = "gentle" if _learn_gently(lesson, previous, taps) else "none"


def _learn_fresh(lesson: Lesson, taps: Sequence[Tap]) -> None:
    """Classify. Without taps, also reconstruct the input, so that the features will serve later classes."""
    with seeded(derive_seed(lesson.seed, "side task")):
        side = None if taps else reconstruction_for(linear_head(lesson.model, lesson.head), lesson.examples)
    if side is None:
        lesson.train(loss=_classification(lesson))
        return

    def loss(inputs: Inputs, labels: Tensor) -> Tensor:
        assert isinstance(inputs, Tensor)
        features, logits = features_and_logits(lesson.model, lesson.head, inputs)
        return _cross_entropy(lesson, logits, labels) + side.loss(features, inputs)

    lesson.train(loss=loss, optimizer=make_optimizer(nn.ModuleList([lesson.model, side]), lesson.settings))


def _learn_anchored(lesson: Lesson, previous: Posterior, share: float) -> None:
    """Train everything, in the directions that earlier tasks' inputs leave free."""
    model, optimizer = lesson.model, make_optimizer(lesson.model, lesson.settings)
    weights = (f"{name}.weight".lstrip(".") for name in call_order(model, lesson.sample())[0])
    first = next((name for name in weights if name in previous.covariances), None)
    earlier = (1 - share) / share
    strengths = {name: earlier * (FIRST_ANCHOR if name == first else ANCHOR) for name in previous.covariances}
    anchor = CovarianceAnchor(model, previous.covariances, strengths, optimizer)
    lesson.train(loss=_classification(lesson), optimizer=optimizer, penalties=[anchor])


def _learn_gently(lesson: Lesson, previous: Posterior | None, taps: Sequence[Tap]) -> bool:
    """Tune the trunk under the fixed head of all classes' moments, and say whether it moved.

    Earlier classes compete in the softmax, so even a task of one class teaches something.
    """
    model, head = lesson.model, lesson.head
    layer = linear_head(model, head)
    own = {id(parameter) for parameter in layer.parameters()}
    trunk = nn.ParameterList(one for one in model.parameters() if one.requires_grad and id(one) not in own)
    if not trunk:
        return False
    still = Probe.run(model, head, taps, lesson.examples, lesson.validation)
    earlier = moments_before(layer, previous, still.width)
    moments = earlier.add([(still.features, still.labels)])
    scale, weight, bias = (one.to(layer.weight) for one in (whitener(moments), *linear_rows(moments)))
    start = copy.deepcopy(model).eval().requires_grad_(False)

    def loss(inputs: Inputs, labels: Tensor) -> Tensor:
        with evaluating(model):
            features, _ = features_and_logits(model, head, inputs, taps)
        features = features.to(scale.dtype)
        drift = (features - features_and_logits(start, head, inputs, taps)[0]) @ scale
        logits = nn.functional.linear(features, weight, bias) / (DEEP_TEMPERATURE if taps else TEMPERATURE)
        return _cross_entropy(lesson, logits, labels) + DISTILLATION * drift.square().mean()

    settings = replace(lesson.settings, learning_rate=GENTLY * lesson.settings.learning_rate, batch_norm="freeze")
    lesson.train(loss=loss, settings=settings, optimizer=make_optimizer(trunk, settings))
    model.zero_grad()
    # A later task's move is judged when it is merged. The first has no merge, so it is judged here.
    if previous is None:
        now = Probe.run(model, head, taps, lesson.examples, lesson.validation)
        moved, unmoved = (probe.logits(earlier, lesson.softmaxes) for probe in (now, still))
        if not len(moved) or clearly_lost(vote(moved, unmoved, now.held_out_labels)):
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
