import shutil

import pytest

from imm import ImmError
from imm_flows import run_study, verify
from imm_flows.store.store import Store
from imm_flows.store.writer import RunWriter
from imm_flows.studies.result import stored_result

pytestmark = pytest.mark.usefixtures("pipeline")


def stored(run_id):
    with Store() as store:
        return stored_result(store, run_id)


def test_only_what_changed_is_computed(write_study, tmp_path):
    tasks = {"source": "table.csv", "split": [["a", "b"], ["c"]]}
    study = write_study(tasks=tasks, learners=["weight", "l2", "drop", "l2+drop"])
    first = run_study(study)
    assert first.attrs["computed"]["train"] == 1 + 4

    again = run_study(study)
    assert again.attrs["computed"] == {}
    assert again.equals(first)

    other_alpha = run_study(study, overrides=["alpha=0.3", "learners=l2"]).attrs["computed"]
    assert other_alpha.keys() == {"merge", "evaluate", "result", "study"}

    longer = run_study(study, overrides=["tasks.split=[[a, b], [c], [d]]", "learners=l2"]).attrs["computed"]
    assert (longer["train"], longer["fisher"], longer["merge"]) == (1, 1, 1)

    (tmp_path / "table.csv").rename(tmp_path / "renamed.csv")
    renamed = ["tasks.source=renamed.csv", "learners=l2", "name=other"]
    assert run_study(study, overrides=renamed).attrs["computed"].keys() == {"result", "study"}

    header, *rows = (tmp_path / "renamed.csv").read_text().splitlines()
    edited = [f"0.5,{row.partition(',')[2]}" if row.endswith(",c") else row for row in rows]
    (tmp_path / "renamed.csv").write_text("\n".join([header, *edited]))
    assert run_study(study, overrides=renamed).attrs["computed"]["train"] == 1


@pytest.mark.parametrize("harm", ["truncate", "remove", "delete run", "delete experiment"])
def test_a_lost_step_is_computed_again_with_the_same_bits(write_study, harm):
    study = write_study()
    run_id = run_study(study)["run_id"][0]
    before = stored(run_id)
    trained = before.posteriors[1][0]
    with Store() as store:
        path = store.tensors(trained)
        {
            "truncate": lambda: path.write_bytes(path.read_bytes()[:-4]),
            "remove": path.unlink,
            "delete run": lambda: store.client.delete_run(trained.run_id),
            "delete experiment": lambda: store.client.delete_experiment(store.experiment("imm-steps")),
        }[harm]()
    with pytest.raises(ImmError, match="damaged|missing|deleted"):
        verify(run_id)
    again = run_study(study)
    assert again.attrs["computed"]["train"] == (2 if harm == "delete experiment" else 1)
    assert stored(again["run_id"][0]).weights[0].digest == before.weights[0].digest
    assert verify(run_id).recomputed == 1


def test_a_diverging_loss_names_the_task_and_caches_nothing(write_study):
    study = write_study(training={"optimizer": "sgd", "learning_rate": 1e30, "batch_size": 8})
    with pytest.raises(ImmError, match="task-1.*diverged.*learning_rate"):
        run_study(study)
    with Store() as store:
        runs = store.search([store.experiment("imm-steps")], "tags.`imm.kind` = 'train'")
        assert [run.info.status for run in runs] == ["FAILED"]


def test_a_step_records_its_settings_curve_inputs_and_versions(write_study):
    result = stored(run_study(write_study())["run_id"][0])
    first, second = (source[0] for source in result.posteriors)
    with Store() as store:
        run, losses = store.run(second.run_id), store.client.get_metric_history(second.run_id, "loss")
    assert (run.data.params["training.epochs"], run.data.params["inputs"]) == ("4", first.run_id)
    assert run.data.tags["imm.version.torch"]
    assert len(losses) == 4 and losses[-1].value < losses[0].value


def test_a_copied_workspace_never_touches_the_original(write_study, pipeline, tmp_path, monkeypatch):
    run_id = run_study(write_study())["run_id"][0]
    monkeypatch.setenv("IMM_HOME", str(shutil.copytree(pipeline, tmp_path / "copy")))
    shutil.rmtree(pipeline)
    assert verify(run_id).recomputed == 1
    assert "train" not in run_study(write_study(alpha=0.2)).attrs["computed"]
    assert not pipeline.exists()


def test_a_dead_tracking_server_is_an_error_without_its_password(write_study, monkeypatch):
    from imm_flows.servers.process import free_port

    monkeypatch.setattr("imm_flows.execution.dispatcher.RETRY_DELAYS", [0.0])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{free_port()}")
    with pytest.raises(ImmError, match="does not answer") as caught:
        run_study(write_study())
    assert "secret" not in str(caught.value)


def test_an_interrupted_step_goes_on_from_its_last_epoch(pipeline, write_study, monkeypatch):
    study = write_study(learners=["l2+drop"], training={"optimizer": "sgd", "epochs": 4, "learning_rate": 0.05})
    logged, log = [], RunWriter.metric

    def fail_in_the_seventh_epoch(writer, name, value, step=0):
        logged.extend([step] if name == "loss" else [])
        if name == "loss" and len(logged) == 7:
            raise ImmError("interrupted")
        log(writer, name, value, step)

    monkeypatch.setattr("imm.training.resume.SECONDS_BETWEEN", 0)
    monkeypatch.setattr(RunWriter, "metric", fail_in_the_seventh_epoch)
    with pytest.raises(ImmError, match="interrupted"):
        run_study(study)
    run_id = run_study(study)["run_id"][0]
    assert logged == [1, 2, 3, 4, 1, 2, 3, 3, 4]
    assert not list((pipeline / "unfinished").iterdir())
    with Store() as store:
        resumed = stored_result(store, run_id).posteriors[1][0]
        store.client.delete_run(resumed.run_id)
        assert stored_result(store, run_study(study)["run_id"][0]).posteriors[1][0].digest == resumed.digest
    assert logged[9:] == [1, 2, 3, 4]
