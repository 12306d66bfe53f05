"""Reading the user's checkpoint without running code from it, and loading it into their model."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from imm.errors import ImmError
from imm.models.head import load_state, resize_head

# What DataParallel, compilation, activation checkpointing and FSDP put into names, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# Where training scripts keep the weights. These win over other copies in the file, such as a moving average.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model")
_FOLDER_FILES = ("*.safetensors.index.json", "model.safetensors", "*.index.json", "pytorch_model.bin")


def load_checkpoint(model: nn.Module, head: Sequence[str], path: Path) -> None:
    """Load the part of a checkpoint that fits the model. The head takes its size, and may be absent."""
    stored = dict(_flattened(_read(path)))
    state = {name: stored[theirs] for name, theirs in stored_names(stored, model, head, path).items()}
    if head and head[0] in state:
        resize_head(model, head, len(state[head[0]]))
    wanted = model.state_dict(keep_vars=True)
    sizes = {name: list(one.shape) for name, one in wanted.items() if not nn.parameter.is_lazy(one)}
    if name := next((name for name in sizes if name in state and list(state[name].shape) != sizes[name]), None):
        raise ImmError(f"'{name}' has shape {list(state[name].shape)} in {path} and {sizes[name]} in the model.")
    missing, extra = load_state(model, state, strict=False)
    # Older versions of a library often stored a buffer that newer ones compute.
    if unknown := set(extra) - dict(model.named_buffers()).keys():
        raise ImmError(f"Checkpoint {path} holds '{min(unknown)}', which the model does not have.")
    loaded = {id(tensor) for name, tensor in wanted.items() if name in state}
    for name in missing:
        if name not in head and id(wanted[name]) not in loaded and not name.endswith("num_batches_tracked"):
            raise ImmError(f"Checkpoint {path} lacks '{name}', which the model has.")


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """The weights in a checkpoint under their stored names, when there is no model to compare them with."""
    stored = _read(path)
    stored = next((stored[key] for key in _USUAL_KEYS if isinstance(stored.get(key), Mapping)), stored)
    if not stored or not all(isinstance(value, Tensor) for value in stored.values()):
        raise ImmError(f"Checkpoint {path} is not a state dict, and has none under {', '.join(_USUAL_KEYS)}.")
    return dict(stored)


def unwrapped(names: Collection[str]) -> dict[str, str]:
    """Each name by what it is without wrappers, or by itself where two would then be the same."""
    bare = {name: _WRAPPERS.sub("", name) for name in names}
    counts = Counter(bare.values())
    return {short if counts[short] == 1 else name: name for name, short in bare.items()}


def stored_names(stored: Collection[str], model: nn.Module, head: Sequence[str], path: Path) -> dict[str, str]:
    """The checkpoint's name for each of the model's, under the two prefixes that make the most names agree."""
    wanted = model.state_dict().keys()
    theirs, ours = unwrapped(stored), unwrapped(wanted)
    backbone = [short for short, name in ours.items() if name not in head]
    shared = [start for start in _prefixes(min(backbone, default="")) if all(n.startswith(start) for n in backbone)]
    votes = Counter(
        (outer, inner)
        for name in theirs
        for outer in _prefixes(name)
        for inner in shared
        if inner + name.removeprefix(outer) in ours
    )
    if not votes:
        raise ImmError(f"Checkpoint {path} has none of the model's tensors, such as '{next(iter(wanted), '')}'.")
    best = [pair for pair, count in votes.items() if count == max(votes.values())]
    best = [pair for pair in best if pair[1] == min(inner for _, inner in best)]
    outer, inner = min(best, key=lambda pair: _unusual(pair[0]))
    if rival := next((other for other, _ in best if other != outer and _unusual(other) == _unusual(outer)), None):
        raise ImmError(f"Checkpoint {path} has weights under both '{outer}' and '{rival}'. Save one of them alone.")
    inside = {inner + short.removeprefix(outer): name for short, name in theirs.items() if short.startswith(outer)}
    return {ours.get(short, short): name for short, name in inside.items()}


def _unusual(prefix: str) -> list[int]:
    """Sorts the usual places first, in their order."""
    return [(*_USUAL_KEYS, part).index(part) for part in re.split("[./]", prefix)[:-1]]


def _prefixes(name: str) -> list[str]:
    return ["", *(name[: found.end()] for found in re.finditer("[./]", name))]


def _flattened(stored: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in stored.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")


def _read(path: Path) -> Mapping[str, Any]:
    if path.is_dir():
        if not (found := next((file for names in _FOLDER_FILES for file in sorted(path.glob(names))), None)):
            raise ImmError(f"The folder {path} has no model.safetensors, pytorch_model.bin or index of shards.")
        path = found
    if not path.name.endswith(".index.json"):
        return _read_file(path)
    try:
        shards = [path.with_name(name) for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ImmError(f"Cannot read {path} as an index of the shards beside it.") from error
    return {name: tensor for shard in shards for name, tensor in _read_file(shard).items()}


class _Ignored:
    """Stands in for an object that a script saved beside its weights, so that none of its code runs."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _read_file(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise ImmError(f"Checkpoint {path} does not exist.")
    advice = "Save model.state_dict() with torch.save or safetensors, not the whole model."
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        stand_ins: list[Any] = [
            ((lambda *_: {}) if name.endswith("defaultdict") else _Ignored, name) for name in foreign
        ]
        with torch.serialization.safe_globals(stand_ins):
            stored = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise an error of any type.
        raise ImmError(f"Cannot read checkpoint {path} ({type(error).__name__}). {advice}") from error
    if not isinstance(stored, Mapping) or next(_flattened(stored), None) is None:
        raise ImmError(f"Checkpoint {path} is not a state dict. {advice}")
    return stored
