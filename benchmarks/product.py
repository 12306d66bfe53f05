"""The commands as users run them, start-up included. These need the pipeline, and MNIST."""

import sqlite3
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from statistics import median

import torch

import imm
from benchmarks.timing import in_turn, print_table, seconds
from benchmarks.training import avalanche
from benchmarks.workloads import MLP
from benchmarks.workspaces import imm_command, new_workspace, python

STORED_RUNS = 10_000
# The same steps and artifacts, with almost no training.
BRIEFLY = [
    f"--set={change}"
    for change in ("training.epochs=1", "training.batch_size=1000", "statistics.examples=10", "alpha_sweep=[0.5]")
]
START_PREFECT = "from imm_flows.servers.embedded import prefect_server\nwith prefect_server(): pass"


def _avalanche_epoch(device: torch.device, examples: int, l2: bool, drop: bool) -> float:
    """Avalanche has neither transfer, so it gets ours: the penalty in its loss, and the hooks on its model."""
    model, (inputs, labels) = MLP.model(device), MLP.data(examples, device)
    penalty = imm.L2Transfer(model, 1e-3).value if l2 else None
    with imm.drop_transfer(model, 0.5, inputs[:2]) if drop else nullcontext():
        return median(in_turn({"": avalanche(model, inputs, labels, 50, penalty)}, 3)[""])


def study(device: torch.device, rounds: int) -> None:
    with new_workspace():
        ours = seconds(partial(imm_command, "run", "disjoint-mnist", "--seeds", "0", "--set", f"device={device}"))
    # Each learner has ten epochs of 27,500 examples on each of two tasks. A fifth of an epoch is timed.
    kinds = [5 * _avalanche_epoch(device, 5_500, l2, drop) for l2 in (False, True) for drop in (False, True)]
    theirs = 10 * (len(kinds) * kinds[0] + sum(kinds))
    print_table(
        "One seed of disjoint-mnist on a new workspace, in seconds.",
        ["`imm run`", "Avalanche's training alone, extrapolated", "ratio"],
        [[f"{ours:.0f}", f"{theirs:.0f}", f"**{theirs / ours:.1f}×**"]],
    )


def _fill(database: Path) -> None:
    """Copy the stored runs, under other ids and keys, until there are enough."""
    with closing(sqlite3.connect(database)) as store, store:
        (count,) = store.execute("SELECT count(*) FROM runs").fetchone()
        store.execute("CREATE TEMP TABLE originals AS SELECT run_uuid FROM runs")
        for copy in range(STORED_RUNS // count):
            for table in ("runs", "tags", "params", "metrics", "latest_metrics"):
                changed = {
                    "run_uuid": f"'{copy:08x}' || substr(run_uuid, 9)",
                    "start_time": f"start_time - {copy + 1}e6",
                }
                if table == "tags":
                    changed["value"] = f"CASE key WHEN 'imm.key' THEN '{copy:08x}' || substr(value, 9) ELSE value END"
                names = [column[1] for column in store.execute(f"PRAGMA table_info({table})")]
                columns = ", ".join(changed.get(name, name) for name in names)
                store.execute(f"INSERT INTO {table} SELECT {columns} FROM {table} WHERE run_uuid IN originals")


def commands(device: torch.device, rounds: int) -> None:
    def timed(*arguments: str) -> str:
        return f"{median(seconds(partial(python, *arguments)) for _ in range(rounds)):.2f}"

    with new_workspace() as home:
        imm_command("run", "disjoint-mnist", *BRIEFLY)
        merge = imm_command("runs", "--limit", "1").splitlines()[2].split()[0]
        write = ("--out", str(home / "report.html"))
        imm_command("report", *write)
        each = {
            "`imm --help`": ("--help",),
            "`imm runs`": ("runs",),
            "`imm verify`": ("verify", merge),
            "`imm run disjoint-mnist`, 5 seeds, all cached": ("run", "disjoint-mnist", *BRIEFLY),
            "`imm report`, cached": ("report", *write),
        }
        rows = {name: [name, timed("-m", "imm_flows", *arguments)] for name, arguments in each.items()}
        _fill(home / "mlflow.db")
        for name, arguments in each.items():
            rows[name].append(timed("-m", "imm_flows", *arguments))
        floors = [["importing MLflow", timed("-c", "import imm_flows, mlflow"), ""]]
        floors += [["starting and stopping Prefect", timed("-c", START_PREFECT), ""]]
        print_table(
            "Seconds.", ["command", "one study stored", f"{STORED_RUNS:,} runs stored"], [*floors, *rows.values()]
        )
