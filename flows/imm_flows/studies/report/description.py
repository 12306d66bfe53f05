"""The chapters that say what a study did."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from mlflow.entities import Run

from imm_flows.pages.page import Chapter, omitted
from imm_flows.studies.report import glossary

MOST_TASKS = 20
MOST_CLASSES = 20


def methods(frame: pd.DataFrame) -> Iterator[Chapter]:
    learners, merges = (frame[column].unique() for column in ("learner", "merge"))
    text = "A learner decides how each task is trained, once the earlier tasks' data is gone."
    yield Chapter("Learners", text, terms=glossary.explained(learners, glossary.LEARNERS))
    text = "A merge combines the weights that the tasks ended with into one model. It needs no data."
    yield Chapter("Merges", text, terms=glossary.explained(merges, glossary.MERGES))


def tasks(first: Mapping[str, Any]) -> Chapter:
    """`first` is the stored step of the study's first row."""
    rows = [(number, split["name"], _listed(split["classes"])) for number, split in enumerate(first["test"], 1)]
    order = f", in the order of {first['variant']}" if "order=" in first["variant"] else ""
    return Chapter(
        "Tasks",
        f"The tasks are learnt one after another{order}. {glossary.SCENARIOS.get(first['scenario'], '')}",
        pd.DataFrame(rows[:MOST_TASKS], columns=["task", "name", "classes"]),
        left_out=[omitted((name for _, name, _ in rows[MOST_TASKS:]), f"the table lists {MOST_TASKS} tasks")],
    )


def settings(rows: Sequence[Run]) -> Chapter:
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for run in rows:
        for name, value in sorted(run.data.params.items()):
            if name.startswith(("settings.", "merge.")) or name == "seed":
                values[name.removeprefix("settings.")][value] = None
    return Chapter(
        "Model and settings",
        "These are the settings that the rows were computed with. A setting with several values differs "
        "between rows, and the options of the model and the tasks that are not listed had their defaults.",
        terms={name: "; ".join(seen) for name, seen in sorted(values.items())},
    )


def _listed(classes: Sequence[str]) -> str:
    more = f" and {len(classes) - MOST_CLASSES} more" if len(classes) > MOST_CLASSES else ""
    return ", ".join(classes[:MOST_CLASSES]) + more
