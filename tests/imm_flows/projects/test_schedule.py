"""A real Prefect server, a process worker and `prefect deploy --all`, then the champion over HTTP."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import requests
from ruamel.yaml import YAML

from imm_flows.projects.ledger import Ledger
from imm_flows.servers.process import Server, free_port
from imm_flows.store.store import Store

DEPLOYMENTS = Path(__file__).parents[3] / "prefect.yaml"


@pytest.mark.slow
def test_a_scheduled_run_absorbs_a_batch_and_the_champion_serves_it(
    pipeline, prefect_url, write_project, write_table, tmp_path, monkeypatch
):
    rows = pd.read_csv(write_table("inbox/week1.csv", "abc"))
    monkeypatch.setenv("IMM_PROJECT", write_project())
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    deployments = YAML().load(DEPLOYMENTS)
    deployments["deployments"][-1]["schedules"] = [{"interval": 15}]
    YAML().dump(deployments, tmp_path / "prefect.yaml")

    with Server(
        "worker", ["-m", "prefect", "worker", "start", "--pool", "imm", "--type", "process", "--limit", "1"], {}, 0
    ) as worker:

        def wait_for(condition):
            deadline = time.monotonic() + 500
            while not condition():
                worker.check()
                assert time.monotonic() < deadline
                time.sleep(1)

        wait_for(lambda: requests.get(f"{prefect_url}/work_pools/imm").ok)
        subprocess.run([sys.executable, "-m", "prefect", "--no-prompt", "deploy", "--all"], check=True)
        deployed = requests.post(f"{prefect_url}/deployments/filter").json()
        assert {one["name"] for one in deployed} == {"study", "merge", "update"}
        completed = {
            "flow_runs": {"state": {"type": {"any_": ["COMPLETED"]}}},
            "deployments": {"name": {"any_": ["update"]}},
        }
        wait_for(lambda: requests.post(f"{prefect_url}/flow_runs/count", json=completed).json())
    for one in deployed:
        requests.delete(f"{prefect_url}/deployments/{one['id']}")
    shutil.rmtree(tmp_path / "inbox")

    with Store() as store:
        assert [entry.verdict for entry in Ledger(store, "blobs").entries] == ["absorbed"]
    port = free_port()
    serve = [
        "-m",
        "mlflow",
        "models",
        "serve",
        "-m",
        "models:/blobs@champion",
        "--env-manager",
        "local",
        "-p",
        str(port),
    ]
    with Server("model", serve, {"MLFLOW_TRACKING_URI": store.uri}, port) as server:
        server.wait_until_healthy("/ping")
        records = rows.drop(columns="label").to_dict("records")
        answer = requests.post(f"{server.url}/invocations", json={"dataframe_records": records}).json()
    assert (pd.DataFrame(answer["predictions"])["prediction"] == rows["label"]).mean() > 0.95
