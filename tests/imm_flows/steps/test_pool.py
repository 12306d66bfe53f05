import subprocess
from contextlib import ExitStack

import pytest
import torch
from distributed import Client

from imm import ImmError
from imm_flows import run_study
from imm_flows.servers.embedded import mlflow_server
from imm_flows.servers.process import HOST, Server, free_port
from imm_flows.store.store import Store
from imm_flows.studies.result import stored_result
from tests.imm_flows.processes import IMM, eventually, query, servers_of

TRAINING = "SELECT value FROM tags JOIN runs USING (run_uuid) WHERE key = 'imm.workspace' AND name LIKE 'train%'"

# The process that gets to remove the fuse dies in the middle of a training step.
FATAL_MODEL = """
import contextlib, os, signal
from torch import nn

class Fuse(nn.Module):
    def forward(self, inputs):
        if self.training and inputs.requires_grad:
            with contextlib.suppress(FileNotFoundError):
                os.remove("fuse")
                os.kill(os.getpid(), signal.SIGKILL)
        return inputs

def make():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), Fuse(), nn.Linear(16, 2))
"""


@pytest.fixture
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def digests(frame):
    with Store() as store:
        return [stored_result(store, run_id).weights[0].digest for run_id in frame["run_id"]]


def serial_digests(study, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("IMM_HOME", str(tmp_path / "serial"))
    return digests(run_study(study))


@pytest.mark.slow
def test_local_processes_end_with_a_killed_command_and_then_equal_the_serial_run(
    pipeline, write_study, one_thread, tmp_path, monkeypatch
):
    study = write_study(learners=["weight", "l2"], seeds=[0, 1], training={"epochs": 30, "batch_size": 8})
    with subprocess.Popen([*IMM, "run", study, "--workers", "2"], stderr=subprocess.DEVNULL) as killed:
        eventually(lambda: query(pipeline / "mlflow.db", TRAINING))
        assert len(servers_of(pipeline)) == 3
        killed.kill()
    eventually(lambda: not servers_of(pipeline))
    frame = run_study(study, workers=2)
    assert frame.attrs["computed"]["train"] + frame.attrs["cached"].get("train", 0) == 6
    assert digests(frame) == serial_digests(study, tmp_path, monkeypatch)


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_equals_the_serial_run(pipeline, write_study, one_thread, tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(FATAL_MODEL)
    (tmp_path / "fuse").touch()
    study = write_study(model="net.py:make", learners=["weight", "l2"], seeds=[0, 1])
    address = f"tcp://{HOST}:{(port := free_port())}"
    with pytest.raises(ImmError, match="need shared servers"):
        run_study(study, dask=address)
    with ExitStack() as stack:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", stack.enter_context(mlflow_server()).url)
        quiet = ["--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0"]
        stack.enter_context(Server("scheduler", ["-m", "dask", "scheduler", "--port", str(port), *quiet], {}, port))
        for home in (tmp_path / "first", tmp_path / "second"):
            worker = ["-m", "dask", "worker", address, "--no-nanny", "--nthreads", "2", "--resources", "GPU=1", *quiet]
            stack.enter_context(Server("worker", worker, {"IMM_HOME": str(home), "MLFLOW_TRACKING_URI": ""}, 0))
        with Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            frame = run_study(study, dask=address)
            assert len(client.nthreads()) == 1
        # Only the dead worker's own workspace can tell that its run is over.
        assert len(query(pipeline / "mlflow.db", f"{TRAINING} AND status = 'RUNNING'")) == 1
        for home in ("first", "second"):
            with monkeypatch.context() as patch:
                patch.setenv("IMM_HOME", str(tmp_path / home))
                with Store() as store:
                    store.close_abandoned()
        assert query(pipeline / "mlflow.db", f"{TRAINING} AND status = 'KILLED'")
        assert not query(pipeline / "mlflow.db", "SELECT 1 FROM runs WHERE status = 'RUNNING'")
        on_cluster = digests(frame)
    assert on_cluster == serial_digests(study, tmp_path, monkeypatch)
