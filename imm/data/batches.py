"""One batch of a stream as training and validation examples, whatever the order of its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from imm.data.examples import Examples, concatenate, from_store
from imm.data.kind import Preprocessing
from imm.data.labelled import Source
from imm.data.names import folded, natural_order
from imm.data.options import Options
from imm.data.tasks import Task, held_out_count, refuse_respellings, seed_for

FINGERPRINT_BYTES = 5


class Seen(NamedTuple):
    """The fingerprints of the examples that a model has learnt."""

    fingerprints: NDArray[np.int64] = np.zeros(0, np.int64)
    by_class: Mapping[str, NDArray[np.int64]] = {}
    """For a class of which it no longer has them all, those that still count."""


class LabelledBatch:
    """All of a source's examples in the order of their fingerprints, under the names that the model uses."""

    def __init__(self, source: Source, known: Sequence[str] = (), rename: Mapping[str, str] | None = None) -> None:
        self.parts = [part for part in (source.train, source.validation, source.test) if part]
        # A known class keeps its spelling. Single letters are spared, since A and a may well be two classes.
        renamed = {folded(old) if len(old) > 1 else old: new for old, new in (rename or {}).items()}
        spelling = {folded(name): name for name in known if len(name) > 1}
        names: list[str] = []
        tables = []
        for number, part in enumerate(self.parts):
            hashes = part.items.hashes()
            for name, rows in part.rows.items():
                salt = pd.util.hash_array(np.array([folded(name) if len(name) > 1 else name], object))
                labelled = pd.util.hash_array(hashes[rows.numpy()] ^ salt)
                tables.append(
                    pd.DataFrame({"content": labelled, "part": number, "row": rows.numpy(), "name": len(names)})
                )
                name = renamed.get(name, renamed.get(folded(name), name) if len(name) > 1 else name)
                names.append(spelling.get(folded(name), name))
        refuse_respellings(natural_order(names))
        table = pd.concat(tables, ignore_index=True).sort_values("content", kind="stable", ignore_index=True)
        # Equal rows are numbered, so that a later export with one more copy brings one new example.
        content: NDArray[Any] = table["content"].to_numpy() + table.groupby("content").cumcount().to_numpy(np.uint64)
        # If most rows equal another row of the same batch, then a row that was seen before is probably a new example
        # all the same. So each fingerprint also covers the whole batch, and only a whole batch counts as a repeat.
        self.rows_often_coincide = bool(table["content"].duplicated(keep=False).mean() > 0.5)
        if self.rows_often_coincide:
            content += pd.util.hash_array(content).sum()
        shortened = pd.util.hash_array(content) >> np.uint64(64 - 8 * FINGERPRINT_BYTES)
        self.fingerprints: NDArray[np.int64] = shortened.astype(np.int64)
        self._table, self._names = table, np.array(names, object)[table["name"].to_numpy()]

    def repeats(self, seen: Seen) -> NDArray[np.bool_]:
        repeated = np.isin(self.fingerprints, seen.fingerprints)
        for name, own in seen.by_class.items():
            repeated &= (self._names != name) | np.isin(self.fingerprints, own)
        return repeated

    def cut(self, held_out: float, seed: int = 0, skipped: NDArray[np.bool_] | None = None) -> "Cut":
        """Hold out a share of each class, but never its last example."""
        kept = np.arange(len(self._table)) if skipped is None else np.flatnonzero(~skipped)
        groups = pd.Series(kept).groupby(self._names[kept]).indices
        classes = tuple(natural_order(map(str, groups)))
        labels, held = np.zeros(len(kept), np.int64), np.zeros(len(kept), bool)
        for label, name in enumerate(classes):
            places = np.asarray(groups[name])
            generator = torch.Generator().manual_seed(seed_for(seed, f"class {name}"))
            order = torch.randperm(len(places), generator=generator).numpy()
            labels[places], held[places[order[: held_out_count(len(places), held_out)]]] = label, True
        return Cut(self, classes, self._table.iloc[kept].assign(label=labels, held=held))


@dataclass(frozen=True)
class Cut:
    """A batch's training and validation rows, not yet preprocessed."""

    batch: LabelledBatch
    classes: tuple[str, ...]
    table: pd.DataFrame

    @cached_property
    def counts(self) -> dict[str, int]:
        return dict(zip(self.classes, np.bincount(self.table["label"]).tolist(), strict=True))

    def preprocessing(self, options: Options) -> Preprocessing:
        """`options.preprocessing` grown by the training rows, or else one fitted to them."""
        train = self.table[~self.table["held"]]
        first = train[train["part"] == train["part"].min()]
        items, rows = self.batch.parts[int(first["part"].iloc[0])].items, _tensor(first["row"])
        return items.extend(rows, options.preprocessing) if options.preprocessing else items.fit(rows, options)

    def notes(self, preprocessing: Preprocessing, before: Preprocessing | None) -> list[str]:
        rows = _tensor(self.table["row"][self.table["part"] == 0])
        return self.batch.parts[0].items.notes(rows, preprocessing, before)

    def task(self, name: str, preprocessing: Preprocessing, max_memory_mb: float = Options.max_memory_mb) -> Task:
        """A task with training and validation examples, and none for testing."""
        stream = len(self.table) * self.batch.parts[0].items.row_bytes(preprocessing) > max_memory_mb * 2**20

        def examples(table: pd.DataFrame) -> Examples:
            parts = []
            for number, part in enumerate(self.batch.parts):
                own = table[table["part"] == number]
                parts.append(
                    from_store(part.items.store(_tensor(own["row"]), preprocessing, stream), _tensor(own["label"]))
                )
            return concatenate(parts)

        train, validation = (examples(self.table[self.table["held"] == held]) for held in (False, True))
        return Task(name, self.classes, train, validation, validation.select(torch.arange(0)))


def _tensor(column: pd.Series) -> Tensor:
    return torch.tensor(column.to_numpy(np.int64))
