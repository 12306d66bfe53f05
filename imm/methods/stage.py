"""Learning one task after another without the pipeline, with the whole state in one posterior."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from imm.data.examples import Examples
from imm.errors import ImmError
from imm.hardware import device_of
from imm.methods.auto.method import Auto, Frozen, Untrained
from imm.methods.method import Method, State
from imm.methods.runner import DirectRunner
from imm.migration import STATISTICS, is_format_1, state_part
from imm.models.head import add_classes, find_head
from imm.models.restore import backbone_of, restore
from imm.posterior import GROUPS, Posterior
from imm.seeds import derive_seed, seeded
from imm.training.settings import Training

DEFAULTS = Training()
_METHODS = {"auto": Auto, "frozen": Frozen, "untrained": Untrained}
_DESCRIBED = ("classes", "head", "count", "tied", "details")


def learn_task(
    model: nn.Module,
    previous: Posterior | None,
    classes: Sequence[str],
    train: Examples,
    validation: Examples,
    settings: Training = DEFAULTS,
    *,
    method: str | Method = "auto",
    task_identity: bool = False,
    seed: int = 0,
    **options: Any,
) -> Posterior:
    """Learn one more task, and return all that the next needs. The model is left answering as the result does.

    Args:
        model: Any classifier that ends in a linear or convolution layer, which is resized for you.
        previous: What this returned for the task before, or None for the first.
        classes: The names that this task's labels index. A name seen before is the same class.
        train: The examples to learn from.
        validation: Held-out examples of the same task, which guide the method's choices.
        settings: The training recipe.
        method: `auto`, its controls `frozen` and `untrained`, or any `Method`.
        task_identity: Whether an example competes only within its own task's classes.
        seed: Seeds the training.
        options: The fields of `Auto`, such as `pretrained` and `decay`, for a method that is given by name.
    """
    if isinstance(method, str):
        if method not in _METHODS:
            raise ImmError(f"Unknown method '{method}'. Choose from {', '.join(_METHODS)}.")
        method = _METHODS[method](**options)
    elif options:
        raise ImmError(f"Give `{min(options)}` to the method itself.")
    network = backbone_of(model)
    run = DirectRunner(network, classes, train, validation, settings, seed, task_identity)
    state = starting_state(network, run.task.classes, train, seed) if previous is None else unpacked(previous)
    result = packed(method.learn(state, run.task, run))
    restore(model, result)
    return result


def starting_state(network: nn.Module, classes: Sequence[str], examples: Examples, seed: int) -> State:
    """The network with a new head for these classes."""
    head = find_head(network, next(examples.batches(2, device=device_of(network)))[0])
    with seeded(derive_seed(seed, "start")):
        names = add_classes(network, head, (), classes) if head else classes
    return State(Posterior(network.state_dict(), classes=names, head=head))


def packed(state: State) -> Posterior:
    """The model, with every part of the state among its `moments`. Tensors that the model has are not repeated."""
    model = state.weights if state.head is None else state.weights | state.head
    parts = {"weights": state.weights, **{f"statistics.{name}": part for name, part in state.statistics.items()}}
    tensors, described = {}, {}
    for part_name, part in parts.items():
        shared: dict[str, list[str]] = {group: [] for group in GROUPS}
        for group in GROUPS:
            for name, tensor in getattr(part, group).items():
                if getattr(model, group).get(name) is tensor:
                    shared[group].append(name)
                else:
                    tensors[f"{part_name}/{group}/{name}"] = tensor
        described[part_name] = {name: getattr(part, name) for name in _DESCRIBED} | {"shared": shared}
    count = round(float(state.statistics["moments"].moments["counts"].sum())) if "moments" in state.statistics else 0
    details = {**model.details, "state": {"parts": described, "tasks": state.tasks}}
    return replace(model, moments=tensors, count=count or model.count, details=details)


def unpacked(posterior: Posterior) -> State:
    if is_format_1(posterior):
        statistics = {name: state_part(posterior, name) for name in STATISTICS}
        return State(state_part(posterior, "weights"), None, statistics, tasks=1)
    if "state" not in posterior.details:
        raise ImmError("This posterior holds a model, but not what the next task needs. Use one from learn_task.")
    parts = {}
    for part_name, described in posterior.details["state"]["parts"].items():
        groups: dict[str, Any] = {}
        for group in GROUPS:
            prefix = f"{part_name}/{group}/"
            groups[group] = {name: getattr(posterior, group)[name] for name in described["shared"].get(group, ())}
            own = (name for name in posterior.moments if name.startswith(prefix))
            groups[group] |= {name.removeprefix(prefix): posterior.moments[name] for name in own}
        parts[part_name.removeprefix("statistics.")] = Posterior(
            **groups, **{key: described[key] for key in _DESCRIBED}
        )
    return State(parts.pop("weights"), None, parts, tasks=posterior.details["state"]["tasks"])
