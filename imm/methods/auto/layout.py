"""Choosing the features that the head reads. The first task does so for all."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from imm.errors import ImmError
from imm.methods.auto.sample import roles_in, seeded_subset
from imm.methods.lesson import Lesson
from imm.methods.method import Measurement
from imm.models.adapters import adapter_pairs
from imm.models.features import Features, Reading
from imm.models.head import WEIGHT_LAYERS, head_layer
from imm.models.outputs import Inputs, evaluating, logits_of
from imm.models.wrappers import eagerly, stored_name
from imm.posterior import Posterior


@dataclass(frozen=True)
class ChooseFeatures(Measurement):
    """A network with stages is read at each. One without, on flat inputs, gets random cosines of those inputs."""

    kind = "features"
    plain: bool = False
    """Read only the last layer's input, so that the network's own last layer can hold the head."""
    pretrained: bool = False
    stages: int = 3
    """How many earlier layers are read."""
    stage_width: int = 1152
    """Each is averaged over the finest grid that gives at most this many features."""
    cosine_width: int = 3456
    """The number of features of a flat input, its own values included."""
    widest_flat_input: int = 4096

    def measure(self, lesson: Lesson, *inputs: Posterior) -> Posterior:
        if not lesson.head:
            raise ImmError("auto needs a model that ends in a linear or convolution layer. `imm.with_head` adds one.")
        model, last = lesson.model, Reading(lesson.head[0].rpartition(".")[0])
        two = lesson.sample()
        stages = [] if self.plain else self._stages(model, head_layer(model, lesson.head), two)
        if isinstance(two, Tensor) and two.is_floating_point() and not (stages or self.plain or self.pretrained):
            roles = roles_in(lesson.preprocessing) or ["number"] * two[0].numel()
            # A number's bins repeat it, and would outweigh the other columns. A spare slot that a later column takes
            # would change every cosine, for earlier classes too.
            if len(used := _slots_but(roles, ("bin", "spare"))) <= self.widest_flat_input:
                return Posterior({}, readout=self._cosines(lesson, roles, used), details={"readings": []})
        readings = [last]
        if stages:
            few = next(seeded_subset(lesson.examples, 32).batches(32, device=lesson.device))[0]
            readings = _scaled(model, [*stages, last._replace(root=True)], few)
        return Posterior({}, details={"readings": [list(reading) for reading in readings]})

    def _stages(self, model: nn.Module, head: nn.Module, inputs: Inputs) -> list[Reading]:
        """The last layer at each resolution, or layers spread over the depth if the resolution hardly changes."""
        shapes = _inputs_with_positions(model, head, inputs)
        if not shapes:
            return []
        last_at = {math.prod(sides): name for name, (_, *sides) in shapes.items()}
        if len(last_at) > self.stages:
            # The head's own input stands for the last resolution.
            names = [name for name in shapes if name in last_at.values()][-self.stages - 1 : -1]
        else:
            narrowest = min(channels for channels, *_ in shapes.values())
            fitting = [name for name, (channels, *_) in shapes.items() if channels <= 2 * narrowest]
            count = self.stages * max(1, min(2, self.stage_width // narrowest))
            places = (len(fitting) * number // count for number in range(count))
            names = list(dict.fromkeys(fitting[place] for place in places))
        readings = []
        for name in names:
            channels, *sides = shapes[name]
            room = self.stage_width * min(1, self.stages / len(names))
            finest = min(int((room / channels) ** (1 / len(sides)) + 1e-9), 4, *sides)
            is_linear = isinstance(model.get_submodule(name), nn.Linear)
            readings.append(Reading(name, 1 if is_linear else max(finest, 1), root=True))
        return readings

    def _cosines(self, lesson: Lesson, roles: Sequence[str], used: Tensor) -> dict[str, Tensor]:
        examples = seeded_subset(lesson.examples, 4096)
        flat = next(examples.batches(len(examples), seed=0))[0]
        assert isinstance(flat, Tensor)
        flat = flat.flatten(1).float()
        count = len(flat)
        # Where the inputs themselves would take over a third of the features, the least telling are left out.
        choices = (_slots_but(roles, ("bin", "flag", "spare")[:dropped]) for dropped in range(4))
        kept = next((one for one in choices if len(one) <= self.cosine_width // 3), used[:0])
        projection = torch.randn(len(used), cosines := self.cosine_width - len(kept))
        if not roles_in(lesson.preprocessing):
            projection = _main_directions(flat) @ projection
        projected = flat[:, used] @ projection
        spread = _deviation(projected) if count > 2 else 1.0
        # Examples that lie close together, for their spread, can tell finer waves apart.
        frequencies = max(1.0, spread / _neighbour_distance(projected)) ** 0.6 * torch.logspace(-0.15, 0.2, cosines)
        # The inputs themselves get as much variance in all as the cosines have.
        scale = torch.ones(len(kept))
        if len(kept):
            scale *= math.sqrt(cosines / 2 / len(kept)) / (_deviation(flat[:, kept]) if count > 2 else 1.0)
        tensors = {"used": used, "projection": projection * frequencies / spread, "kept": kept, "scale": scale}
        tensors["phase"] = 2 * math.pi * torch.rand(cosines)
        return {f"features.cosines.{name}": tensor for name, tensor in tensors.items()}


def _slots_but(roles: Sequence[str], left_out: Sequence[str]) -> Tensor:
    return torch.tensor([slot for slot, role in enumerate(roles) if role not in left_out], dtype=torch.long)


def _main_directions(flat: Tensor) -> Tensor:
    """A symmetric matrix that damps the directions in which inputs hardly vary, as far as these examples show them."""
    count, width = flat.shape
    if count < width:
        return torch.eye(width)
    variances, directions = torch.linalg.eigh(flat.T.cov(correction=0).reshape(width, width))
    variances = variances.clamp_min(0)
    weights = variances / (variances + 3 * variances.mean() + 1e-20) + max(0.01, (width / count) ** 4)
    damping: Tensor = directions * weights.sqrt() @ directions.T
    return damping


def _neighbour_distance(points: Tensor) -> float:
    """The median distance to the nearest other example, as a root mean square over the columns."""
    if len(points) < 200:
        return math.inf
    distances = torch.cdist(points[:100], points[100:600])
    nearest = distances.masked_fill(distances < 1e-2 * distances.mean(), math.inf).amin(1)
    return float(nearest.median()) / math.sqrt(points.shape[1]) or math.inf


def _deviation(values: Tensor) -> float:
    """It has a floor, since a barely trained network's features can vary by no more than their rounding."""
    return float((values.var(0, correction=0).mean() + 1e-4 * values.square().mean()).sqrt()) or 1.0


