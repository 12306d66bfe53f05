import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from imm import ImmError
from imm.data.unlabelled import frame_inputs
from imm.models.builtin import mlp
from imm_flows import load_model, predict, remerge, run_study
from imm_flows.store.store import Store
from imm_flows.studies.result import stored_result

pytestmark = pytest.mark.usefixtures("pipeline")

OWN_MODEL = """
from torch import nn

def make():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.{activation}(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 9)
    )
"""


@pytest.fixture
def photos(tmp_path):
    noise = np.random.default_rng(0)
    for name, colour in {
        "red": (200, 0, 0),
        "grün": (0, 200, 0),
        "blue": (0, 0, 200),
        "=grey": (99, 99, 99),
    }.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(12):
            pixels = (colour + noise.integers(0, 50, (8, 8, 3))).astype("uint8")
            Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{number}.png")
    return tmp_path / "photos"


def test_own_model_on_own_images(write_study, photos, tmp_path, cli):
    (tmp_path / "net.py").write_text(OWN_MODEL.format(activation="ReLU"))
    study = write_study(
        tasks={"source": "photos", "split": 2},
        model="net.py:make",
        learners=["l2+drop", "joint"],
        training={"epochs": 25, "batch_size": 16, "learning_rate": 0.05, "augment": True},
    )
    merged, joint = run_study(study)["run_id"].unique()
    with Store() as store:
        trained = store.follow(stored_result(store, merged).posteriors[1][0])
    assert trained.values["without_drop_transfer"] == ["1"]

    cli("predict", joint, "photos", "--csv", "out.csv")
    rows = pd.read_csv("out.csv")
    assert set(rows["prediction"]) == {"red", "grün", "blue", "'=grey"}
    assert (rows["prediction"] == rows["input"].str.split("/").str[0]).all()
    assert "\tred\t" in cli("predict", joint, "photos/red/0.png")

    assert "--run-code" in remerge(merged, "mean").attrs["not_evaluated"]
    assert len(remerge(merged, "mean", run_code=True)) == 2

    (tmp_path / "net.py").write_text(OWN_MODEL.format(activation="Tanh"))
    assert "has changed" in remerge(merged, "mean", 0.4, run_code=True).attrs["not_evaluated"]
    assert run_study(study, overrides=["learners=l2+drop"]).attrs["computed"]["train"] == 2


@pytest.mark.parametrize(
    ("tasks", "head", "scenario"),
    [
        ({}, "per-task", "task-incremental"),
        ({"shared_labels": True}, "growing", "domain-incremental"),
        ({}, "fixed", "class-incremental"),
    ],
)
def test_results_name_their_scenario(write_study, tasks, head, scenario):
    model = {"name": "mlp", "options": {"hidden": [16]}, "head": head}
    frame = run_study(
        write_study(tasks={"source": "table.csv", "split": 2, **tasks}, model=model, merges="none"),
        overrides=["training.epochs=15"],
    )
    assert set(frame["scenario"]) == {scenario}
    assert frame["accuracy"][1] > 0.9
    if head == "per-task":
        with pytest.raises(ImmError, match="--task"):
            predict(frame["run_id"][0], "table.csv")
        assert predict(frame["run_id"][0], "table.csv", task=2)["prediction"].tolist()[-5:] == ["d"] * 5


def test_a_trained_network_as_a_task_whose_data_is_gone(write_study, tmp_path):
    torch.save(mlp([6], 30, [16]).state_dict(), tmp_path / "old.pt")
    model = {
        "name": "mlp",
        "options": {"hidden": [16]},
        "checkpoint": "old.pt",
        "start": "earlier-task",
        "head": "per-task",
    }
    study = write_study(
        tasks={"sources": ["table.csv"]},
        model=model,
        learners=["weight", "lwf", "ewc"],
        merges=["none", "mode"],
    )
    frame = run_study(study).set_index(["learner", "merge"])
    assert frame.loc[("weight", "mode"), "agreement"] > frame.loc[("weight", "none"), "agreement"]
    assert frame.loc[("lwf", "none"), "agreement"] > frame.loc[("weight", "none"), "agreement"]
    with Store() as store:
        start, fisher, *_ = stored_result(store, frame.loc[("weight", "mode"), "run_id"]).posteriors[0]
        assert (start.kind, store.follow(fisher).values["estimator"]) == ("start", "sampled")


def test_a_trained_network_as_the_first_task(write_study, tmp_path):
    torch.save(mlp([6], 2, [16]).state_dict(), tmp_path / "old.pt")
    model = {"name": "mlp", "options": {"hidden": [16]}, "checkpoint": "old.pt", "start": "first-task"}
    computed = run_study(write_study(model=model)).attrs["computed"]
    assert (computed["train"], computed["fisher"]) == (1, 2)
    raw = run_study(write_study(model=model | {"mean": [0], "std": [2]}, learners="auto"))
    ones = pd.DataFrame(np.ones((1, 6))).add_prefix("x")
    assert frame_inputs(ones, load_model(raw["run_id"][0]).preprocessing).unique().tolist() == [0.5]
    with pytest.raises(ImmError, match="2 outputs, for 3 classes"):
        run_study(write_study(model=model | {"classes": ["a", "b", "z"]}))


def test_a_model_that_does_not_fit_the_data_is_refused_before_training(write_study, tmp_path):
    (tmp_path / "net.py").write_text(OWN_MODEL.format(activation="ReLU"))
    with pytest.raises(ImmError, match=r"cannot run on inputs of \[6\]"):
        run_study(write_study(model="net.py:make"))
