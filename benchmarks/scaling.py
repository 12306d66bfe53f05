"""What more workers gain, and what each step asks of a tracking server."""

import os
from functools import partial
from unittest.mock import patch

import torch

from benchmarks.timing import print_table, seconds
from benchmarks.workspaces import imm_command, new_workspace

SEEDS = "0,1,2,3,4,5"
STUDY = ["learners=[weight]", "merges=[mode]", "tune=[]", "training.epochs=3", "statistics.examples=2000"]


def workers(device: torch.device, rounds: int) -> None:
    def taken(count: int) -> float:
        arguments = [f"--set={change}" for change in STUDY] + ["--seeds", SEEDS, "--workers", str(count)]
        with new_workspace():
            return seconds(partial(imm_command, "run", "disjoint-mnist", *arguments))

    serial, parallel = taken(1), taken(cores := torch.get_num_threads())
    print_table(
        "Six seeds of a short disjoint-mnist on a new workspace, in seconds.",
        [f"one process, {cores} threads", f"{cores} workers", "speed-up"],
        [[f"{serial:.0f}", f"{parallel:.0f}", f"**{serial / parallel:.2f}×**"]],
    )


def traffic(device: torch.device, rounds: int) -> None:
    import psutil
    from requests import Session

    import imm_flows
    from imm_flows.servers.process import HOST, Server, free_port

    def server_seconds() -> float:
        servers = [one for one in psutil.Process().children(recursive=True) if "mlflow" in " ".join(one.cmdline())]
        return sum(sum(one.cpu_times()[:2]) for one in servers)

    def row(name: str) -> list[str]:
        before = server_seconds()
        with patch.object(Session, "send", autospec=True, side_effect=Session.send) as send:
            counts = imm_flows.run_study("disjoint-mnist", [0], [*STUDY, "training.epochs=1"]).attrs
        steps = sum(counts["computed"].values()) + sum(counts["cached"].values())
        return [name, f"{send.call_count / steps:.0f}", f"{(server_seconds() - before) / steps:.2f}"]

    with new_workspace() as home:
        from imm_flows.store.workspace import Workspace

        port = free_port()
        options = [
            "--host",
            HOST,
            "--port",
            str(port),
            "--workers",
            "1",
            "--artifacts-destination",
            str(home / "files"),
        ]
        settings = {
            "MLFLOW_BACKEND_STORE_URI": Workspace(home).tracking_uri(),
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        with Server("MLflow", ["-m", "mlflow", "server", *options], settings, port) as server:
            server.wait_until_healthy("/health")
            os.environ["MLFLOW_TRACKING_URI"] = server.url
            print_table(
                "For each step, on a tracking server that also serves the artifacts.",
                ["step", "requests", "the server's CPU seconds"],
                map(row, ("computed", "cached")),
            )
