"""Workspaces as release 0.1.0 wrote them. Every release must open them; never make them anew.

format-1.tar.xz holds the study `stored` and two updates of the project `blobs`, with a network of eight hidden units.

format-1-heads.tar.xz holds a project for each kind of head, named after it, with two updates whose batches came from
`write_batch`. `deep` takes images, and the others tables. `linear` then had a bad batch. `trained` was rolled back to
version 1, and its version 3 is an anchored merge with shifted inputs. The archive also holds the study `merges`, a
posterior that `learn_task` saved, and in answers.json what 0.1.0 answered for the inputs in probe/ and probe.csv.
"""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import imm
from imm import ImmError
from imm.migration import state_part
from imm.models.builtin import cnn
from imm.models.classifier import features_in
from imm.statistics.moments import Moments
from imm_flows import load_results, predict, remerge, rollback, update_project, verify
from imm_flows.projects.ledger import Ledger
from imm_flows.steps import migration
from imm_flows.store.records import FORMAT_TAG
from imm_flows.store.store import Store

# The classes that each project knows.
HEADS = {"trained": "ab", "linear": "abcd", "quadratic": "abcd", "deep": "abc"}


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpack(name):
        shutil.unpack_archive(Path(__file__).with_name(name), tmp_path, filter="data")
        monkeypatch.setenv("IMM_HOME", str(tmp_path / "home"))
        monkeypatch.chdir(tmp_path)

    return unpack


@pytest.fixture
def serving(prefect_url, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)


@pytest.fixture
def stored(unpack):
    unpack("format-1.tar.xz")
    Path("inbox").mkdir()


@pytest.fixture
def answers(unpack):
    unpack("format-1-heads.tar.xz")
    for head in HEADS:
        Path(head).mkdir()
    return json.loads(Path("answers.json").read_text())


def points(classes, count, seed, width):
    labels = np.repeat(list(classes), count)
    centres = np.array([np.random.default_rng(list(label.encode())).normal(size=width) for label in labels])
    return 3 * centres + np.random.default_rng(seed).normal(size=centres.shape), labels


def write_batch(path, classes, count, seed):
    """A table if the path ends in .csv, and otherwise class folders of 4 × 4 images."""
    path.parent.mkdir(parents=True, exist_ok=True)
    values, labels = points(classes, count, seed, 6 if path.suffix == ".csv" else 16)
    if path.suffix == ".csv":
        pd.DataFrame(values).add_prefix("x").assign(label=labels).to_csv(path, index=False)
        return labels
    for number, (row, label) in enumerate(zip(values, labels, strict=True)):
        (path / label).mkdir(parents=True, exist_ok=True)
        pixels = (128 + 16 * row).clip(0, 255).astype(np.uint8).reshape(4, 4)
        Image.fromarray(pixels).save(path / label / f"{number:03}.png")
    return labels


def suffix(head):
    return "" if head == "deep" else ".csv"


def accuracy(head, classes):
    """The champion's, on new examples of these classes."""
    labels = write_batch(path := Path(f"test-{classes}{suffix(head)}"), classes, 25, seed=7)
    return (predict(f"{head}.yaml", path)["prediction"] == labels).mean()


def assert_same(frame, answered):
    assert list(frame["prediction"]) == answered["prediction"]
    assert list(frame["probability"]) == pytest.approx(answered["probability"], abs=1e-4)


def ledger_of(project):
    with Store() as store:
        return Ledger(store, project)


def test_its_study_verifies_merges_again_and_reports(stored, serving, cli, write_table):
    assert "nothing that they need is gone" in cli("check")
    rows = load_results("stored").groupby("merge")["run_id"].first()
    assert set(rows.index) == {"mean", "mode", "cov", "auto"}
    assert all(verify(run_id).recomputed for run_id in rows)
    assert verify(remerge(rows["mode"], "ties").attrs["run_id"]).recomputed == 1
    assert predict(rows["auto"], write_table(classes="d"))["prediction"].mode()[0] == "d"
    assert "report.html" in cli("report")


def test_its_project_goes_on_and_rolls_back(stored, serving, write_table):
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


def test_the_store_is_backed_up_once_as_it_was(answers):
    def dump(file):
        with closing(sqlite3.connect(file)) as database:
            return list(database.iterdump())

    before, backup = dump("home/mlflow.db"), Path("home/mlflow-format-1.backup.db")
    Path("home/mlflow.db.new").write_text("left by a process that was killed")
    with Store():
        assert dump(backup) == before
    backup.unlink()
    with Store():
        assert not backup.exists()


def test_its_results_verify_and_answer_the_same(answers, cli):
    rows = load_results("merges").groupby("merge")["run_id"].first()
    assert set(rows.index) == {"ties", "magmax", "task-arithmetic", "auto"}
    for merge, run_id in rows.items():
        assert run_id in cli("runs", "merges")
        assert verify(run_id).recomputed
        assert_same(predict(run_id, "probe.csv"), answers[f"study/{merge}"])


@pytest.mark.parametrize("head", HEADS)
def test_each_head_answers_the_same_from_the_store_and_from_the_registry(answers, head, cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])  # the loader adds to it
    probe = Path(f"probe{suffix(head)}")
    if head == "deep":
        inputs = pd.DataFrame({"image": [file.read_bytes() for file in sorted(probe.iterdir())]})
    else:
        inputs = pd.read_csv(probe)
    for version, entry in ledger_of(head).makers.items():
        assert_same(predict(entry.run_id, probe), answers[f"{head}/{version}"])
        with Store() as store:
            source = store.client.get_model_version(head, str(version)).source
        assert_same(mlflow.pyfunc.load_model(source).predict(inputs), answers[f"{head}/{version}"])
    assert_same(predict(f"{head}.yaml", probe), answers[f"{head}/{version}"])
    assert "3 steps agree" in cli("verify", entry.run_id)
    assert "absorbed" in cli("status", f"{head}.yaml")
    cli("export", f"{head}.yaml", "model.safetensors")
    assert bool(imm.Posterior.load("model.safetensors").readout) == (head in ("quadratic", "deep"))
    assert rollback(f"{head}.yaml") == 1
    assert_same(predict(f"{head}.yaml", probe), answers[f"{head}/1"])


