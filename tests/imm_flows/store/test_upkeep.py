import pytest

from imm import ImmError
from imm_flows import run_study, update_project, verify
from imm_flows.projects.ledger import Ledger
from imm_flows.store.store import Store
from imm_flows.store.upkeep import check_store
from imm_flows.store.workspace import Workspace
from tests.imm_flows.processes import query


def stored_bytes(home):
    return sum(file.stat().st_size for file in (home / "artifacts").rglob("*") if file.is_file())


def test_gc_shows_first_and_keeps_all_that_results_and_projects_need(pipeline, write_study, write_table, cli, tmp_path):
    kept = run_study(write_study("kept.yaml"))["run_id"][0]
    run_study(write_study("dropped.yaml", learners=["l2"]))
    (tmp_path / "inbox").mkdir()
    (tmp_path / "project.yaml").write_text("{name: blobs, inbox: inbox, settle_seconds: 0}")
    write_table("inbox/1.csv", "ab")
    update_project("project.yaml")
    assert "Nothing to reclaim" in cli("gc", "--hours", 0)

    with Store() as store:
        champion = Ledger(store, "blobs").champion.run_id
        store.client.delete_experiment(store.experiment("dropped"))
        store.client.delete_run(champion)
    before = stored_bytes(pipeline)
    assert "Nothing to reclaim" in cli("gc")
    shown = cli("gc", "--hours", 0)
    assert "train l2 · task-2" in shown and "task-1" not in shown and "blobs" not in shown
    assert stored_bytes(pipeline) == before

    assert "Removed" in cli("gc", "--hours", 0, "--yes")
    assert stored_bytes(pipeline) < before
    assert "Nothing to reclaim" in cli("gc", "--hours", 0)
    with Store() as store:
        assert f"{champion}, which 'version 1 of blobs' needs" in check_store(store)[1][0]
        store.client.restore_run(champion)
    assert verify(kept).recomputed and verify(champion).recomputed
    assert run_study("kept.yaml").attrs["computed"] == {}
    assert run_study("dropped.yaml").attrs["computed"]["train"] == 1
    assert "nothing that they need is gone" in cli("check")


def test_check_names_what_is_damaged_or_gone(pipeline, write_study, cli):
    run_study(write_study())
    (first,), (second,) = query(pipeline / "mlflow.db", "SELECT run_uuid FROM runs WHERE name LIKE 'fisher%'")
    (pipeline / "artifacts/runs" / first / "artifacts/posterior.safetensors").write_bytes(b"")
    with Store() as store:
        store.client.delete_run(second)
        count, faults = check_store(store)
    assert count > 8 and len(faults) == 2
    assert f"{second}, which" in faults[0] and f"{first} is damaged" in faults[1]
    with pytest.raises(ImmError, match="not whole"):
        cli("check")


def test_gc_waits_for_a_running_flow(home, cli):
    workspace = Workspace(home)
    (workspace.folder("flows") / "0-0-0-0-0").touch()
    with workspace.lock("flow-0-0-0-0-0"), pytest.raises(ImmError, match="A flow is running"):
        cli("gc", "--yes")
