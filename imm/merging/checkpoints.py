"""Merging checkpoints that were made outside imm into one of the same kind."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from imm.errors import ImmError
from imm.merging.alpha import Alpha
from imm.merging.measurements import stored_statistics
from imm.merging.merge import merge
from imm.models import hugging_face
from imm.models.adapters import adapter_pairs
from imm.models.checkpoint import read_state_dict, unwrapped
from imm.models.head import load_posterior
from imm.posterior import Posterior, write_tensors


def is_checkpoint(path: Path) -> bool:
    """Whether this is anything but a file from `Posterior.save`."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except (OSError, SafetensorError):
        return path.is_dir() or path.suffix != ".safetensors"
    if "imm.model" in metadata:
        raise ImmError(f"{path} is an export, which lacks what its merge needs. Merge its run or project.")
    return "imm" not in metadata


def merge_checkpoints(
    paths: Sequence[Path],
    out: Path,
    method: str | None = None,
    alpha: Alpha = None,
    *,
    base: str | None = None,
    scale: float | None = None,
) -> Posterior:
    """Merge state dicts into a file, or Hugging Face folders into a folder, and return what was written.

    The method is by default `cov` if all of them were measured, and otherwise `mean`.
    """
    if missing := [path for path in paths if not path.exists()]:
        raise ImmError(f"{missing[0]} does not exist.")
    folders = {hugging_face.is_model_folder(path) for path in paths}
    if len(folders) > 1:
        raise ImmError("Some of these are Hugging Face folders and some are not. Merge checkpoints of one kind.")
    if out.resolve() in [Path(one).resolve() for one in (*paths, base) if one]:
        raise ImmError(f"{out} is one of the inputs. Write the merge somewhere else.")
    if folders == {True}:
        return _merge_folders(paths, out, method, alpha, base, scale)
    return _merge_files(paths, out, method, alpha, base, scale)


def _merge_files(
    paths: Sequence[Path], out: Path, method: str | None, alpha: Alpha, base: str | None, scale: float | None
) -> Posterior:
    states = [read_state_dict(path) for path in paths]
    names = unwrapped(states[-1])

    def as_the_last(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {names.get(short, name): tensors[name] for short, name in unwrapped(tensors).items()}

    posteriors = [
        Posterior(as_the_last(one.mean), as_the_last(one.fisher), as_the_last(one.covariances), count=one.count)
        for one in _measured(paths, [Posterior(state) for state in states], method)
    ]
    for down in adapter_pairs(states[-1]):
        if len({len(one.mean[down]) for one in posteriors if down in one.mean}) > 1:
            raise ImmError(
                f"The adapters' ranks differ at '{down}', so their scales may too. Merge their PEFT folders."
            )
    start = Posterior(as_the_last(read_state_dict(Path(base)))) if base else None
    merged = _merged(posteriors, method, alpha, start, scale)
    with TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
        partial = Path(scratch, out.name)
        if out.suffix == ".safetensors":
            write_tensors({name: tensor.clone() for name, tensor in merged.mean.items()}, partial, {"format": "pt"})
        else:
            torch.save(dict(merged.mean), partial)
        partial.replace(out)
    return merged


def _merge_folders(
    paths: Sequence[Path], out: Path, method: str | None, alpha: Alpha, base: str | None, scale: float | None
) -> Posterior:
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise ImmError(f"{out} exists already. Name a new folder.")
    tokenizers = [one for one in map(hugging_face.open_tokenizer, paths) if one is not None]
    if any(one.get_vocab() != tokenizers[0].get_vocab() for one in tokenizers[1:]):
        raise ImmError("These models' vocabularies differ, so a row of their embeddings is not the same token.")
    posteriors, kinds = [], set()
    for path in paths:
        model = hugging_face.open_model(path)
        posteriors.append(_posterior(model))
        kinds.add(type(model).__name__)
        if len(kinds) > 1:
            raise ImmError(f"A {' and a '.join(sorted(kinds))} cannot be merged.")
    posteriors = _measured(paths, posteriors, method)
    start, new = None, {}
    if base:
        pretrained, drawn = hugging_face.open_base(base, model)
        start, averaged = _posterior(pretrained), merge(posteriors, "mean", alpha)
        # What the base lacks, such as a new head, has no task vector and takes the mean.
        drawn |= set(averaged.head) if start.classes != averaged.classes else set()
        new = {name: averaged.mean[name] for name in drawn}
        start = replace(start, mean={**start.mean, **new}, classes=averaged.classes, head=averaged.head)
    merged = _merged(posteriors, method, alpha, start, scale)
    merged = replace(merged, mean={**merged.mean, **new}) if new else merged
    load_posterior(model, merged)
    with TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
        hugging_face.save_model(model, merged.classes, paths[-1], partial := Path(scratch, out.name))
        partial.replace(out)
    return merged


def _posterior(model: Any) -> Posterior:
    classes = hugging_face.class_names(model)
    head = hugging_face.head_names(model) if classes else ()
    return Posterior(model.state_dict(), classes=classes if head else (), head=head)


def _measured(paths: Sequence[Path], posteriors: Sequence[Posterior], method: str | None) -> list[Posterior]:
    """Add what `imm measure` stored, if the method can use it."""
    if method not in (None, "mode", "cov"):
        return list(posteriors)
    found = [stored_statistics(path, one.mean) for path, one in zip(paths, posteriors, strict=True)]
    if (lacking := [path for path, one in zip(paths, found, strict=True) if one is None]) and (method or any(found)):
        raise ImmError(f"{lacking[0]} has not been measured. Run `imm measure` on it, or use `--method mean`.")
    return [
        replace(one, fisher=stored.fisher, covariances=stored.covariances, count=stored.count) if stored else one
        for one, stored in zip(posteriors, found, strict=True)
    ]


def _merged(
    posteriors: Sequence[Posterior], method: str | None, alpha: Alpha, base: Posterior | None, scale: float | None
) -> Posterior:
    return merge(posteriors, method or ("cov" if posteriors[0].fisher else "mean"), alpha, base=base, scale=scale)
