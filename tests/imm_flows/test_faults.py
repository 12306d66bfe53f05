"""Seeded faults. IMM_FAULTS=200 runs more of them, and `-rP` shows how each ended."""

import os
import random
import re
import shutil
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest

from imm_flows.projects.ledger import Ledger
from imm_flows.servers.embedded import mlflow_server
from imm_flows.servers.process import free_port
from imm_flows.store.records import file_digest, refs_in
from imm_flows.store.store import Store
from imm_flows.studies.frames import latest_results
from tests.imm_flows.conftest import blobs
from tests.imm_flows.processes import Command, eventually, query, servers_of

SIGNALS = {"SIGKILL": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "Ctrl-C": signal.SIGINT}
LOSSES = ("truncated artifact", "altered artifact", "deleted run", "deleted experiment")
# Ten faults and three commands, so that thirty in a row hold every pair.
FAULTS = (*SIGNALS, "full disk", *LOSSES, "server away", "first start-up")
COMMANDS = ("run", "merge", "update")
SETTINGS = """
model: {name: mlp, options: {hidden: [32]}}
training: {epochs: 6, batch_size: 8, learning_rate: 0.01}
"""


@dataclass
class Scenario:
    arguments: list
    before: Path
    """The workspace as the command finds it."""
    seconds: float
    new_runs: int
    weights: object


def runs_in(home):
    return query(home / "mlflow.db", "SELECT count(*) FROM runs")[0][0]


def weights_after(command, folder):
    if command == "merge":
        return file_digest(folder / "merged.safetensors")
    with Store() as store:
        run_ids = latest_results(store, None)[1] if command == "run" else [Ledger(store, "blobs").champion.run_id]
        steps = [store.record(run_id).step for run_id in run_ids]
        store.check_all([step["weights"] for step in steps])
        return [[ref.digest for ref in refs_in(step["weights"])] for step in steps]


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory, blank_home, prefect_url):
    folder = tmp_path_factory.mktemp("undisturbed")
    home, found = shutil.copytree(blank_home, folder / "home"), {}
    blobs("abcd").to_csv(folder / "table.csv", index=False)
    (folder / "study.yaml").write_text(f"tasks: {{source: table.csv, split: 2}}\nlearners: [l2]{SETTINGS}")
    (folder / "project.yaml").write_text(f"name: blobs\ninbox: inbox\nsettle_seconds: 0{SETTINGS}")
    (folder / "inbox").mkdir()

    def undisturbed(*arguments):
        before = shutil.copytree(home, folder / f"before-{len(list(folder.iterdir()))}")
        command, started = Command(arguments, warm=True), time.monotonic()
        assert command.wait() == 0, command.output
        seconds, new_runs = time.monotonic() - started, runs_in(home) - runs_in(before)
        found[arguments[0]] = Scenario(arguments, before, seconds, new_runs, weights_after(arguments[0], folder))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IMM_HOME", str(home))
        patch.setenv("PREFECT_API_URL", prefect_url)
        undisturbed("run", folder / "study.yaml")
        with Store() as store:
            row = latest_results(store, None)[1][-1]
        undisturbed("merge", row, "--alpha", "0.3", "--out", folder / "merged.safetensors")
        home = shutil.copytree(blank_home, folder / "project")
        patch.setenv("IMM_HOME", str(home))
        blobs("ab").to_csv(folder / "inbox/1.csv", index=False)
        undisturbed("update", folder / "project.yaml")
        (folder / "inbox/1.csv").unlink()
        blobs("bc", seed=1).to_csv(folder / "inbox/2.csv", index=False)
        blobs("de", seed=2).to_csv(folder / "inbox/3.csv", index=False)
        undisturbed("update", folder / "project.yaml")
    return folder, found


