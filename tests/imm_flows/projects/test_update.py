import shutil

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest

from imm import ImmError
from imm_flows import predict, rollback, update_project, verify
from imm_flows.projects.absorb import Absorption
from imm_flows.projects.config import read_project
from imm_flows.projects.ledger import Entry, Ledger, OvertakenError
from imm_flows.projects.update import champion_update
from imm_flows.store.store import Store
from tests.imm.evaluation.samples import narrow_features  # noqa: F401
from tests.imm_flows.projects.conftest import champion, champion_folder

pytestmark = pytest.mark.usefixtures("pipeline", "narrow_features")


def states(outcomes):
    return {one.standing.name: one.standing.state for one in outcomes}


def accuracy(project, table):
    return (predict(project, table)["prediction"] == pd.read_csv(table)["label"]).mean()


def test_weeks_of_batches_each_deleted_after_use(write_project, write_table, tmp_path, cli, monkeypatch):
    project, inbox = write_project(), tmp_path / "inbox"
    assert "Nothing new" in cli("update", project)

    first = write_table("inbox/week9.csv", "ab")
    write_table("inbox/week10.csv", "cd", count=300)
    assert states(update_project(project)) == {"week9.csv": "absorbed", "week10.csv": "absorbed"}
    assert cli("status", project).count("safe to delete") == 2

    (inbox / "resaved.csv").write_text(first.read_text().replace(",", ";"))
    first.rename(inbox / "renamed.csv")
    assert states(update_project(project)) == {"resaved.csv": "duplicate"}
    assert "Nothing new" in cli("update", project)
    shutil.rmtree(inbox)
    inbox.mkdir()

    monkeypatch.setattr("imm_flows.steps.step.code_digest", lambda modules: "after an upgrade")
    write_table("inbox/week9.csv", "e", count=12)
    write_table("inbox/week12.csv", "ac", seed=1)
    last = update_project(project)
    assert states(last) == {"week9.csv": "absorbed", "week12.csv": "absorbed"}
    assert "(estimate)" in last[-1].checks[-1].name
    everything = write_table("all.csv", "abcde", seed=2)
    assert champion() == 4 and accuracy(project, everything) > 0.95
    assert verify(last[-1].standing.run_id).recomputed == 6  # the encoding, a merge, three sums and the head
    with Store() as store:
        state = champion_update(store, read_project(project)).state.open(store)
        assert state.statistics["moments"].moments["counts"].tolist() == [80, 40, 340, 300, 12]

    rows = pd.read_csv(everything)
    served = mlflow.pyfunc.load_model(champion_folder())
    assert (served.predict(rows.round().astype({"x0": int}))["prediction"] == rows["label"]).mean() > 0.95
    with pytest.raises(mlflow.MlflowException, match="x0"):
        served.predict(rows.assign(x0="many"))

    assert rollback(project, 2) == champion() == 2
    assert "e" not in set(predict(project, everything)["prediction"])
    assert update_project(project) == [] and cli("status", project).count("rolled back") == 2
    assert states(update_project(project, retry=["week12.csv"])) == {"week12.csv": "absorbed"}
    assert "e" not in set(predict(project, everything)["prediction"])
    assert rollback(project) == 2


def test_bad_and_shuffled_batches_fail_once_and_leave_no_trace(write_project, write_table, tmp_path, cli):
    project = write_project(holdout="kept.csv")
    write_table("kept.csv", "abz", seed=5)
    for name, classes in (("0.csv", "xy"), ("2.csv", "cd"), ("3.csv", "ab")):
        rows = pd.read_csv(write_table(f"inbox/{name}", classes, count=100, seed=3))
        rows.assign(label=np.random.default_rng(0).permutation(rows["label"])).to_csv(f"inbox/{name}", index=False)
    write_table("inbox/1.csv", "ab")
    (tmp_path / "inbox/4.csv").write_text("x0,x1,x2,x3,x4,x5,label\n1,2,3,4,5,6,a\n1,2,3,4,5,6,\n")
    pd.read_csv("inbox/1.csv").assign(x0=1e36, x1=-1e36, x2=1e36).to_csv("inbox/4b.csv", index=False)
    write_table("inbox/5.csv", "ef")
    with pytest.raises(ImmError, match="4.csv, row 3") as caught:
        update_project(project)
    outcomes = caught.value.outcomes
    assert list(states(outcomes).values()) == [
        "rejected",
        "absorbed",
        "rejected",
        "rejected",
        "bad",
        "rejected",
        "absorbed",
    ]
    assert "(holdout)" in outcomes[-1].checks[-1].name
    assert "Nothing new" in cli("update", project)
    cli("export", project, "with.safetensors")

    for name in ("0", "2", "3", "4", "4b"):
        (tmp_path / f"inbox/{name}.csv").unlink()
    update_project(write_project(name="clean"))
    cli("export", project, "without.safetensors")
    assert (tmp_path / "with.safetensors").read_bytes() == (tmp_path / "without.safetensors").read_bytes()


def test_a_batch_that_is_still_arriving_waits(write_project, write_table, tmp_path, monkeypatch):
    write_table("inbox/1.csv", "ab")
    assert states(update_project(write_project(settle_seconds=None))) == {"1.csv": "settling"}

    absorb = Absorption.__call__

    def grow_meanwhile(self):
        decision = absorb(self)
        write_table("inbox/1.csv", "abc")
        return decision

    monkeypatch.setattr(Absorption, "__call__", grow_meanwhile)
    assert states(update_project(write_project())) == {"1.csv": "settling"}
    with Store() as store:
        assert Ledger(store, "blobs").entries == []


def test_of_two_commits_with_one_number_only_the_first_counts():
    with Store() as store:
        first, second = Ledger(store, "blobs"), Ledger(store, "blobs")
        first.append(Entry(number=1, verdict="bad", parent=None, batch="first"))
        with pytest.raises(OvertakenError):
            second.append(Entry(number=1, verdict="bad", parent=None, batch="second"))
        assert [entry.batch for entry in second.entries] == ["first"]


def test_a_fault_of_the_set_up_is_not_blamed_on_the_batch(write_project, write_table, cli):
    write_table("inbox/1.csv", "ab")
    project = write_project(model={"name": "mlp", "checkpoint": "missing.pt"})
    with pytest.raises(ImmError, match="missing.pt"):
        update_project(project)
    assert "pending" in cli("status", project)


def test_a_champion_from_elsewhere_is_not_displaced(write_project, write_table):
    with Store() as store:
        store.client.create_registered_model("blobs")
        store.client.create_model_version("blobs", "elsewhere")
        store.client.set_registered_model_alias("blobs", "champion", "1")
    write_table("inbox/1.csv", "ab")
    with pytest.raises(ImmError, match="imm did not make"):
        update_project(write_project())
    assert champion() == 1
