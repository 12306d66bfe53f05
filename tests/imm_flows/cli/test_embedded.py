"""The command as users run it: its own process, with no server configured."""

import resource
import subprocess
import sys
import time
from functools import partial

import pandas as pd
import psutil
import pytest

from imm_flows import run_study
from imm_flows.store.store import Store
from imm_flows.studies.result import stored_result
from tests.imm_flows.processes import IMM, Command, query, servers_of


def imm(*arguments):
    return subprocess.run([*IMM, *arguments], capture_output=True, text=True, timeout=600)


def test_killed_in_task_two_then_finished_then_cached(
    home, write_study, prefect_url, tmp_path, blank_home, monkeypatch
):
    study = write_study(training={"epochs": 100, "batch_size": 4})
    killed = subprocess.Popen([*IMM, "run", study])
    while not query(home / "mlflow.db", "SELECT 1 FROM runs WHERE name LIKE 'train%task-2%'"):
        assert killed.poll() is None
        time.sleep(0.02)
    killed.kill()
    killed.wait()
    assert psutil.wait_procs(servers_of(home), timeout=30)[1] == []

    finished = imm("run", study, "--csv", "out.csv")
    assert finished.returncode == 0, finished.stderr
    assert "Cached: 1 start, 1 train" in finished.stdout
    assert all(line.endswith(" s)") for line in finished.stderr.splitlines()), finished.stderr
    assert not query(home / "mlflow.db", "SELECT 1 FROM runs WHERE status = 'RUNNING'")

    assert "Computed: nothing" in imm("run", study).stdout
    assert servers_of(home) == []
    last_flow = "SELECT id FROM flow_run ORDER BY created DESC LIMIT 1"
    states = query(
        home / "prefect/server/prefect.db",
        f"SELECT state_name FROM task_run WHERE flow_run_id = ({last_flow})",
    )
    assert not query(home / "prefect/server/prefect.db", "SELECT 1 FROM flow_run WHERE state_type = 'RUNNING'")
    assert len(states) > 8 and set(states) == {("Cached",)}
    assert {path.name for path in tmp_path.iterdir()} == {home.name, "study.yaml", "table.csv", "out.csv"}

    with Store() as store:
        disturbed = stored_result(store, pd.read_csv("out.csv")["run_id"][0]).weights[0].digest
    monkeypatch.setenv("IMM_HOME", str(tmp_path / "undisturbed"))
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    run_id = run_study(study)["run_id"][0]
    with Store() as store:
        assert stored_result(store, run_id).weights[0].digest == disturbed


@pytest.mark.slow
def test_four_commands_at_once_on_a_new_workspace_compute_each_step_once(write_study, tmp_path, monkeypatch):
    monkeypatch.setenv("IMM_HOME", str(tmp_path / "new"))
    commands = [Command(["run", study], warm=True) for study in [write_study()] * 4]
    assert [command.wait() for command in commands] == [0] * 4, [command.output for command in commands]
    keys = query(tmp_path / "new/mlflow.db", "SELECT value FROM tags WHERE key = 'imm.key'")
    assert len(keys) == len(set(keys)) > 8


def test_a_model_too_large_for_a_memory_cap_is_refused(pipeline, write_study):
    study = write_study(model={"options": {"hidden": [30_000, 30_000]}})
    cap = partial(resource.setrlimit, resource.RLIMIT_AS, (16 * 10**9, 16 * 10**9))
    done = subprocess.run([*IMM, "run", study, "--set", "device=cpu"], capture_output=True, text=True, preexec_fn=cap)
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert "weights take at least 3.6 GB. Training needs 6 times that" in done.stderr


def test_bad_input_is_one_line_and_a_failure(home):
    done = imm("run", "digit")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "Error: 'digit' is neither a file nor a preset. Did you mean 'digits'?\n"


@pytest.mark.parametrize(
    "body",
    [
        "try: raise KeyboardInterrupt\n    finally: assert False",
        "weakref.finalize(set(), signal.raise_signal, 2); time.sleep(60)",
    ],
    ids=["a library's clean-up fails", "it arrives in a finalizer"],
)
def test_an_interrupt_aborts_with_no_traceback(body):
    script = f"import signal, time, weakref\nfrom imm_flows.cli import *\n@imm.command()\ndef work():\n    {body}"
    done = subprocess.run([sys.executable, "-c", f"{script}\nmain()", "work"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (1, "Aborted!")


def test_help_imports_no_heavy_library():
    done = subprocess.run([sys.executable, "-X", "importtime", *IMM[1:], "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"torch", "mlflow", "prefect", "pandas"}
