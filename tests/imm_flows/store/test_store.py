from imm_flows.store.store import Store


def test_an_experiment_that_another_machine_creates_at_the_same_moment_is_shared(home, monkeypatch):
    with Store() as store:
        create = store.client.create_experiment
        theirs = []

        def come_second(*arguments):
            theirs.append(create(*arguments))
            return create(*arguments)

        monkeypatch.setattr(store.client, "create_experiment", come_second)
        assert [store.experiment("steps")] == theirs
