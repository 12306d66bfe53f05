"""What an update may do to the served model. Tables are Gaussian classes in 8 columns near 50 ± 10."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from imm import learn_task
from imm.methods.auto.method import Auto
from imm.methods.stage import packed
from imm_flows import predict, run_study, update_project
from imm_flows.flows.update import TurnedDownError
from tests.imm.evaluation.samples import gaussians, narrow_features  # noqa: F401
from tests.imm_flows.projects.conftest import champion_folder, write_colours

pytestmark = pytest.mark.usefixtures("pipeline", "narrow_features")


def update(project, **tables):
    """What became of each batch, once these are in the inbox."""
    for name, rows in tables.items():
        rows.to_csv(f"inbox/{name}.csv", index=False)
    try:
        outcomes = update_project(project)
    except TurnedDownError as error:
        outcomes = error.outcomes
    return {one.standing.name.removesuffix(".csv"): one for one in outcomes}


def states(outcomes):
    return [one.standing.state for one in outcomes.values()]


def class_accuracy(project, rows):
    rows.to_csv("test.csv", index=False)
    right = predict(project, "test.csv")["prediction"].to_numpy() == rows["label"].to_numpy()
    return rows.assign(right=right).groupby("label")["right"].mean()


def test_wild_cells_repeats_and_small_or_lopsided_batches_do_no_harm(write_project):
    project, first, test = write_project(), gaussians(4, 600), gaussians(4, 4000, seed=9)
    update(project, a=first)
    before = class_accuracy(project, test)
    # So many cells that some are among the held-out rows.
    wild = gaussians(4, 600, seed=1)
    wild.loc[:19, "x3"] = 999999
    assert states(update(project, b=wild)) == ["absorbed"]
    assert (before - class_accuracy(project, test)).max() <= 0.02

    lopsided = gaussians(4, 1000, seed=3, shares=[0.95, 0.05, 0, 0])
    export = pd.concat([first, gaussians(4, 20, seed=2)])
    outcomes = update(project, c=first.sort_values("x0"), d=export, e=lopsided)
    assert states(outcomes) == ["duplicate", "absorbed", "absorbed"]
    assert (outcomes["d"].observation.examples, outcomes["d"].observation.repeated) == (20, 600)


def test_a_batch_that_contradicts_the_champion_is_turned_down_by_name(write_project, cli):
    project, names = write_project(), {"c3": "tulip"}
    table = lambda seed: gaussians(30, 1500, seed, apart=1.5).replace(names)  # noqa: E731
    swapped, misspelt = table(1).replace({"c7": "c8", "c8": "c7"}), table(2).replace("tulip", "tulpi")
    outcomes = update(project, a=table(0), b=swapped, c=misspelt)
    assert states(outcomes) == ["absorbed", "rejected", "held"]
    assert "'c7' as 'c8'" in outcomes["b"].standing.note and "'c8' as 'c7'" in outcomes["b"].standing.note
    assert "'tulpi' matches the known class 'tulip'" in outcomes["c"].standing.note

    Path("inbox/b.csv").unlink()
    renamed = update(write_project(rename={"tulpi": "tulip"}))["c"]
    assert renamed.standing.safe_to_delete and not renamed.observation.new_classes


def test_a_poor_first_batch_does_not_shut_out_good_ones(write_project):
    """It has 16 rows, sorted by class and numbered, and the column that tells most is constant in it."""

    def table(count, seed):
        rows = gaussians(4, count, seed, apart=0.5)
        return rows.assign(late=rows["label"].str[1].astype(int) + np.random.default_rng(seed).normal(0, 0.1, count))

    project = write_project()
    outcomes = update(project, a=table(16, 0).assign(late=1.0), b=table(2000, 1))
    assert states(outcomes) == ["absorbed", "absorbed"]
    assert class_accuracy(project, table(1000, 2)).min() > 0.9


def test_a_row_number_in_a_sorted_file_is_left_out_and_named(write_project):
    project = write_project()
    outcome = update(project, a=gaussians(4, 3000).sort_values("label").assign(row=range(3000)))["a"]
    assert "Columns left out, as an id or row number: row." in outcome.observation.notes
    served = class_accuracy(project, gaussians(4, 2000, seed=1).assign(row=range(2000))).mean()
    assert served == pytest.approx(outcome.observation.accuracy, abs=0.05)


def test_faulty_tables_are_named_by_row_and_no_cell_is_stored(write_project, pipeline, capfd):
    rows = gaussians(2, 40).assign(x0=7654321.5)
    rows.to_csv("inbox/a.csv", index=False, header=False)
    notes = ['"12 inch', "ok", "ok", 'pipe 3"', "ok"]
    Path("inbox/b.csv").write_text("x0,notes,label\n" + "".join(f"7654321.5,{note},c0\n" for note in notes))
    missing = {name: rows.assign(label=[*rows["label"][:-1], mark]) for name, mark in (("c", "#N/A"), ("d", "NULL"))}
    outcomes = update(write_project(), **missing)
    assert states(outcomes) == ["bad"] * 4
    causes = ["needs a header row", "row 2: a cell runs over", *["row 41: the label is missing"] * 2]
    for outcome, cause in zip(outcomes.values(), causes, strict=True):
        assert cause in outcome.standing.note
    stored = [file.read_bytes() for file in pipeline.rglob("*") if file.is_file()]
    assert not any(b"7654321" in content for content in [*stored, "".join(capfd.readouterr()).encode()])


def test_no_registered_model_holds_a_row(write_project):
    rows = gaussians(2, 2).assign(label=["c0", "c1"], x0=[7654321.5, 1234567.5])
    outcome = update(write_project(), a=rows)["a"]
    assert outcome.standing.state == "absorbed" and outcome.observation.unserved_classes == {"c0": 1, "c1": 1}
    files = [file for file in Path(champion_folder()).rglob("*") if file.is_file()]
    assert not any(cell in file.read_bytes() for file in files for cell in (b"7654321", b"1234567"))
    tensors = {name: one for file in files if file.suffix == ".safetensors" for name, one in load_file(file).items()}
    [weight] = [one for name, one in tensors.items() if name.endswith("head.weight") and one.shape[1] > 100]
    assert not weight.any() and not any("means" in name for name in tensors)


def test_a_wrapper_folder_changes_nothing_and_sites_are_not_classes(write_project, tmp_path):
    write_colours(tmp_path / "inbox/week5/week5")
    for site in ("site_a", "site_b"):
        shutil.copytree(tmp_path / "inbox/week5/week5", tmp_path / "inbox/week6" / site)
    outcomes = update(write_project(model={"name": "cnn", "options": {"width": 4, "hidden": 8}}))
    assert outcomes["week5"].observation.new_classes == {"blue": 20, "red": 20}
    assert outcomes["week6"].standing.state == "bad" and "ambiguous" in outcomes["week6"].standing.note


def test_a_merge_of_the_paper_runs_under_the_same_gate(write_project):
    training = {"epochs": 10, "batch_size": 32, "learning_rate": 0.01}
    project = write_project(method="mode", learner="l2+drop", transfer={"l2": 0.001}, training=training)
    table = partial(gaussians, 4, 400, apart=1.5)
    outcomes = update(project, a=table(seed=0), b=table(seed=1), c=table(seed=2).replace({"c0": "c1", "c1": "c0"}))
    assert states(outcomes) == ["absorbed", "absorbed", "rejected"]
    assert class_accuracy(project, table(seed=3)).mean() > 0.85


def test_a_project_and_a_study_give_the_weights_of_learn_task(write_project, tmp_path, monkeypatch):
    """Each cuts its own held-out part, so `learn_task` is given the examples that it cut."""
    stages, learn = [], Auto.learn

    def recorded(method, state, task, run):
        learnt = learn(method, state, task, run)
        examples = (run.train[0].examples(), run.validation[0].examples())
        stages.append((method, run, examples, *(packed(one) for one in (state, learnt))))
        return learnt

    with monkeypatch.context() as patch:
        patch.setattr(Auto, "learn", recorded)
        update(write_project(), a=gaussians(3, 200), b=gaussians(4, 200, seed=1))
        study = "tasks: {sources: [inbox/a.csv, inbox/b.csv]}\nmodel: {options: {hidden: [32]}}\nmatrix: false"
        (tmp_path / "study.yaml").write_text(study)
        run_study("study.yaml")
    assert len(stages) == 4
    for method, run, examples, before, after in stages:
        own = learn_task(
            run.network.build(), before, run.train[0].classes, *examples, run.training, method=method, seed=run.seed
        )
        for group in ("mean", "readout"):
            torch.testing.assert_close(dict(getattr(own, group)), dict(getattr(after, group)), atol=0, rtol=0)
