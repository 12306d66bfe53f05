from imm_flows.store.records import STEPS_EXPERIMENT
from imm_flows.store.store import Store
from imm_flows.store.writer import RunWriter


def test_an_experiment_that_another_machine_creates_at_the_same_moment_is_shared(home, monkeypatch):
    with Store() as store:
        create = store.client.create_experiment
        theirs = []

        def come_second(*arguments):
            theirs.append(create(*arguments))
            return create(*arguments)

        monkeypatch.setattr(store.client, "create_experiment", come_second)
        assert [store.experiment("steps")] == theirs


def test_a_step_that_another_machine_is_computing_is_left_alone(home, tmp_path, monkeypatch):
    shared, key = Store().uri, "a" * 64
    stores = []
    for machine in ("first", "second"):
        monkeypatch.setenv("IMM_HOME", str(tmp_path / machine))
        stores.append(Store(shared))
    first, second = stores
    run_id = RunWriter(first, STEPS_EXPERIMENT, "train", "train", key).run_id

    second.close_abandoned()
    assert second.find(key) is None
    assert second.client.get_run(run_id).info.status == "RUNNING"
    first.close_abandoned()
    assert second.client.get_run(run_id).info.status == "KILLED"
