"""Reading one batch of a project: its examples, the model that suits them, and what became of each file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imm.data.batches import Seen
from imm.data.labelled import Files
from imm.data.preprocessing import ImagePreprocessing, preprocessing_from_json
from imm.models.defaults import IMAGE_MODEL, TABLE_OPTIONS, image_side
from imm_flows.config.model import Model
from imm_flows.projects.config import Project
from imm_flows.steps.data import BatchFiles, BatchRows, Expected, Split, expected_by, packed_mask

NOTHING_SEEN = Seen()


@dataclass(frozen=True)
class Examined:
    """The examples of a batch that are new to the project."""

    model: Model
    """The project's own, or the default for this kind of input."""
    input_shape: tuple[int, ...] | None
    train: Split
    validation: Split
    """It has the same classes, but no example of a class that has only one."""
    preprocessing: dict[str, Any]
    """The champion's, grown by this batch."""
    counts: dict[str, int]
    """Each class's examples, in both parts together."""


@dataclass(frozen=True)
class ReadBatch:
    examined: Examined | None
    """None if every example was seen before."""
    files: Files
    """By their paths inside the batch."""
    notes: tuple[str, ...]
    fingerprints: NDArray[np.int64]
    """Five bytes for each example that is used, of its raw content and its label as written."""
    repeats: NDArray[np.int64]
    """Those of the examples that were seen before."""


def read_batch(
    project: Project,
    path: Path,
    preprocessing: dict[str, Any] | None = None,
    known: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    seen: Seen = NOTHING_SEEN,
    held_out: float | None = None,
) -> ReadBatch:
    """Read and decode the whole batch, so that any fault in it raises an `ImmError` here.

    `preprocessing` and `known` are the champion's. `rename` applies after the project's own.
    With `held_out` at 0 the examples are only for measuring, so the preprocessing does not grow.
    """
    later = dict(rename or {})
    files = BatchFiles(
        path=path,
        label=project.label,
        ignore=project.ignore,
        columns=project.columns,
        declared=(*project.classes, *(project.model.classes if project.model else ())),
        known=tuple(known),
        rename=later | {old: later.get(new, new) for old, new in project.rename.items()},
    )
    source, batch = files.read(afresh=True)
    skipped = batch.repeats(seen)
    repeated, repeats, notes = int(skipped.sum()), batch.fingerprints[skipped], []
    if batch.rows_often_coincide and len(seen.fingerprints) and not repeated:
        notes.append("Most rows have a twin in this batch, so any that earlier batches had are counted again.")
    if repeated:
        notes.append(f"{repeated:,} of {len(skipped):,} examples were in earlier batches, and are not counted again.")
    inside = _inside(path, source.files)
    if skipped.all():
        return ReadBatch(None, inside, tuple(notes), batch.fingerprints[:0], repeats)

    held_out = project.held_out if held_out is None else held_out
    cut = batch.cut(held_out, project.seed, skipped)
    before = preprocessing_from_json(preprocessing) if preprocessing else None
    model = project.model or Model()
    options = replace(
        Expected(**expected_by(model, fitted=bool(before))).options(),
        preprocessing=before,
        image_size=project.image_size,
    )
    grown = before if before and not held_out else cut.preprocessing(options)
    if project.model is None and isinstance(grown, ImagePreprocessing):
        model = Model(name=IMAGE_MODEL, pretrained=True)
        if before is None:
            side = project.image_size or image_side(grown.size)
            grown = cut.preprocessing(replace(Expected(**expected_by(model)).options(), image_size=side))
    elif project.model is None and grown.kind != "text":
        model = Model(name="mlp", options=TABLE_OPTIONS)
    data = BatchRows(
        files=files, held_out=held_out, seed=project.seed, skipped=packed_mask(skipped), preprocessing=grown.to_json()
    )
    (train,), (validation,) = data.splits("train"), data.splits("validation")
    train.examples()
    examined = Examined(
        model.for_inputs(grown.kind), grown.factory_shape, train, validation, grown.to_json(), cut.counts
    )
    return ReadBatch(examined, inside, (*cut.notes(grown, before), *notes), batch.fingerprints[~skipped], repeats)


def _inside(path: Path, files: Files) -> Files:
    def short(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name.removeprefix(f"{path}/").removeprefix(f"{path.parent}/") for name in names)

    return Files(short(files.read), short(files.passed_over), short(files.unread))
