import json

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from imm import ImmError, Posterior
from imm.models.builtin import mlp
from imm_flows import remerge, run_study, verify
from imm_flows.steps.work import open_posterior
from imm_flows.store.records import FILE_TAG, RECORD_FILE, file_digest
from imm_flows.store.store import Store
from imm_flows.studies.result import stored_result

pytestmark = pytest.mark.usefixtures("pipeline")


def test_merges_verify_and_merge_again_without_data_or_keys(write_study, tmp_path, cli, monkeypatch):
    cli(
        "run",
        write_study(merges=["none", "mean", "mode"], tune=["alpha"], alpha_sweep=[0.3, 0.5]),
        "--csv",
        "out.csv",
    )
    rows = pd.read_csv("out.csv")
    assert list(rows)[:7] == ["seed", "learner", "merge", "tuned", "task", "accuracy", "run_id"]
    assert len(rows) == 2 * 5 and rows["accuracy"].between(0, 1).all()
    run_id = rows[(rows["merge"] == "mean") & ~rows["tuned"]]["run_id"].iloc[0]
    assert run_id in cli("runs")
    assert "accuracy" in cli("merge", run_id, "--method", "mode", "--alpha", "0.2,0.8")

    (tmp_path / "table.csv").unlink()
    monkeypatch.setattr("imm_flows.steps.step.code_digest", lambda modules: "after an upgrade")
    for merge_id in rows[rows["merge"] != "none"]["run_id"].unique():
        assert "bit for bit" in cli("verify", merge_id)
    printed = cli("merge", run_id, "--alpha", "1,3", "--out", "merged.safetensors")
    assert "Could not evaluate" in printed and "table.csv" in printed
    assert "bit for bit" in cli("verify", printed.split()[-1])

    with Store() as store:
        first, second = (open_posterior(store, one).mean for one in stored_result(store, run_id).posteriors)
    merged = load_file("merged.safetensors")
    mlp(merged["hidden1.weight"].shape[1:], 4, [16]).load_state_dict(merged)
    torch.testing.assert_close(
        merged["hidden1.weight"], 0.25 * first["hidden1.weight"] + 0.75 * second["hidden1.weight"]
    )


def test_verify_recomputes_and_does_not_only_hash(write_study):
    run_id = run_study(write_study())["run_id"][0]
    with Store() as store:
        merge_id = stored_result(store, run_id).weights[0].run_id
        path = store.file(store.run(merge_id), RECORD_FILE)
        record = json.loads(path.read_text())
        record["step"]["alpha"] = [0.4999, 0.5001]
        path.write_text(json.dumps(record))
        store.client.set_tag(merge_id, FILE_TAG + RECORD_FILE, file_digest(path))
    with pytest.raises(ImmError, match="does not agree"):
        verify(run_id)


def test_subsets_other_methods_and_bad_requests(write_study):
    run_id = run_study(write_study(tasks={"source": "table.csv", "split": 3}, matrix=False))["run_id"][0]
    assert remerge(run_id, tasks=[1, 3])["accuracy"].tolist()[1] == 0
    for method in ("task-arithmetic", "ties", "magmax"):
        assert verify(remerge(run_id, method).attrs["run_id"]).recomputed == 1
    for arguments, message in [
        ({"alpha": [0.5, 0.5]}, "each of the 3 tasks"),
        ({"method": "median"}, "Unknown merge method"),
        ({"tasks": [4]}, "from 1 to 3"),
    ]:
        with pytest.raises(ImmError, match=message):
            remerge(run_id, **arguments)
    for unknown in ("0" * 32, "' or 1=1"):
        with pytest.raises(ImmError, match="There is no run"):
            verify(unknown)


def test_saved_posteriors_merge_from_files(cli, tmp_path):
    for name, mean, fisher in (("one", 1.0, 3.0), ("two", 3.0, 1.0)):
        Posterior({"w": torch.tensor([mean])}, {"w": torch.tensor([fisher])}).save(tmp_path / name)
    printed = cli("merge", "one", "two", "--out", "merged.safetensors")
    assert load_file("merged.safetensors")["w"].item() == pytest.approx(1.5)
    (tmp_path / "one").unlink()
    assert verify(printed.split()[-1]).recomputed == 1


def test_a_newer_format_is_refused(write_study):
    run_id = run_study(write_study(merges=["none"]))["run_id"][0]
    with Store() as store:
        store.client.set_tag(run_id, "imm.format", "999")
    with pytest.raises(ImmError, match="Upgrade imm"):
        verify(run_id)
