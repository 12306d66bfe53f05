"""The flow that runs a study."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

import pandas as pd
from prefect.artifacts import create_table_artifact

from imm.errors import ImmError
from imm_flows.execution.pool import runner_for
from imm_flows.flows.hosting import flow_store, hosted_flow
from imm_flows.store.records import LATEST_TAG, STEPS_EXPERIMENT, Record
from imm_flows.store.store import Store
from imm_flows.studies.frames import headline, latest_study_run, results_frame, summary
from imm_flows.studies.result import Result, StudyRun
from imm_flows.studies.rows import Rows
from imm_flows.studies.setting import Setting
from imm_flows.studies.sweeps import read_study
from imm_flows.studies.view import show_study


@hosted_flow("imm-study")
def run_study(
    study: str,
    seeds: list[int] | None = None,
    overrides: list[str] | None = None,
    workers: int = 1,
    dask: str | None = None,
) -> pd.DataFrame:
    """Run a preset or a study file, computing only the steps that are not stored.

    Steps run on `workers` local processes, or on Dask: `dask` is a scheduler's address, or `local`.
    Returns a row for each seed, learner, merge and task. `attrs` counts the `computed` and `cached` steps.
    """
    variants = read_study(study, seeds, overrides or ())
    first = variants[0].study
    with flow_store() as store:
        settings = {repr(one.study.tasks): Setting(one.study) for one in variants}
        _prefetch(store, first.name)
        with runner_for(store, first.device, workers, dask) as run:
            strands: list[Callable[[], list[Record]]] = [
                partial(list, Rows(run, variant, settings[repr(variant.study.tasks)], learner, seed))
                for seed in first.seeds
                for variant in variants
                for learner in first.learners
            ]
            results = {record.ref.run_id: record.ref for strand in run.each(strands) for record in strand}
            steps = sorted(one.record.ref.run_id for one in run.found.values() if one.record.ref.kind != Result.kind)
            label = f"study {first.name}"
            latest = run(StudyRun(label=label, study=first.name, results=tuple(results.values()), steps=tuple(steps)))
        stamp = f"{datetime.now(UTC).isoformat()} {latest.ref.run_id}"
        store.client.set_experiment_tag(store.experiment(first.name), LATEST_TAG, stamp)
        show_study(store, first.name)
        frame = results_frame(store, first.name, list(results))
    frame.attrs = {"computed": run.counts(cached=False), "cached": run.counts(cached=True)}
    rows: list[Any] = summary(frame).to_dict("records")
    create_table_artifact(rows, "results", headline(frame))
    return frame


def _prefetch(store: Store, study: str) -> None:
    """Most of what the study used last time will be asked for again."""
    with suppress(ImmError):
        last = latest_study_run(store, study)
        store.prefetch(STEPS_EXPERIMENT, last["steps"])
        store.prefetch(study, [ref["run_id"] for ref in last["results"]])
