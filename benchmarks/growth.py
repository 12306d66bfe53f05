"""How the time and memory of a project's table grow with its rows, columns, classes and batches.

    python -m benchmarks.growth [CASE...]

Each case is one `imm update` on a new workspace, start-up included, of Gaussian classes.
"""

import argparse
import os
import sys

import numpy as np
import pandas as pd

from benchmarks.jobs import project_in
from benchmarks.workspaces import new_workspace, stored_megabytes

BASE = {"rows": 2000, "columns": 16, "classes": 10, "batches": 1}
CASES = {
    "base": {},
    "rows": {"rows": 20_000},
    "columns": {"columns": 160},
    "classes": {"classes": 100},
    "batches": {"batches": 5},
    "more-batches": {"batches": 50},
    "million": {"rows": 1_000_000},
}


def write_batches(inbox, rows, columns, classes, batches):
    random = np.random.default_rng(0)
    centres = 2 * random.normal(size=(classes, columns))
    for number in range(batches):
        labels = random.integers(classes, size=rows)
        table = pd.DataFrame(centres[labels] + random.normal(size=(rows, columns))).add_prefix("x").round(3)
        table.assign(label=labels).to_csv(inbox / f"{number:02}.csv", index=False)


def measure(case):
    sizes = BASE | CASES[case]
    with new_workspace() as home:
        command = [sys.executable, "-P", "-m", "imm_flows", "update", project_in(home, "auto")]
        write_batches(home / "inbox", **sizes)
        quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet), 0)
        peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        figures = (usage.ru_utime + usage.ru_stime, peak, stored_megabytes(home / "artifacts"))
    return [*sizes.values(), *map(round, figures), "no" if status else "yes"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", choices=list(CASES), help=", ".join(CASES))
    cases = parser.parse_args().cases or CASES
    from benchmarks.timing import print_table

    print_table("Growth.", [*BASE, "CPU seconds", "peak MB", "stored MB", "all absorbed"], map(measure, cases))
