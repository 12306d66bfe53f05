"""Seeded faults. IMM_FAULTS=200 runs more of them, and `-rP` shows how each ended."""

import math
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
from imm_flows.store.upkeep import Survey
from imm_flows.studies.frames import latest_results
from tests.imm_flows.conftest import blobs
from tests.imm_flows.processes import Command, eventually, query, servers_of

SIGNALS = {"SIGKILL": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "Ctrl-C": signal.SIGINT}
LOSSES = ("truncated artifact", "altered artifact", "deleted run", "deleted experiment")
FAULTS = (*SIGNALS, "full disk", *LOSSES, "server away", "first start-up")
COMMANDS = ("re-merge", "rollback", "erase", "update", "run", "merge")
# The first six seeds hold every command, and the first sixty every pair of a fault and a command.
SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] if seed >= len(COMMANDS) else []) for seed in range(len(FAULTS))]
SETTINGS = """
model: {name: mlp, options: {hidden: [32]}}
training: {epochs: 6, batch_size: 8, learning_rate: 0.01}
"""


@dataclass
class Scenario:
    arguments: list
    before: Path
    """The workspace as the command finds it."""
    cpu_seconds: float
    weights: object


def wait_for_cpu(command, seconds=math.inf):
    """Return the CPU seconds that the command has used, once it has used these or has ended."""
    used = 0
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(command.pid)
        while (used := sum(process.cpu_times()[:2])) < seconds and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
    return used


def weights_after(command, folder):
    if command == "merge":
        return file_digest(folder / "merged.safetensors")
    with Store() as store:
        run_ids = latest_results(store, None)[1] if command == "run" else [Ledger(store, "blobs").champion.run_id]
        steps = [store.record(run_id).step for run_id in run_ids]
        store.check_all([step["weights"] for step in steps])
        digests = [[ref.digest for ref in refs_in(step["weights"])] for step in steps]
        if command == "run":
            return digests
        # The alias is where the ledger says, and no version is lost or made twice.
        ledger, served = Ledger(store, "blobs"), store.client.get_model_version_by_alias("blobs", "champion")
        assert served.tags["update"] == ledger.champion.run_id
        return digests, len(ledger.versions), len(ledger.lineage), ledger.renames


def holds_the_erased_batch(home):
    with Store() as store:
        (entry,) = (one for one in Ledger(store, "blobs").entries if one.batch == "2.csv")
        (moments,) = store.record(entry.run_id).step["state"]["own"]["moments"]
    return moments["digest"] in map(file_digest, (home / "artifacts").rglob("*.safetensors"))


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory, blank_home, prefect_url):
    folder = tmp_path_factory.mktemp("undisturbed")
    home, found = shutil.copytree(blank_home, folder / "home"), {}
    blobs("abcd").to_csv(folder / "table.csv", index=False)
    (folder / "study.yaml").write_text(f"tasks: {{source: table.csv, split: 2}}\nlearners: [l2]{SETTINGS}")
    # A plain head has few features, which keeps every step quick.
    project = f"name: blobs\ninbox: inbox\nsettle_seconds: 0\nauto: {{plain_head: true}}{SETTINGS}"
    (folder / "project.yaml").write_text(project)
    (folder / "inbox").mkdir()

    def undisturbed(name, *arguments):
        before = shutil.copytree(home, folder / f"before-{len(list(folder.iterdir()))}")
        seconds = wait_for_cpu(command := Command(arguments, warm=True))
        assert command.wait() == 0, command.output
        found[name] = Scenario(arguments, before, seconds, weights_after(name, folder))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IMM_HOME", str(home))
        patch.setenv("PREFECT_API_URL", prefect_url)
        undisturbed("run", "run", folder / "study.yaml")
        with Store() as store:
            row = latest_results(store, None)[1][-1]
        undisturbed("merge", "merge", row, "--alpha", "0.3", "--out", folder / "merged.safetensors")
        home = shutil.copytree(blank_home, folder / "project")
        patch.setenv("IMM_HOME", str(home))
        blobs("ab").to_csv(folder / "inbox/1.csv", index=False)
        undisturbed("update", "update", folder / "project.yaml")
        (folder / "inbox/1.csv").unlink()
        blobs("bc", seed=1).to_csv(folder / "inbox/2.csv", index=False)
        blobs("de", seed=2).to_csv(folder / "inbox/3.csv", index=False)
        undisturbed("update", "update", folder / "project.yaml")
        undisturbed("re-merge", "merge", folder / "project.yaml", "--without", "2.csv", "--rename", "a=z")
        assert holds_the_erased_batch(home)
        undisturbed("erase", "erase", folder / "project.yaml", "2.csv", "--yes")
        undisturbed("rollback", "rollback", folder / "project.yaml", "--to", 1)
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


@pytest.mark.parametrize("seed", range(int(os.environ["IMM_FAULTS"])) if "IMM_FAULTS" in os.environ else SEEDS)
def test_the_same_command_finishes_alike_or_says_what_is_gone(seed, scenarios, prefect_url, tmp_path, monkeypatch):
    chance = random.Random(seed)
    fault, name = FAULTS[seed % len(FAULTS)], COMMANDS[sum(divmod(seed, len(FAULTS))) % len(COMMANDS)]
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
            # CPU time spreads the moments over the work, however busy the machine is.
            wait_for_cpu(disturbed, chance.uniform(0.02, scenario.cpu_seconds))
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
            if fault not in LOSSES:
                with Store() as store:
                    assert Survey.of(store).lost == {}
                assert name != "erase" or not holds_the_erased_batch(home)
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
