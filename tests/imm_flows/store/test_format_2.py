"""A workspace of format 2. Once that format is released, every release must open it; never make it anew.

format-2.tar.xz holds the projects `table` and `images`, each with three batches from `write_batch` and then a
re-merge that renamed a to z. It also holds a saved `IncrementalClassifier`, and in answers.json what each answered.
"""

import json
from pathlib import Path

import pandas as pd
import pytest

from imm import IncrementalClassifier
from imm_flows import merge_project, predict, rollback, update_project, verify
from tests.imm_flows.store.test_format_1 import assert_same, serving, unpack, write_batch  # noqa: F401


@pytest.fixture
def answers(unpack):  # noqa: F811
    unpack("format-2.tar.xz")
    return json.loads(Path("answers.json").read_text())


@pytest.mark.usefixtures("serving")
@pytest.mark.parametrize(("name", "suffix"), [("table", ".csv"), ("images", "")])
def test_its_projects_answer_roll_back_go_on_and_merge_again(answers, name, suffix):
    project = f"{name}.yaml"
    Path(name).mkdir()
    for version in (2, 4):
        rollback(project, version)
        assert_same(predict(project, f"probe{suffix}"), answers[f"{name}/{version}"])
    write_batch(Path(name, f"4{suffix}"), "abcd", 30, seed=4)
    assert [one.standing.state for one in update_project(project)] == ["absorbed"]
    assert verify(merge_project(project, without=[f"3{suffix}"]).run_id).recomputed >= 3


def test_its_estimator_answers_the_same(answers):
    chances = IncrementalClassifier.load("estimator.safetensors").predict_proba(pd.read_csv("probe.csv").iloc[:, :-1])
    assert chances.tolist() == [pytest.approx(row, abs=1e-4) for row in answers["estimator"]]