@pytest.mark.parametrize("head", HEADS)
def test_each_head_goes_on_learning_and_keeps_its_classes(answers, serving, head):
    known, files = HEADS[head], {file: file.read_bytes() for file in Path("home").rglob("*.safetensors")}
    before, last = accuracy(head, known), ledger_of(head).champion.version
    # The new class is rare, and the fixture's narrow features overlap, so it needs 0.1's equal priors.
    project = Path(f"{head}.yaml")
    project.write_text(json.dumps(json.loads(project.read_text()) | {"auto": {"priors": "equal"}}))
    # The first batch trains nothing. The second brings back half of the classes, so the network moves.
    write_batch(Path(head, f"4{suffix(head)}"), "e", 40, seed=3)
    write_batch(Path(head, f"5{suffix(head)}"), known[1:] + "e", 40, seed=4)
    assert [one.standing.state for one in update_project(f"{head}.yaml")] == ["absorbed", "absorbed"]
    assert accuracy(head, known) >= before - 0.05
    # The eight features that `trained` learnt on a and b put e close beside b.
    assert accuracy(head, "e") >= (0.75 if head == "trained" else 0.9)
    ledger = ledger_of(head)
    assert ledger.run.data.tags[FORMAT_TAG] == "2"
    assert verify(ledger.champion.run_id).recomputed > 8
    assert all(file.read_bytes() == content for file, content in files.items())
    assert rollback(f"{head}.yaml", last) == last
    assert_same(predict(f"{head}.yaml", f"probe{suffix(head)}"), answers[f"{head}/{last}"])


def test_an_interrupted_migration_changes_nothing_and_is_finished_later(answers, serving, monkeypatch):
    def fail_at_moments(old, name):
        if name == "moments":
            raise OSError("No space left on device")
        return state_part(old, name)

    write_batch(Path("linear/4.csv"), "e", 40, seed=3)
    with monkeypatch.context() as patch, pytest.raises((OSError, ImmError), match="No space"):
        patch.setattr(migration, "state_part", fail_at_moments)
        update_project("linear.yaml")
    assert_same(predict("linear.yaml", "probe.csv"), answers["linear/2"])
    assert [one.standing.note for one in update_project("linear.yaml")] == ["version 3"]
    with Store() as store:
        finished = "tags.`imm.kind` = 'migrate' and attributes.status = 'FINISHED'"
        assert len(list(store.search([store.experiment("imm-steps")], finished))) == 5


def test_its_project_is_merged_again_as_far_as_its_statistics_allow(answers, serving, cli):
    cli("merge", "quadratic.yaml", "--rename", "a=z", "--drop", "b")
    write_batch(Path("quadratic/3.csv"), "e", 40, seed=3)
    update_project("quadratic.yaml")
    cli("merge", "quadratic.yaml", "--without", "3.csv")
    labels = write_batch(Path("test.csv"), "abcde", 25, seed=7)
    predicted = predict("quadratic.yaml", "test.csv")["prediction"]
    assert set(predicted) == {"z", "c", "d"}
    assert all((predicted[labels == old] == new).mean() > 0.9 for old, new in ("az", "cc", "dd"))
    assert verify(ledger_of("quadratic").champion.run_id).recomputed
    with pytest.raises(ImmError, match="absorbed by imm 0.1"):
        cli("merge", "quadratic.yaml", "--without", "2.csv")


def images(classes, count, seed):
    values, labels = points(classes, count, seed, 16)
    return torch.tensor(values / 3).float().view(-1, 1, 4, 4), torch.tensor([*map(classes.index, labels)])


def test_a_saved_posterior_restores_and_goes_on_learning(answers):
    old, model = imm.Posterior.load("learnt.safetensors"), cnn((1, 4, 4), 2, width=2, hidden=8)
    logits = imm.restore(model, old).eval()(images("ab", 5, 2)[0])
    torch.testing.assert_close(logits, torch.tensor(answers["learnt"]), atol=1e-3, rtol=1e-4)
    new = imm.learn_task(model, old, "c", *(imm.from_tensors(*images("c", 50, seed)) for seed in (3, 4)))
    inputs, labels = images("abc", 30, 5)
    assert new.classes == ("a", "b", "c")
    assert (model.eval()(inputs).argmax(1) == labels).float().mean() > 0.95


def test_a_quadratic_heads_moments_are_those_of_gaussian_samples():
    torch.manual_seed(0)
    count, means, roots = 2000, torch.randn(2, 3), torch.randn(2, 3, 3)
    counts = torch.full((2,), float(count))
    stored = {"counts": counts, "sizes": counts, "means": means, "covariances": roots.mT @ roots}
    weights, details = {"head.weight": torch.zeros(2, 3)}, {"head": "quadratic", "taps": []}
    old = imm.Posterior(weights, moments=stored, classes="ab", details=details)
    samples = (torch.randn(2, count, 3) @ roots + means[:, None]).flatten(0, 1)
    features = features_in(state_part(old, "features")).cosines(samples)
    measured = Moments.measure("ab", features, torch.arange(2).repeat_interleave(count))
    derived = Moments.of(state_part(old, "moments"))
    for name in ("means", "scatter"):
        assert (getattr(derived, name) - getattr(measured, name)).norm() < 0.08 * getattr(measured, name).norm()
