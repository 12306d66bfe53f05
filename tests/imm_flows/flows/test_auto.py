import pytest

from imm import ImmError
from imm_flows import predict, remerge, run_study, verify
from imm_flows.store.store import Store
from imm_flows.studies.result import stored_result

pytestmark = pytest.mark.usefixtures("pipeline")


def test_auto_is_the_default_and_verifies_without_data(tmp_path, write_table):
    write_table(classes="abcdef")
    (tmp_path / "mine.yaml").write_text("tasks: {source: table.csv, split: 3}\nmodel: {options: {hidden: [32]}}")
    frame = run_study("mine.yaml")
    assert (set(frame["learner"]), set(frame["merge"]), set(frame["tuned"])) == ({"auto"}, {"auto"}, {False})
    assert frame["accuracy"].min() > 0.9
    assert predict(frame["run_id"][0], "table.csv")["prediction"][0] == "a"

    controls = run_study("mine.yaml", overrides=["learners=[frozen, untrained]"])
    assert controls["accuracy"].min() > 0.9
    (tmp_path / "table.csv").unlink()
    assert verify(frame["run_id"][0]).recomputed == 5
    with pytest.raises(ImmError, match="stale"):
        remerge(frame["run_id"][0], alpha=0.5)


def test_cov_is_a_running_sum_that_equals_the_merge_of_all(write_study):
    frame = run_study(write_study(tasks={"source": "table.csv", "permutations": 4}, merges=["cov"]))
    with Store() as store:
        assert len(store.follow(stored_result(store, frame["run_id"][0]).weights[0]).step["inputs"]) == 2
    assert verify(frame["run_id"][0]).recomputed == 3
    assert remerge(frame["run_id"][0])["accuracy"].tolist() == frame["accuracy"].tolist()
