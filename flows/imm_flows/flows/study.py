"""The flow that runs a study."""

from datetime import UTC, datetime

import pandas as pd
from prefect.artifacts import create_link_artifact, create_table_artifact

from imm.hardware import pick_device
from imm_flows.config.sweeps import read_study
from imm_flows.flows.hosting import hosted_flow
from imm_flows.flows.rows import Rows
from imm_flows.flows.setting import Setting
from imm_flows.results.frames import headline, results_frame, summary
from imm_flows.servers.links import default_server, experiment_page
from imm_flows.steps.data import forget_data
from imm_flows.steps.result import StudyRun
from imm_flows.steps.runner import Runner
from imm_flows.store.records import LATEST_TAG
from imm_flows.store.store import Store


@hosted_flow("imm-study")
def run_study(study: str, seeds: list[int] | None = None, overrides: list[str] | None = None) -> pd.DataFrame:
    """Run a preset or a study file, computing only the steps that are not stored.

    Returns a row for each seed, learner, merge and task. `attrs` counts the `computed` and `cached` steps.
    """
    variants = read_study(study, seeds, overrides or ())
    first = variants[0].study
    device = pick_device(first.device)
    try:
        settings = {one.study.tasks: Setting(one.study) for one in variants}
        with Store() as store:
            run = Runner(store, device)
            results = {
                record.ref.run_id: record.ref
                for seed in first.seeds
                for variant in variants
                for learner in first.learners
                for record in Rows(run, variant, settings[variant.study.tasks], learner, seed)
            }
            latest = run(StudyRun(label=f"study {first.name}", study=first.name, results=tuple(results.values())))
            stamp = f"{datetime.now(UTC).isoformat()} {latest.ref.run_id}"
            store.client.set_experiment_tag(store.experiment(first.name), LATEST_TAG, stamp)
            frame = results_frame(store, first.name, list(results))
            page = experiment_page(default_server(), store.experiment(first.name))
    finally:
        forget_data()
    frame.attrs = {"computed": dict(run.computed), "cached": dict(run.cached)}
    table = summary(frame)
    create_table_artifact({name: table[name].tolist() for name in table.columns}, "results", headline(frame))
    create_link_artifact(page, "Open the results in MLflow", "mlflow", "On one machine, `imm ui` serves this.")
    return frame
