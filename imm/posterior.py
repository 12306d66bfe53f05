"""A Gaussian posterior over a network's weights, and its file format."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from os import PathLike
from os.path import samestat
from pathlib import Path
from typing import Any, NamedTuple, cast
from uuid import uuid4

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Size, Tensor

from imm.errors import ImmError
from imm.symmetric import from_triangles, side_of_triangle, triangles

FORMAT_VERSION = 2
GROUPS = ("mean", "fisher", "covariances", "moments", "variance", "readout")
_INFER = ("<the last layer>",)
_SMALL = 2**16
_HALVED = "triangles"
"""Where a file keeps those of the covariances that are symmetric to the last bit."""


class _OpenFile:
    """Stays mapped into memory, so that it is the same after its path is deleted or saved to again."""

    def __init__(self, path: Path) -> None:
        try:
            self._path, self._opened = path, path.stat()
            self.tensors: Any = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise ImmError(f"Cannot read {path} as a posterior: {error}") from error

    @property
    def identity(self) -> str:
        return f"{self._path}:{self._opened.st_ino}:{self._opened.st_mtime_ns}"

    def read(self, key: str, shape: Size) -> Tensor:
        # A mapping of its own gives a large tensor's memory back with it, so a merge holds one at a time.
        with suppress(FileNotFoundError), ExitStack() as opened:
            own = opened.enter_context(safe_open(self._path, "pt")) if shape.numel() > _SMALL else None
            if samestat(now := self._path.stat(), self._opened):
                if now.st_mtime_ns != self._opened.st_mtime_ns:
                    raise ImmError(f"{self._path} was written over while it was open. Load it again.")
                if own:
                    return cast(Tensor, own.get_tensor(key))
        return cast(Tensor, self.tensors.get_tensor(key).clone())


class _InFile(NamedTuple):
    file: _OpenFile
    key: str
    shape: Size

    def read(self) -> Tensor:
        stored = self.file.read(self.key, self.shape)
        return from_triangles(stored) if self.key.startswith(f"{_HALVED}/") else stored


class Tensors(Mapping[str, Tensor]):
    """Named tensors that a posterior owns. Those in files are read on each access and not kept."""

    def __init__(self, items: Mapping[str, Tensor | _InFile]) -> None:
        self._items = dict(items)

    def __getitem__(self, name: str) -> Tensor:
        item = self._items[name]
        return item if isinstance(item, Tensor) else item.read()

    def __or__(self, other: "Tensors") -> "Tensors":
        return Tensors(self._items | other._items)

    def __reduce__(self) -> tuple[type, tuple[dict[str, Tensor]]]:
        return Tensors, (dict(self),)

    def where(self, is_kept: Callable[[str], bool]) -> "Tensors":
        """Those whose names pass, without reading any."""
        return Tensors({name: item for name, item in self._items.items() if is_kept(name)})

    def place(self, name: str) -> str | None:
        """Where the tensor is stored, if it is. One place never holds two different tensors."""
        item = self._items[name]
        return None if isinstance(item, Tensor) else f"{item.file.identity}:{item.key}"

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
    readout: Mapping[str, Tensor] = field(default_factory=dict)
    """The tensors of a head that answers in the place of the network's own last layer."""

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

    def __or__(self, other: "Posterior") -> "Posterior":
        """Both as one, such as weights and their Fisher. Where both hold something, `other` wins."""
        parts: dict[str, Any] = {group: getattr(self, group) | getattr(other, group) for group in GROUPS}
        parts |= {name: getattr(other, name) or getattr(self, name) for name in ("classes", "head", "count", "tied")}
        return Posterior(**parts, details={**self.details, **other.details})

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
        for name in self.covariances:
            if (blocks := tensors[f"covariances/{name}"]).ndim > 1 and blocks.equal(blocks.mT):
                tensors[f"{_HALVED}/{name}"] = triangles(tensors.pop(f"covariances/{name}"))
        header = {name: getattr(self, name) for name in ("classes", "head", "count", "tied", "details")}
        # One metadata key, because safetensors writes several in a random order.
        metadata = {"imm": json.dumps({"format": FORMAT_VERSION, **header}, sort_keys=True)}
        write_tensors(tensors, Path(path), metadata)

    def export(self, path: str | PathLike[str]) -> None:
        """Write the whole model as a plain safetensors state dict, with the classes and details as metadata."""
        state = {name: tensor.clone() if name in self.tied else tensor for name, tensor in self.mean.items()}
        if self.readout:
            state = {f"backbone.{name}": tensor for name, tensor in state.items()} | dict(self.readout)
        details = {name: value for name, value in self.details.items() if name != "state"}
        layout = {"head": self.head, "readout": bool(self.readout)}
        header = {"classes": self.classes, **details, "layout": layout}
        write_tensors(state, Path(path), {"imm.model": json.dumps(header)})

    @classmethod
    def load(cls, *paths: str | PathLike[str]) -> "Posterior":
        """Open a saved or exported posterior lazily. Further files add to the first, and replace what it also holds."""
        return reduce(or_, (_open(Path(path).absolute()) for path in paths))


def write_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file whole or not at all."""
    partial = path.with_name(f".{uuid4().hex}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode  # what the umask allows; safetensors would keep the file private
        save_file(tensors, partial, metadata)
        partial.chmod(mode)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise ImmError(f"Cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def _open(path: Path) -> Posterior:
    file = _OpenFile(path)
    metadata = file.tensors.metadata() or {}
    if "imm.model" in metadata:
        return _exported(file, json.loads(metadata["imm.model"]))
    if "imm" not in metadata:
        raise ImmError(f"{path} holds plain tensors, not a posterior. Write it with Posterior.save.")
    header = json.loads(metadata["imm"])
    if (version := header.pop("format")) > FORMAT_VERSION:
        raise ImmError(f"{path} has format {version}, and this imm reads up to {FORMAT_VERSION}. Upgrade imm.")
    groups: dict[str, dict[str, _InFile]] = {group: {} for group in GROUPS}
    for key in file.tensors.keys():  # noqa: SIM118
        group, name = key.split("/", 1)
        shape = file.tensors.get_slice(key).get_shape()
        if group == _HALVED:
            group, shape = "covariances", [*shape[:-1], *[side_of_triangle(shape[-1])] * 2]
        groups[group][name] = _InFile(file, key, Size(shape))
    groups["mean"] |= {alias: groups["mean"][name] for alias, name in header["tied"].items() if name in groups["mean"]}
    return Posterior(**header | {group: Tensors(items) for group, items in groups.items()})


def _exported(file: _OpenFile, details: dict[str, Any]) -> Posterior:
    layout, classes = details.pop("layout", {"head": (), "readout": False}), details.pop("classes")
    state = {key: _InFile(file, key, Size(file.tensors.get_slice(key).get_shape())) for key in file.tensors.keys()}  # noqa: SIM118
    start = "backbone." * layout["readout"]
    mean = Tensors({key.removeprefix(start): item for key, item in state.items() if key.startswith(start)})
    readout = Tensors({key: item for key, item in state.items() if not key.startswith(start)})
    return Posterior(mean, readout=readout, classes=classes, head=layout["head"], details=details)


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
