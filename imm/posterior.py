"""A Gaussian posterior over a network's weights, and its file format."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Size, Tensor

from imm.errors import ImmError

FORMAT_VERSION = 1
GROUPS = ("mean", "fisher", "covariances", "moments", "variance")
_INFER = ("<the last layer>",)


class _InFile(NamedTuple):
    path: Path
    key: str
    shape: Size


class Tensors(Mapping[str, Tensor]):
    """Named tensors that a posterior owns. Those in files are read on each access and not kept."""

    def __init__(self, items: Mapping[str, Tensor | _InFile]) -> None:
        self._items = dict(items)

    def __getitem__(self, name: str) -> Tensor:
        item = self._items[name]
        if isinstance(item, Tensor):
            return item
        with safe_open(item.path, "pt") as file:
            tensor: Tensor = file.get_tensor(item.key)
        return tensor

    def shape(self, name: str) -> Size:
        return self._items[name].shape

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors>"


@dataclass(frozen=True, eq=False)
class Posterior:
    """A snapshot of what a network has learnt: training on does not change it."""

    mean: Mapping[str, Tensor]
    """The state dict."""
    fisher: Mapping[str, Tensor] = field(default_factory=dict)
    """The diagonal Fisher of each parameter, as a mean over examples."""
    covariances: Mapping[str, Tensor] = field(default_factory=dict)
    """The second moment of each layer's inputs, by the name of its weight."""
    moments: Mapping[str, Tensor] = field(default_factory=dict)
    """The moments of each class's features."""
    variance: Mapping[str, Tensor] = field(default_factory=dict)
    """The diagonal covariance of a merge that was asked for it."""
    classes: Sequence[str] = ()
    """The name of each output."""
    head: Sequence[str] = _INFER
    """The tensors that have one row for each class. Defaults to the last layer with that many rows."""
    count: int = 0
    """The number of training examples, or 0 if unknown."""
    tied: Mapping[str, str] = field(default_factory=dict)
    """For each name that shares its tensor with an earlier one, that earlier name. Found from `mean`."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Plain JSON values that travel with the weights, such as preprocessing or a merge's recipe."""

    def __post_init__(self) -> None:
        def put(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        if not isinstance(self.mean, Mapping):
            raise ImmError("A posterior's mean is a state dict: pass model.state_dict().")
        if not isinstance(self.mean, Tensors):
            put("tied", {**self.tied, **_tied_names(self.mean)})
        for group in GROUPS:
            tensors = getattr(self, group) or {}
            if not isinstance(tensors, Tensors):
                put(group, _snapshot(tensors, self.tied if group in ("mean", "fisher") else {}))
        put("classes", tuple(map(str, self.classes)))
        if len(set(self.classes)) != len(self.classes):
            raise ImmError(f"Class names must differ, but they are {', '.join(self.classes)}.")
        put("head", _last_layer(self.mean, len(self.classes)) if self.head is _INFER else tuple(self.head))

    def shape(self, group: str, name: str) -> Size:
        """A tensor's shape, without reading it."""
        tensors: Tensors = getattr(self, group)
        return tensors.shape(name)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file. Equal posteriors give equal bytes."""
        tensors = {
            f"{group}/{name}": getattr(self, group)[name].contiguous()
            for group in GROUPS
            for name in getattr(self, group)
            if name not in self.tied or group not in ("mean", "fisher")
        }
        header = {name: getattr(self, name) for name in ("classes", "head", "count", "tied", "details")}
        # One metadata key, because safetensors writes several in a random order.
        metadata = {"imm": json.dumps({"format": FORMAT_VERSION, **header}, sort_keys=True)}
        write_tensors(tensors, Path(path), metadata)

    def export(self, path: str | PathLike[str]) -> None:
        """Write the mean alone, as a plain safetensors state dict with the classes and details as metadata."""
        state = {name: tensor.clone() if name in self.tied else tensor for name, tensor in self.mean.items()}
        write_tensors(state, Path(path), {"imm.model": json.dumps({"classes": self.classes, **self.details})})

    @classmethod
    def load(cls, *paths: str | PathLike[str]) -> "Posterior":
        """Open a saved posterior lazily. Further files add to the first, and replace what it also holds."""
        groups: dict[str, dict[str, _InFile]] = {group: {} for group in GROUPS}
        described: dict[str, Any] = {"head": ()}
        for path in (Path(path).absolute() for path in paths):
            header, shapes = _read_header(path)
            described |= {name: value for name, value in header.items() if value}
            for key, shape in shapes.items():
                group, name = key.split("/", 1)
                groups[group][name] = _InFile(path, key, shape)
        for alias, name in described.get("tied", {}).items():
            if name in groups["mean"]:
                groups["mean"][alias] = groups["mean"][name]
        described |= {group: Tensors(items) for group, items in groups.items()}
        return cls(**described)


def write_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file whole or not at all."""
    partial = path.with_name(f".{uuid4().hex}.partial")
    try:
        save_file(tensors, partial, metadata)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise ImmError(f"Cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, Size]]:
    try:
        with safe_open(path, "pt") as file:
            metadata, keys = file.metadata() or {}, file.keys()
            shapes = {key: Size(file.get_slice(key).get_shape()) for key in keys}
    except (OSError, SafetensorError) as error:
        raise ImmError(f"Cannot read {path} as a posterior: {error}") from error
    if "imm" not in metadata:
        raise ImmError(f"{path} holds plain tensors, not a posterior. Write it with Posterior.save.")
    header = json.loads(metadata["imm"])
    if (version := header.pop("format")) > FORMAT_VERSION:
        raise ImmError(f"{path} has format {version}, and this imm reads up to {FORMAT_VERSION}. Upgrade imm.")
    return header, shapes


def _tied_names(state: Mapping[str, Tensor]) -> dict[str, str]:
    first: dict[object, str] = {}
    owners = {}
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise ImmError(f"'{name}' in the state dict is a {type(tensor).__name__}, not a tensor.")
        if tensor.numel():
            owners[name] = first.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), name)
    return {name: owner for name, owner in owners.items() if name != owner}


def _snapshot(tensors: Mapping[str, Tensor], tied: Mapping[str, str]) -> Tensors:
    owners = {tied.get(name, name): tensor for name, tensor in tensors.items()}
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in owners.items()}
    return Tensors({name: copies[tied.get(name, name)] for name in tensors} | copies)


def _last_layer(state: Mapping[str, Tensor], rows: int) -> tuple[str, ...]:
    if not rows or not state:
        return ()
    for name in reversed(list(state)):
        if name.endswith("weight") and state[name].ndim > 1 and len(state[name]) == rows:
            bias = name.removesuffix("weight") + "bias"
            return (name, bias) if bias in state else (name,)
    raise ImmError(f"No layer has one row for each of the {rows} classes. Name its tensors with head=[...].")