def _scaled(model: nn.Module, readings: Sequence[Reading], inputs: Inputs) -> list[Reading]:
    """Scale each to a mean variance of 1, so that one ridge suits all layers."""
    features = Features(readings)
    with features.attached(model), evaluating(model), eagerly(model), torch.no_grad():
        parts = features.parts(model, inputs)[0]
    return [one._replace(scale=1 / _deviation(part)) for one, part in zip(readings, parts, strict=True)]


def _inputs_with_positions(model: nn.Module, head: nn.Module, inputs: Inputs) -> dict[str, Sequence[int]]:
    """The channels and sides of what each layer is given, in order, for layers that are first to read a tensor."""
    calls: list[tuple[str, nn.Module, Tensor]] = []

    def note(name: str, layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        calls.extend((name, layer, tensor) for tensor in given[:1])

    # The width of what an adapter's second factor reads is its rank, which a merge raises.
    factors = {name.rpartition(".")[0] for name in adapter_pairs(model.state_dict()).values()}
    with ExitStack() as hooks, evaluating(model), eagerly(model), torch.no_grad():
        for name, layer in model.named_modules():
            if isinstance(layer, WEIGHT_LAYERS) and stored_name(name) not in factors:
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        examples = len(logits_of(model, inputs))
    # The mean over tokens would depend on the padding, unless a mask says where that is.
    masked = not isinstance(inputs, Tensor) and "attention_mask" in inputs
    if not masked and not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
        return {}
    names, first_reader = [name for name, *_ in calls], {id(given): name for name, _, given in reversed(calls)}
    shapes: dict[str, Sequence[int]] = {}
    for name, layer, given in calls[1:]:
        if layer is head:
            break
        # A layer that takes windows or positions as its batch has no row for each example.
        if given.is_nested or given.ndim < 3 or len(given) != examples:
            continue
        shape = (given.shape[-1], *given.shape[1:-1]) if isinstance(layer, nn.Linear) else given.shape[1:]
        if names.count(name) == 1 and first_reader[id(given)] == name and math.prod(shape[1:]) > 1:
            shapes[name] = shape
    return shapes
