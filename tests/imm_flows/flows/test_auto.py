import pytest

from imm import ImmError
from imm_flows import predict, remerge, run_study, verify
from imm_flows.store.store import Store
from imm_flows.studies.result import stored_result

pytestmark = pytest.mark.usefixtures("pipeline")


def test_auto_is_the_default_and_merges_again_without_data(tmp_path, write_table, cli):
    write_table(classes="abcdef")
    (tmp_path / "mine.yaml").write_text("tasks: {source: table.csv, split: 3}\nmodel: {options: {hidden: [32]}}")
    frame = run_study("mine.yaml")
    assert (set(frame["learner"]), set(frame["merge"]), set(frame["tuned"])) == ({"auto"}, {"auto"}, {False})
    assert frame["accuracy"].min() > 0.9
    assert predict(frame["run_id"][0], "table.csv")["prediction"][0] == "a"

    controls = run_study("mine.yaml", overrides=["learners=[frozen, untrained]"])
    assert controls["accuracy"].min() > 0.9

    run_id = frame["run_id"][0]
    fewer = remerge(run_id, tasks=[1, 3])
    assert fewer["accuracy"].round().tolist() == [1, 0, 1] and "as if it had never come" in fewer.attrs["notes"][0]
    with pytest.raises(ImmError, match="There is no task"):
        remerge(run_id, without=["week 9"])
    renamed = remerge(fewer.attrs["run_id"], rename=["a=z"], drop=["f"])
    assert "renamed" in renamed.attrs["not_evaluated"]
    assert set(predict(renamed.attrs["run_id"], "table.csv")["prediction"]) == set("zbe")
    (tmp_path / "table.csv").unlink()
    assert verify(run_id).recomputed >= 4
    printed = cli("merge", run_id, "--decay", "0.5")
    assert "Could not evaluate" in printed and verify(printed.split()[-1]).recomputed >= 3


def test_cov_is_a_running_sum_that_equals_the_merge_of_all(write_study):
    frame = run_study(write_study(tasks={"source": "table.csv", "permutations": 4}, merges=["cov"]))
    with Store() as store:
        assert len(store.follow(stored_result(store, frame["run_id"][0]).weights[0]).step["inputs"]) == 2
    assert verify(frame["run_id"][0]).recomputed == 3
    assert remerge(frame["run_id"][0])["accuracy"].tolist() == frame["accuracy"].tolist()
