"""What an update says about each batch, and what a user can do about it."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from imm import ImmError
from imm.evaluation.gate import Check
from imm_flows import predict, update_project
from imm_flows.projects import absorb
from imm_flows.projects.config import read_project
from imm_flows.projects.decision import verdict_of
from imm_flows.projects.ledger import Ledger
from imm_flows.spreadsheets import write_csv
from imm_flows.store.store import Store
from tests.imm_flows.conftest import blobs
from tests.imm_flows.projects.conftest import champion, write_colours


def entries():
    with Store() as store:
        return Ledger(store, "blobs").entries


def test_a_batch_with_an_unread_file_is_never_safe_to_delete(pipeline, write_project, tmp_path, cli):
    project, week = write_project(model="cnn"), tmp_path / "inbox/week"
    write_colours(week)
    for file in ("week/bed.zip", "week/corrections.csv", "week/README.md", "README.md", "~$book.xlsx"):
        (tmp_path / "inbox" / file).write_text("unread")
    shown = cli("update", project)
    assert "week: absorbed, version 1. Keep it; not read: bed.zip, corrections.csv." in shown
    assert "Read 40 examples from 40 files." in shown and "Passed over: README.md." in shown
    assert "README.md: passed over" in shown and "~$book.xlsx: passed over" in shown
    for command in ("update", "status"):
        shown = cli(command, project)
        assert "bed.zip, corrections.csv" in shown and "~$book.xlsx" in shown and "safe to" not in shown.lower()

    (week / "bed.zip").unlink()
    assert "not read: corrections.csv" in cli("update", project)
    (week / "corrections.csv").unlink()
    assert "Safe to delete" in cli("update", project) and champion() == 1


def test_an_update_says_how_the_champion_did_before_learning(pipeline, write_project, write_table, cli):
    project = write_project()
    write_table("inbox/1.csv", "ab")
    cli("update", project)
    # Three rows of b's are labelled a.
    rows = pd.concat([blobs("abc", 100, seed=1), blobs("b", 3, seed=2).assign(label="a")])
    rows.to_csv("inbox/2.csv", index=False)
    right = predict(project, "inbox/2.csv")["prediction"].to_numpy() == rows["label"].to_numpy()
    assert right.sum() == 200
    shown = cli("update", project)
    assert "New classes: c (100)." in shown and "Known classes: a (103), b (100)." in shown
    assert "right on 98.5%" in shown and "100 of 103 of its weakest, a" in shown and "took a for b (3)" in shown
    shown = cli("status", project)
    assert "98.5%" in shown and "100 of 103" in shown


def test_a_rejected_batch_is_red_in_mlflow_and_can_be_accepted(pipeline, write_project, write_table, cli):
    project = write_project()
    write_table("inbox/1.csv", "ab")
    rows = blobs("cd", 100)
    rows.assign(label=np.random.default_rng(0).permutation(rows["label"])).to_csv("inbox/week 2.csv", index=False)
    with pytest.raises(ImmError, match="week 2.csv is pending"):
        cli("update", project, "--accept", "week 2.csv")
    with pytest.raises(ImmError, match="week 2.csv is rejected: .*--accept 'week 2.csv'"):
        cli("update", project)
    with Store() as store:
        table = store.search([store.experiment("project blobs")], "params.verdict = 'rejected'")
        [(status, data)] = [(run.info.status, run.data) for run in table]
    assert status == "FAILED" and data.params["reason"] == entries()[1].reason and "accuracy" in data.metrics

    assert "version 2, accepted against the gate. Safe to delete" in cli("update", project, "--accept", "week 2.csv")
    assert entries()[2].accepted and entries()[2].reason == entries()[1].reason
    assert "Accepted despite" in cli("status", project)
    cli("update", project, "--accept", "week 2.csv")
    assert champion() == 2 and "nothing that they need is gone" in cli("check")


def test_a_held_batch_waits_until_it_is_accepted(pipeline, write_project, write_table, cli, monkeypatch):
    @dataclass(frozen=True)
    class Holding(Check):
        held: bool = True

    lookalike = Holding("A1 looks like a", 1, 0.5, False)
    monkeypatch.setattr(absorb, "verdict_of", lambda checks, accept: verdict_of([*checks, lookalike], accept=accept))
    project = write_project()
    write_table("inbox/1.csv", "ab", count=200)
    with pytest.raises(ImmError, match="1.csv is held: A1 looks like a.*rename.*--accept 1.csv"):
        cli("update", project)
    assert "1.csv: held" in cli("update", project)
    assert "pending" in cli("status", write_project(rename={"A1": "a"}))
    assert "absorbed" in cli("update", write_project(), "--accept", "1.csv")


def test_no_nul_reaches_the_store_and_later_batches_go_on(pipeline, write_project, write_table):
    Path("inbox/1.csv").write_bytes(bytes(4096))
    Path("inbox/2.csv").write_bytes(b"x0,la\0bel\n" + bytes(100))
    Path("inbox/2\udcff.csv").write_bytes(b"x0,label\n")
    write_table("inbox/3.csv", "ab")
    with pytest.raises(ImmError) as caught:
        update_project(write_project())
    assert [one.standing.state for one in caught.value.outcomes] == ["bad", "bad", "unreadable", "absorbed"]
    assert "\0" not in str(caught.value)
    with closing(sqlite3.connect(pipeline / "mlflow.db")) as database:
        stored = database.execute("SELECT value FROM params UNION SELECT value FROM tags").fetchall()
    assert not any("\0" in value for (value,) in stored)


def test_class_names_in_a_project_file(write_project):
    project = read_project(write_project(classes=["NULL", 7], rename={1.0: "one"}, columns={"Zip": "category"}))
    assert (project.classes, project.rename, project.columns) == (("NULL", "7"), {"1": "one"}, {"Zip": "category"})
    with pytest.raises(ImmError, match="in quotes"):
        read_project(write_project(classes=[None]))
    with pytest.raises(ImmError, match="'b' is both a new name and an old one"):
        read_project(write_project(rename={"a": "b", "b": "c"}))


def test_signs_are_written_as_they_are_and_formulas_as_text(tmp_path):
    plain, formulas = ["+", "-", "++", "-ve", "+ve", "-1.5", "a=b"], ["=1", "-1+1", "+A1", "@SUM(1)", "-cmd|' /C'!A0"]
    write_csv(pd.DataFrame({"prediction": plain + formulas}), tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["prediction"].tolist() == plain + [f"'{text}" for text in formulas]
