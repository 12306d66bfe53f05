import shutil
from pathlib import Path

import pytest
import torch

from imm import ImmError
from imm.merging.cov import Cov
from imm_flows import remerge, run_study, verify
from imm_flows.steps.tensors import open_posterior
from imm_flows.store.store import Store
from imm_flows.studies import options
from imm_flows.studies.result import stored_result

pytestmark = pytest.mark.usefixtures("pipeline")

SHRUNK = """
from dataclasses import dataclass
import imm

@dataclass(frozen=True)
class Shrunk(imm.MergeRule):
    exact = True
    share: float = 1.0

    def merge(self, terms):
        if self.share < 0:
            raise imm.ImmError("share is negative")
        return {"mean": self.share * sum(term.alpha * term.mean for term in terms)}
"""


def first_layers(run_id):
    """Of the result's model, and of each of its tasks."""
    with Store() as store:
        result = stored_result(store, run_id)
        return [open_posterior(store, one).mean["hidden1.weight"] for one in (result.weights, *result.posteriors)]


def test_a_learner_with_its_own_state_and_option(write_study, tmp_path):
    shutil.copy(Path(__file__).parents[3] / "examples/synaptic.py", tmp_path)
    study = write_study(learners=["synaptic.py:Synaptic"], transfer={"stiffness": [0, 100_000]}, merges=["none"])
    frame = run_study(study, workers=2)
    assert set(frame["learner"]) == {"Synaptic"}
    run_ids = frame.groupby("variant")["run_id"].first()
    free, held = ((last - first).norm() for _, first, last in map(first_layers, run_ids))
    assert held < free / 2

    (tmp_path / "synaptic.py").rename(moved := tmp_path / "moved.py")
    again = ["learners=moved.py:Synaptic", "transfer.stiffness=0"]
    assert "train" not in run_study(study, overrides=again).attrs["computed"]
    moved.write_text(moved.read_text().replace("min=0", "min=1e-9"))
    assert run_study(study, overrides=again).attrs["computed"]["train"] == 2
    with pytest.raises(ImmError, match="Did you mean 'transfer.stiffness'"):
        run_study(study, overrides=[*again, "transfer.stifness=1"])


def test_a_merge_with_its_own_option(write_study, tmp_path):
    (file := tmp_path / "shrunk.py").write_text(SHRUNK)
    study = write_study(merges=["shrunk.py:Shrunk"], transfer={"share": 0.5}, alpha_sweep=[0.5], matrix=False)
    run_id = run_study(study)["run_id"][0]
    merged, first, last = first_layers(run_id)
    torch.testing.assert_close(merged, (first + last) / 4)

    file.write_text(SHRUNK.replace("is negative", "must not be below 0"))
    assert run_study(study).attrs["computed"] == {}
    for command in (verify, remerge):
        with pytest.raises(ImmError, match="--run-code"):
            command(run_id)
    assert verify(run_id, run_code=True).recomputed == 1
    again = remerge(run_id, alpha=1.0, run_code=True).attrs["run_id"]
    torch.testing.assert_close(first_layers(again)[0], last / 2)
    file.write_text(SHRUNK.replace("self.share * sum", "sum"))
    with pytest.raises(ImmError, match="does not agree"):
        verify(run_id, run_code=True)


def test_a_new_default_gives_new_keys_and_old_runs_still_verify(write_study, monkeypatch):
    study = write_study(merges=["cov"], matrix=False)
    old = run_study(study)["run_id"][0]
    monkeypatch.setattr(Cov.__dataclass_fields__["damping"], "default", 0.5)
    monkeypatch.setattr(Cov.__init__, "__defaults__", (0.5,))
    monkeypatch.setattr(options, "_adapter", options._adapter.__wrapped__)
    new = run_study(study)
    assert new.attrs["computed"].keys() == {"merge", "evaluate", "result", "study"}
    assert not torch.allclose(first_layers(old)[0], first_layers(new["run_id"][0])[0])
    assert verify(old).recomputed == verify(new["run_id"][0]).recomputed == 1
