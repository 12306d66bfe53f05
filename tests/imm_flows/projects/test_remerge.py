"""`imm merge` and `imm erase` on a project whose inbox is gone."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from mlflow import MlflowClient
from PIL import Image

from imm import ImmError
from imm_flows import merge_project, predict, rollback, update_project, verify
from imm_flows.projects.config import read_project
from imm_flows.projects.ledger import Entry, Ledger
from imm_flows.projects.update import champion_update
from imm_flows.store.records import file_digest
from imm_flows.store.store import Store
from tests.imm_flows.conftest import blobs
from tests.imm_flows.projects.conftest import champion

PROJECT = "project.yaml"
SETTINGS = "name: blobs\ninbox: inbox\nsettle_seconds: 0\n"
WEEKS = {"1.csv": blobs("abcd", seed=1), "2.csv": blobs("ef", seed=2), "3.csv": blobs("abcg", seed=3)}


@pytest.fixture(autouse=True, scope="module")
def few_features():
    """Thousands of random features would make each step take seconds."""
    from imm.methods.auto.layout import ChooseFeatures
    from imm.methods.auto.method import Auto

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Auto, "features", lambda self: ChooseFeatures(self.plain_head, stage_width=32, cosine_width=128))
        yield


@pytest.fixture(scope="module")
def three_weeks(few_features, tmp_path_factory, blank_home, prefect_url):
    folder = tmp_path_factory.mktemp("weeks")
    (folder / "inbox").mkdir()
    (folder / PROJECT).write_text(SETTINGS + "model: {name: mlp, options: {hidden: [16]}}")
    for name, table in WEEKS.items():
        table.to_csv(folder / "inbox" / name, index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IMM_HOME", str(shutil.copytree(blank_home, folder / "home")))
        patch.setenv("PREFECT_API_URL", prefect_url)
        update_project(str(folder / PROJECT))
    for name in WEEKS:
        (folder / "inbox" / name).unlink()
    return folder


@pytest.fixture
def weeks(three_weeks, tmp_path, prefect_url, monkeypatch):
    shutil.copytree(three_weeks, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("IMM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    monkeypatch.chdir(tmp_path)


def served():
    with Store() as store:
        return champion_update(store, read_project(PROJECT))


def moments():
    with Store() as store:
        found = served().state.open(store).statistics["moments"]
        return found.classes, dict(found.moments)


def counts():
    classes, tensors = moments()
    return dict(zip(classes, tensors["counts"].tolist(), strict=True))


def answers(classes):
    (table := blobs(classes, 10, seed=9)).to_csv("new.csv", index=False)
    return "".join(predict(PROJECT, "new.csv")["prediction"].groupby(table["label"]).agg(lambda one: one.mode()[0]))


def absorb(name, table):
    table.to_csv(f"inbox/{name}", index=False)
    return update_project(PROJECT)[0].standing.state


def stored_digests():
    return {file_digest(file) for file in Path("home/artifacts").rglob("*.safetensors")}


def test_without_a_batch_equals_never_having_had_it(weeks, cli):
    printed = cli("merge", PROJECT, "--without", "2.csv")
    assert "as if it had never come" in printed and "now version 4" in printed
    assert verify(printed.split()[-1]).recomputed >= 2
    assert "Nothing to change" in cli("merge", PROJECT, "--without", "2.csv")
    shown = cli("status", PROJECT)
    assert "left out" in shown and "without 2.csv" in shown
    assert answers("abcdg") == "abcdg" and not set(answers("ef")) & set("ef")
    classes, merged = moments()

    assert rollback(PROJECT) == 3 and answers("ef") == "ef"
    rollback(PROJECT, 1)
    WEEKS["3.csv"].to_csv("inbox/3.csv", index=False)
    update_project(PROJECT, retry=["3.csv"])
    assert classes == moments()[0]
    torch.testing.assert_close(merged, moments()[1])


def test_names_outlast_later_batches_and_later_merges(weeks, cli):
    arguments = "merge", PROJECT, "--rename", "a=z", "--rename", "e=f", "--drop", "d"
    cli(*arguments)
    assert "Nothing to change" in cli(*arguments)
    assert answers("abef") == "zbff" and set(served().records) == set("zbcg")
    assert absorb("4.csv", blobs("abce", seed=4)) == "absorbed"
    assert counts() == {"z": 120, "b": 120, "c": 120, "f": 120, "g": 40}

    merged = merge_project(PROJECT, without=["3.csv"], rename=["z=y"], decay=0.5)
    assert "keeps a trace" in merged.notes[0] and verify(merged.run_id).recomputed >= 3
    assert counts() == {"y": 50, "b": 50, "c": 50, "f": 80} and answers("abce") == "ybcf"
    with pytest.raises(ImmError, match="is rejected"):
        absorb("5.csv", blobs("ab", seed=5).replace({"a": "b", "b": "a"}))
    assert absorb("6.csv", WEEKS["3.csv"][1:]) == "absorbed" and counts()["y"] == 89


def test_a_name_in_use_stands_for_itself():
    ledger = Ledger.__new__(Ledger)
    steps = [{"a": "b"}, {"b": "c", "x": "y", "y": "x"}, {"d": "a"}]
    ledger.entries = [
        Entry(number=n + 1, verdict="merged", parent=n or None, renames=one) for n, one in enumerate(steps)
    ]
    assert ledger.renames == {"b": "c", "d": "a"}


def test_erasing_leaves_no_file_that_holds_the_batch(weeks, cli, monkeypatch):
    with Store() as store:
        second = store.record(Ledger(store, "blobs").entries[1].run_id).step["state"]
    own, later_sum = second["own"]["moments"][0]["digest"], served().state.statistics["moments"][0].digest
    with pytest.raises(ImmError, match="is in the champion"):
        cli("erase", PROJECT, "2.csv", "--yes")
    with pytest.raises(ImmError, match="No batch '7.csv'"):
        merge_project(PROJECT, without=["7.csv"])
    run_id = merge_project(PROJECT, without=["2.csv"]).run_id
    before = stored_digests()
    assert "versions 2, 3" in cli("erase", PROJECT, "2.csv") and stored_digests() == before and own in before

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(MlflowClient, "delete_model_version", lambda *_: 1 / 0)
        cli("erase", PROJECT, "2.csv", "--yes")
    assert "partly erased" in cli("status", PROJECT)
    cli("erase", PROJECT, "2.csv", "--yes")
    assert "partly" not in cli("status", PROJECT) and not {own, later_sum} & stored_digests()
    with Store() as store:
        assert sorted(int(one.version) for one in store.client.search_model_versions()) == [1, 4]
        assert [one.verdict for one in Ledger(store, "blobs").entries[3:]] == ["merged", "erased"]
    assert len(list(Path("home/artifacts").rglob("MLmodel"))) == 2
    with pytest.raises(ImmError, match="Version 3 was erased"):
        rollback(PROJECT)
    cli("gc", "--yes", "--hours", 0)
    cli("check")
    assert verify(run_id).recomputed and champion() == 4
    assert rollback(PROJECT, 1) == 1
    WEEKS["2.csv"].to_csv("inbox/2.csv", index=False)
    update_project(PROJECT, retry=["2.csv"])
    assert answers("aef") == "aef"


def write_colours(folder, seed):
    noise = np.random.default_rng(seed)
    for name, colour in {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200)}.items():
        (folder / name).mkdir(parents=True)
        for number in range(40):
            pixels = (colour + noise.integers(0, 50, (8, 8, 3))).astype("uint8")
            Image.fromarray(pixels).save(folder / name / f"{number}.png")


def test_a_backbone_that_moved_is_merged_anew_only_with_inputs(pipeline, cli):
    model = "model: {name: cnn, options: {width: 4, hidden: 16}}\nauto: {alpha: 0.5}\ntraining: {epochs: 1}"
    Path(PROJECT).write_text(SETTINGS + model)
    for week in (1, 2, 3):
        write_colours(Path(f"inbox/{week}"), week)
    update_project(PROJECT)
    shutil.rmtree("inbox")
    write_colours(Path("inputs"), 9)
    weights = served().state.weights

    with pytest.raises(ImmError, match="Give --inputs"):
        merge_project(PROJECT, alpha=0.1)
    with pytest.raises(ImmError, match="at least 100 examples"):
        merge_project(PROJECT, alpha=0.1, inputs="inputs/red")
    assert "stay in the network" in cli("merge", PROJECT, "--without", "2")
    assert served().state.weights == weights and set(counts().values()) == {80}
    assert "weights trained on it stay" in cli("erase", PROJECT, "2", "--yes")

    printed = cli("merge", PROJECT, "--inputs", "inputs")
    assert "were carried" in printed and served().state.weights != weights
    printed = cli("erase", PROJECT, "2", "--yes")
    assert "versions 2, 3, 4" in printed and "weights trained" not in printed
    assert verify(merge_project(PROJECT, drop=["green"]).run_id).recomputed >= 3
    found = predict(PROJECT, "inputs")
    truth = pd.Series([name.split("/")[0] for name in found["input"]])
    assert (found["prediction"] == truth)[truth != "green"].all()


@pytest.mark.slow
def test_the_papers_merge_gives_the_remaining_batches_equal_weights(pipeline, cli):
    Path("inbox").mkdir()
    Path(PROJECT).write_text(SETTINGS + "model: {name: mlp, options: {hidden: [16]}}\nmethod: mode")
    for week in (1, 2, 3):
        blobs("abc", 200, seed=week).to_csv(f"inbox/{week}.csv", index=False)
    update_project(PROJECT)
    merged = merge_project(PROJECT, without=["2.csv"], rename=["a=z"], drop=["b"], method="mean")
    assert "were not carried" in merged.notes[1] and verify(merged.run_id).recomputed >= 3
    with Store() as store:
        first, last = (link.open(store).own["trained"].mean for link in served().history if "moments" in link.own)
        weights = served().state.open(store).weights.mean["hidden1.weight"]
        torch.testing.assert_close(weights, (first["hidden1.weight"] + last["hidden1.weight"]) / 2)
    assert answers("ac") == "zc"
    assert absorb("4.csv", blobs("ac", 200, seed=4)) == "absorbed" and answers("ac") == "zc"
    cli("report", PROJECT)


def test_examples_that_a_merge_took_out_are_not_safe_to_delete_and_can_be_learnt_again(weeks, cli):
    assert absorb("4.csv", pd.concat([WEEKS["2.csv"], blobs("ab", seed=4)])) == "absorbed"
    assert "safe to delete" in cli("status", PROJECT)
    merge_project(PROJECT, without=["2.csv"])
    assert "safe to delete" not in cli("status", PROJECT) and "e" not in counts()
    assert update_project(PROJECT, retry=["4.csv"])[0].standing.safe_to_delete
    assert (counts()["e"], counts()["a"]) == (40, 120)

    merge_project(PROJECT, drop=["e", "d"])
    assert "examples of 'e', which were dropped" in cli("update", PROJECT)
    assert update_project(PROJECT, retry=["4.csv"])[0].standing.safe_to_delete
    assert absorb("5.csv", WEEKS["1.csv"][1:]) == "absorbed"
    assert (counts()["e"], counts()["d"], counts()["a"]) == (40, 40, 120)


def test_erasing_takes_neither_another_batch_nor_the_wrong_one(weeks, cli):
    rollback(PROJECT, 1)
    with pytest.raises(ImmError, match="3.csv was rolled back and is built on 2.csv.*--to 3"):
        cli("erase", PROJECT, "2.csv", "--yes")
    assert absorb("3.csv", blobs("ab", seed=7)) == "absorbed"
    with pytest.raises(ImmError, match="3.csv is in the champion.*run id") as refusal:
        cli("erase", PROJECT, "3.csv", "--yes")
    assert "version 3" in cli("erase", PROJECT, str(refusal.value).split()[-1].rstrip("."), "--yes")
    assert "Erased 2.csv" in cli("erase", PROJECT, "2.csv", "--yes")


def test_a_merge_is_safe_to_repeat_and_refuses_settings_that_the_model_was_not_begun_with(weeks, cli):
    for _ in range(2):
        cli("merge", PROJECT, "--rename", "a=b", "--rename", "b=a")
        assert answers("abc") == "bac"
    settings = Path(PROJECT).read_text()
    for change in ("method: mean", "auto: {plain_head: true}"):
        Path(PROJECT).write_text(f"{settings}\n{change}")
        with pytest.raises(ImmError, match="need a model that was begun with them"):
            merge_project(PROJECT)


def test_no_rollback_goes_to_sums_that_cannot_be_computed_again(weeks):
    with Store() as store:
        first = store.record(Ledger(store, "blobs").entries[0].run_id).step["state"]["own"]["moments"][0]
        store.client.delete_run(first["run_id"])
    with pytest.raises(ImmError, match="moments run"):
        rollback(PROJECT)
