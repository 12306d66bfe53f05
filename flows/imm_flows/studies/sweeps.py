"""A study file with lists of values stands for one study for each combination."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imm.errors import ImmError
from imm_flows.config.files import read_settings, validated, with_value
from imm_flows.studies.config import Study
from imm_flows.studies.presets import study_path

MAX_COMBINATIONS = 1000
MAX_STAGES = 100_000


@dataclass(frozen=True)
class Variant:
    study: Study
    swept: Mapping[str, Any]
    """The values that set this variant apart, by dotted key."""


def read_study(study: str | Path, seeds: Sequence[int] | None = None, overrides: Sequence[str] = ()) -> list[Variant]:
    path = study_path(study)
    settings = {"name": path.stem} | read_settings(Study, path, overrides)
    if "inbox" in settings:
        raise ImmError(f"{path.name} is a project file, not a study. `imm update FILE` runs one.")
    if seeds is not None:
        settings["seeds"] = list(seeds)
    axes = dict(_axes(settings))
    if (count := math.prod(map(len, axes.values()))) > MAX_COMBINATIONS:
        raise ImmError(f"{path.name} sweeps {count:,} combinations; the limit is {MAX_COMBINATIONS:,}.")
    variants = []
    for values in itertools.product(*axes.values()):
        swept = dict(zip(axes, values, strict=True))
        for key, value in swept.items():
            settings = with_value(settings, key, value)
        variants.append(Variant(validated(Study, settings, path), swept))
    one = variants[0].study
    stages = count * len(one.seeds) * len(one.learners) * one.tasks.count
    if stages > MAX_STAGES:
        raise ImmError(f"{path.name} would train up to {stages:,} tasks; the limit is {MAX_STAGES:,}.")
    return variants


def _axes(settings: Mapping[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    for section in ("training", "transfer", "statistics"):
        if isinstance(values := settings.get(section), Mapping):
            for key, value in values.items():
                if isinstance(value, list) and value:
                    yield f"{section}.{key}", value
    tasks = settings.get("tasks")
    order = tasks.get("order") if isinstance(tasks, Mapping) else None
    if isinstance(order, list) and order and isinstance(order[0], list):
        yield "tasks.order", order
