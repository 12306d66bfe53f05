"""Stored results as data frames."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from mlflow.entities import Experiment, Run

from imm.errors import ImmError
from imm_flows.store.records import KIND_TAG, LATEST_TAG
from imm_flows.store.store import Store

RESULTS = f"tags.`{KIND_TAG}` = 'result' and attributes.status = 'FINISHED'"
METHOD = ["learner", "merge", "tuned", "variant"]
MEASURES = ["forgetting", "backward_transfer", "agreement", "parameters", "stored_bytes", "seconds"]
COLUMNS = ["seed", "learner", "merge", "tuned", "task", "accuracy", "run_id", "variant", "scenario", "alpha"]


def load_results(study: str | None = None) -> pd.DataFrame:
    """The rows of a study's latest run, one for each seed, learner, merge and task. Default: the last study."""
    with Store() as store:
        name, run_ids = latest_results(store, study)
        return results_frame(store, name, run_ids)


def latest_results(store: Store, study: str | None) -> tuple[str, list[str]]:
    """A study's name, and the run ids of the rows of its latest run."""
    step = latest_study_run(store, study)
    return step["study"], [ref["run_id"] for ref in step["results"]]


def latest_study_run(store: Store, study: str | None) -> Mapping[str, Any]:
    if (latest := latest_study(store, study)) is None:
        raise ImmError("No study has finished here yet. `imm run digits` runs one.")
    return store.record(latest.tags[LATEST_TAG].split()[-1]).step


def latest_study(store: Store, study: str | None = None) -> Experiment | None:
    finished = (one for one in experiments(store, study) if LATEST_TAG in one.tags)
    return max(finished, key=lambda one: one.tags[LATEST_TAG], default=None)


def experiments(store: Store, study: str | None) -> list[Experiment]:
    if study is None:
        return store.experiments()
    if store.client.get_experiment_by_name(study) is None:
        raise ImmError(f"There is no study '{study}'. `imm runs` lists what is stored.")
    return [store.client.get_experiment(store.experiment(study))]


def results_frame(store: Store, study: str, run_ids: Sequence[str]) -> pd.DataFrame:
    found = {run.info.run_id: run for run in store.runs(study, run_ids)}
    rows = [row for run_id in run_ids if run_id in found for row in _task_rows(found[run_id])]
    return pd.DataFrame(rows, columns=[*COLUMNS, *MEASURES])


def describe(run: Run) -> dict[str, Any]:
    params = run.data.params
    return {
        **{name: params.get(name, "") for name in ("study", "learner", "merge", "variant", "scenario")},
        "alpha": params.get("merge.alpha", ""),
        "seed": int(params["seed"]) if "seed" in params else None,
        "tuned": params["tuned"] == "True",
        "run_id": run.info.run_id,
    }


def _task_rows(run: Run) -> Iterable[dict[str, Any]]:
    metrics, shared = run.data.metrics, describe(run)
    for task in range(1, int(run.data.params["tasks"]) + 1):
        if (accuracy := metrics.get(f"accuracy_task_{task}")) is not None:
            yield metrics | shared | {"task": task, "accuracy": accuracy}


def by_seed(frame: pd.DataFrame) -> pd.DataFrame:
    """One row for each method and seed, with accuracy as the mean over tasks."""
    return (
        frame.groupby([*METHOD, "seed", "run_id"], sort=False, dropna=False)[["accuracy", *MEASURES]]
        .mean()
        .reset_index()
    )


def headline(frame: pd.DataFrame) -> str:
    seeds = frame["seed"].nunique()
    over = f"mean ± deviation over {seeds} seeds" if seeds > 1 else "1 seed"
    return f"{frame['task'].max()} tasks, {frame['scenario'][0]}, {over}"


def summary(frame: pd.DataFrame) -> pd.DataFrame:
    """One row of text for each method: mean ± sample deviation over seeds. Empty columns are left out."""
    rows = []
    for (learner, merge, tuned, variant), seeds in by_seed(frame).groupby(METHOD, sort=False):
        mean = seeds[MEASURES].mean()
        rows.append(
            {
                "learner": learner,
                "merge": merge,
                "tuned": "tuned" if tuned else "",
                "variant": variant,
                **{f"{name} %": _spread(seeds[name]) for name in ("accuracy", "forgetting", "agreement")},
                "params": _short(mean["parameters"]),
                "stored": _short(mean["stored_bytes"]) + "B",
                "time": f"{mean['seconds']:.{1 if mean['seconds'] < 10 else 0}f} s",
            }
        )
    table = pd.DataFrame(rows)
    return table.loc[:, (table != "").any()]


def _spread(values: pd.Series[float]) -> str:
    if values.isna().all():
        return ""
    return f"{100 * values.mean():.2f}" + (f" ± {100 * values.std():.2f}" if len(values) > 1 else "")


def _short(number: float) -> str:
    size, unit = next(
        (size, unit) for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")) if number >= size or size == 1
    )
    return f"{number / size:.3g} {unit}" if number / size < 999.5 else f"{number / size:.0f} {unit}"
