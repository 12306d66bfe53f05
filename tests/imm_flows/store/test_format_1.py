"""A workspace as format version 1 wrote it. Every release must open it; never make it anew.

It holds the study `stored` and two updates of the project `blobs`, with a network of eight hidden units.
"""

import shutil
from pathlib import Path

import pytest

from imm import ImmError
from imm_flows import load_results, predict, remerge, rollback, update_project, verify
from imm_flows.store.records import FORMAT_TAG
from imm_flows.store.store import Store


@pytest.fixture
def stored(tmp_path, prefect_url, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.xz"), tmp_path, filter="data")
    monkeypatch.setenv("IMM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inbox").mkdir()


def test_its_study_verifies_merges_again_and_reports(stored, cli, write_table):
    assert "nothing that they need is gone" in cli("check")
    rows = load_results("stored").groupby("merge")["run_id"].first()
    assert set(rows.index) == {"mean", "mode", "cov", "auto"}
    assert all(verify(run_id).recomputed for run_id in rows)
    assert verify(remerge(rows["mode"], "ties").attrs["run_id"]).recomputed == 1
    assert predict(rows["auto"], write_table(classes="d"))["prediction"].mode()[0] == "d"
    assert "report.html" in cli("report")


def test_its_project_goes_on_and_rolls_back(stored, write_table):
    write_table("inbox/3.csv", "ce")
    assert [outcome.standing.note for outcome in update_project("project.yaml")] == ["version 3"]
    assert predict("project.yaml", write_table(classes="a"))["prediction"].mode()[0] == "a"
    assert rollback("project.yaml", 1) == 1
    assert set(predict("project.yaml", write_table(classes="abcd"))["prediction"]) == {"a", "b"}


def test_a_newer_format_is_refused(stored, cli):
    run_id = load_results("stored")["run_id"][0]
    with Store() as store:
        store.client.set_tag(run_id, FORMAT_TAG, "999")
    for command in (["verify", run_id], ["check"], ["gc", "--yes"]):
        with pytest.raises(ImmError, match="has format 999.*Upgrade imm"):
            cli(*command)
