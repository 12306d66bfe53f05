import math

import pandas as pd
import pytest

from imm_flows import run_study
from imm_flows.studies.comparison import paired_differences
from imm_flows.studies.frames import MEASURES


def test_every_baseline_runs_with_task_identity(write_study, pipeline):
    learners = ["ewc", "online-ewc", "lwf", "progressive", "pathnet", "joint"]
    model = {"name": "mlp", "options": {"hidden": [16]}, "head": "per-task"}
    frame = run_study(write_study(model=model, learners=learners, merges=["none"]))
    assert frame["learner"].unique().tolist() == learners
    assert frame["accuracy"].min() > 0.85
    assert frame[frame["learner"].isin(["progressive", "pathnet"])]["forgetting"].eq(0).all()


def test_a_sweep_shares_what_it_can(write_study, pipeline):
    frame = run_study(write_study(learners=["weight", "l2"], transfer={"l2": [0.1, 1]}, merges=["none"]))
    assert frame.attrs["computed"]["train"] == 1 + 1 + 2
    assert frame["variant"].unique().tolist() == ["", "l2=0.1", "l2=1"]


def test_a_tuned_strength_is_marked(write_study, pipeline):
    frame = run_study(write_study(learners=["weight", "ewc"], tune="strength", budget=3, merges="none"))
    assert frame.attrs["computed"]["train"] == 1 + 1 + 3
    assert frame[frame["tuned"]]["learner"].unique().tolist() == ["ewc"]


def test_independent_tasks_share_one_start(write_study, pipeline):
    tasks = {"source": "table.csv", "split": 2}
    model = {"name": "mlp", "options": {"hidden": [16]}, "head": "per-task"}
    frame = run_study(write_study(tasks=tasks, model=model, independent=True, merges=["task-arithmetic"], scale=1))
    assert frame["accuracy"].min() > 0.85


def test_paired_differences_by_hand():
    rows = [
        {"learner": learner, "seed": seed, "accuracy": accuracy, "run_id": f"{learner}{seed}"}
        for learner, accuracies in {"a": [0.5, 0.7, 0.9], "b": [0.49, 0.68, 0.87]}.items()
        for seed, accuracy in enumerate(accuracies)
    ]
    frame = pd.DataFrame(rows).assign(merge="none", tuned=False, variant="", **dict.fromkeys(MEASURES, 0))
    reference, table = paired_differences(frame)
    half = 4.302653 / math.sqrt(3)
    assert reference == "a"
    assert table.iloc[0].tolist() == [
        "b",
        pytest.approx(-2),
        pytest.approx(-2 - half),
        pytest.approx(-2 + half),
    ]
