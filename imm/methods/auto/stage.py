"""One whole stage of `auto` or of its controls, for use without the pipeline."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import nn

from imm.data.examples import Examples
from imm.errors import ImmError
from imm.hardware import device_of, fast_products
from imm.methods.auto.calibration import calibrate, set_head
from imm.methods.auto.learn import learn_auto
from imm.methods.auto.probe import load_weights
from imm.methods.auto.trunk import choose_alpha, merge_trunks, with_covariances
from imm.methods.lesson import Lesson
from imm.models.head import add_classes, find_head
from imm.models.restore import restore
from imm.moments.features import linear_head
from imm.moments.heads import use_own_weights
from imm.posterior import Posterior
from imm.seeds import seeded
from imm.training.settings import Training

DEFAULTS = Training()


@fast_products()
def learn_task(
    model: nn.Module,
    previous: Posterior | None,
    classes: Sequence[str],
    train: Examples,
    validation: Examples,
    settings: Training = DEFAULTS,
    *,
    method: Literal["auto", "frozen", "untrained"] = "auto",
    pretrained: bool = False,
    task_identity: bool = False,
    plain_head: bool = False,
    decay: float = 1.0,
    seed: int = 0,
) -> Posterior:
    """Learn one more task, and return all that the next needs. The model is left holding the result.

    Args:
        model: A classifier that ends in `nn.Linear`. That layer is given one output for each class so far.
        previous: What this returned for the task before, or None for the first.
        classes: The names that this task's labels index. A name seen before is the same class.
        train: The examples to learn from.
        validation: Held-out examples of the same task. Without any, the trunk stays once it is trained.
        settings: The training recipe. The schedule is always cosine.
        method: `frozen` moves no trunk that is trained, and `untrained` none at all.
        pretrained: Whether the model's trunk is trained before the first task. Its head is discarded.
        task_identity: Whether an example competes only within its own task's classes.
        plain_head: Rules out the deep and the quadratic head, which a state dict cannot hold.
        decay: The share of its weight that earlier evidence keeps.
        seed: Seeds the training.
    """
    if method not in ("auto", "frozen", "untrained"):
        raise ImmError(f"Unknown method '{method}'. Choose from auto, frozen, untrained.")
    labels = torch.cat([train.labels, validation.labels])
    if not len(train) or labels.min() < 0 or labels.max() >= len(classes):
        raise ImmError(f"A task needs training examples, with labels from 0 to {len(classes) - 1}.")
    device, names = device_of(model), [str(name) for name in classes]
    if previous is None:
        use_own_weights(model)
        head: Sequence[str] = find_head(model, next(train.batches(2, device=device))[0])
    else:
        head = previous.head
        load_weights(model, previous)
    linear_head(model, head)  # refuses any other kind of head
    known = previous.classes if previous else ()
    with seeded(seed):
        everything = add_classes(model, head, known, names)
    rows = torch.tensor([everything.index(name) for name in names])
    train, validation = train.relabel(rows), validation.relabel(rows)
    softmaxes = [rows.tolist()] if task_identity else []

    earlier = [previous] if previous else []
    lesson = Lesson(model, train, validation, settings, seed, head, len(known), softmaxes, (), earlier, device)
    if method == "auto" or (method == "frozen" and previous is None and not pretrained):
        learn_auto(lesson, pretrained, decay, plain_head)
    details = {"training": "none", **lesson.notes}
    trained = Posterior(model.state_dict(), classes=everything, head=head, count=len(train), details=details)
    if method == "auto" and (previous is None or details["training"] != "none"):
        trained = with_covariances(model, trained, train)

    alpha = choose_alpha(model, previous, trained, train, validation, decay=decay, softmaxes=softmaxes)
    merged = merge_trunks(previous, trained, alpha, decay)
    result = set_head(
        calibrate(model, previous, merged, train, validation, decay=decay, softmaxes=softmaxes, plain_head=plain_head)
    )
    restore(model, result)
    return result