def lose_something(fault, home, chance):
    with Store() as store:
        experiments = sorted(store.experiments(), key=lambda one: one.name)
        runs = list(store.search([one.experiment_id for one in experiments], "attributes.status = 'FINISHED'"))
        if fault == "deleted experiment":
            store.client.delete_experiment(chance.choice(runs).info.experiment_id)
        elif fault == "deleted run":
            store.client.delete_run(chance.choice(runs).info.run_id)
        else:
            files = [file for run in runs for file in sorted((home / "artifacts/runs" / run.info.run_id).rglob("*.*"))]
            file = chance.choice([file for file in files if file.is_file() and file.stat().st_size])
            content = bytearray(file.read_bytes())
            place = chance.randrange(len(content))
            content[place] ^= 1
            file.write_bytes(content[:place] if fault == "truncated artifact" else content)


def flows_left_running(prefect_url, since):
    wanted = {"state": {"type": {"any_": ["RUNNING"]}}, "start_time": {"after_": since}}
    return httpx.post(f"{prefect_url}/flow_runs/filter", json={"flow_runs": wanted}).json()


@pytest.mark.parametrize("seed", range(int(os.environ.get("IMM_FAULTS", len(FAULTS)))))
def test_the_same_command_finishes_alike_or_says_what_is_gone(seed, scenarios, prefect_url, tmp_path, monkeypatch):
    fault, name, chance = FAULTS[seed % len(FAULTS)], COMMANDS[seed % len(COMMANDS)], random.Random(seed)
    warm = fault != "first start-up"
    name = name if warm else "run"
    folder, scenario, home, since = scenarios[0], scenarios[1][name], tmp_path / "home", time.time()
    (folder / "merged.safetensors").unlink(missing_ok=True)
    monkeypatch.setenv("IMM_HOME", str(home))
    if warm:
        shutil.copytree(scenario.before, home)
        monkeypatch.setenv("PREFECT_API_URL", prefect_url)

    with ExitStack() as servers:
        if fault == "server away":
            port = free_port()
            address = servers.enter_context(mlflow_server(port)).url
            monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        disturbed = Command(scenario.arguments, warm=warm)
        if fault in LOSSES and name == "run":
            disturbed.wait()
        elif warm:
            # Counting runs spreads the moments over the work, however busy the machine is.
            wanted = runs_in(scenario.before) + chance.randrange(scenario.new_runs)
            eventually(lambda: runs_in(home) >= wanted)
            time.sleep(chance.uniform(0.05, 0.05 + min(0.5, scenario.seconds / scenario.new_runs)))
        else:
            time.sleep(chance.uniform(0.5, 15))
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if fault == "full disk":
                # No file may grow past this size, for any user and on any file system.
                psutil.Process(disturbed.pid).rlimit(psutil.RLIMIT_FSIZE, (size := chance.choice([0, 2000]), size))
            elif fault == "server away":
                servers.close()
                monkeypatch.delenv("MLFLOW_TRACKING_URI")
                servers.enter_context(mlflow_server(port))
                monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
            else:
                os.killpg(
                    disturbed.pid, SIGNALS.get(fault, signal.SIGKILL) if warm else chance.choice([*SIGNALS.values()])
                )
        stopped = disturbed.wait()
        assert "Traceback" not in disturbed.output, disturbed.output
        if fault in LOSSES:
            lose_something(fault, home, chance)

        again = Command(scenario.arguments, warm=warm)
        if again.wait() == 0:
            assert weights_after(name, folder) == scenario.weights
        else:
            assert fault in LOSSES and name != "run", again.output
            gone = r"Error: .*([0-9a-f]{32} (is missing|is damaged|was deleted)|history of blobs was deleted).*\n"
            assert re.fullmatch(gone, again.output), again.output
    eventually(lambda: not servers_of(home), 30)
    if again.wait() == 0 and "Nothing new" not in again.output:
        assert not query(
            home / "mlflow.db", "SELECT 1 FROM runs WHERE status = 'RUNNING' AND lifecycle_stage = 'active'"
        )
        assert not flows_left_running(prefect_url, since)
    print(f"FAULT {fault} | {name} | {'stopped' if stopped else 'ran on'} | {'gone' if again.wait() else 'same bits'}")
