"""Whole jobs, each beside what users would pick instead, with the accuracy that each reaches.

    python -m benchmarks.jobs [JOB...] [--precisions auto,float32] [--rounds N] [--part test] [--batches N]

A command and its peer are timed from the start of their processes, and a library's job from the end of its imports.
Scoring is not timed. `benchmarks.serving` times the registered model, and `python -m benchmarks fisher` the Fisher.
"""

import argparse
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from statistics import median
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks import peers
from benchmarks.streams import batches_of, read_part
from benchmarks.workspaces import imm_command, new_workspace, stored_megabytes

IMPORTS = "import imm_flows, torch, mlflow, prefect"
CUMULATIVE_EPOCHS = (1, 2, 4, 8)


class Result(NamedTuple):
    name: str
    seconds: float
    cpu_seconds: float
    accuracy: float | None = None
    megabytes: float | None = None


def clocks(who=resource.RUSAGE_SELF):
    return np.array([time.time(), sum(resource.getrusage(who)[:2])])


def timed(command):
    started = clocks(resource.RUSAGE_CHILDREN)
    command()
    return clocks(resource.RUSAGE_CHILDREN) - started


def estimator(method, precision):
    import timm  # noqa: F401

    from imm import IncrementalClassifier, Training

    def learn(batches):
        model = IncrementalClassifier(method=method, training=Training(precision=precision))
        for batch in batches:
            model.partial_fit(batch.inputs, batch.labels)
        return model.predict

    return learn


def _learnt(contestant, batches, scored):
    learn, started = contestant(), clocks()
    predict, ended = learn(batches), clocks()
    return started, ended, 100 * (np.asarray(predict(scored.inputs)) == scored.labels).mean()


def in_a_process(name, contestant, batches, scored, *, whole=False):
    spawned = np.array([time.time(), 0])
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        started, ended, accuracy = process.submit(_learnt, contestant, batches, scored).result()
    return Result(name, *(ended - (spawned if whole else started)), accuracy)


def project_in(folder, precision):
    (folder / "inbox").mkdir()
    settings = f"name: timed\ninbox: inbox\nsettle_seconds: 0\ntraining: {{precision: {precision}}}\n"
    (project := folder / "project.yaml").write_text(settings)
    return str(project)


def commands(batches, scored, precisions):
    for precision in precisions:
        with new_workspace() as home:
            project, inputs, answers = project_in(home, precision), home / "inputs.csv", home / "answers.csv"
            for number, batch in enumerate(batches):
                batch.save(home / "inbox" / f"{number:02}")
            taken, size = timed(partial(imm_command, "update", project)), stored_megabytes(home)
            scored.inputs.to_csv(inputs, index=False)
            imm_command("predict", project, str(inputs), "--csv", str(answers))
            right = pd.read_csv(answers, dtype={"prediction": str})["prediction"].to_numpy() == scored.labels
        yield Result(f"`imm update`, {precision}", *taken, 100 * right.mean(), size)


def table(batches, scored, precisions):
    yield from commands(batches, scored, precisions)
    yield in_a_process("boosting, refitted after each batch", peers.boosting, batches, scored, whole=True)


def text(batches, scored, precisions):
    yield from commands(batches, scored, precisions)
    yield in_a_process("adaptive-classifier", peers.adaptive, batches, scored, whole=True)


def in_the_library(method, batches, scored, precisions):
    return [in_a_process(f"`{method}`, {one}", partial(estimator, method, one), batches, scored) for one in precisions]


def fixed(batches, scored, precisions):
    yield from in_the_library("frozen", batches, scored, precisions)
    yield in_a_process("Avalanche's streaming LDA", peers.avalanche, batches, scored)


def moving(batches, scored, precisions, tried=CUMULATIVE_EPOCHS):
    """The peer gets more epochs until it is as accurate, and only its last run counts."""
    yield from (ours := in_the_library("auto", batches, scored, precisions))
    for epochs in tried:
        name = f"Avalanche's `Cumulative`, {epochs} epochs"
        if (peer := in_a_process(name, partial(peers.avalanche, epochs), batches, scored)).accuracy >= ours[0].accuracy:
            break
    yield peer


def update(batches, scored, precisions):
    """The median of the batches after the first, one command each, in turn with the imports."""
    imports = []
    for precision in precisions:
        with new_workspace() as home:
            project, times = project_in(home, precision), []
            for number, batch in enumerate(batches[:4]):
                batch.save(home / "inbox" / f"{number:02}")
                times.append(timed(partial(imm_command, "update", project)))
                imports.append(timed(partial(subprocess.run, [sys.executable, "-P", "-c", IMPORTS], check=True)))
        yield Result(f"`imm update`, {precision}", *map(median, zip(*times[1:], strict=True)))
    yield Result("importing torch, MLflow and Prefect", *map(median, zip(*imports, strict=True)))


JOBS = {
    "table": (table, "letter/new", "sklearn"),
    "text": (text, "banking77/new", "adaptive_classifier"),
    "fixed": (fixed, "gtsrb/new", "avalanche"),
    "moving": (moving, "gtsrb/mixed", "avalanche"),
    "update": (update, "letter/new", "prefect"),
}


def rows_of(rounds):
    """Each ratio is taken within a round, since a shared machine's speed changes between them."""
    for own in zip(*rounds, strict=True):
        names, *figures = zip(*own, strict=True)
        ratios = sorted(results[-1].seconds / one.seconds for results, one in zip(rounds, own, strict=True))
        spread = f" ({ratios[0]:.2f} to {ratios[-1]:.2f})" if ratios[0] < ratios[-1] else ""
        medians = ("" if None in values else f"{median(values):.1f}" for values in figures)
        yield [names[0], *medians, f"{median(ratios):.2f}×{spread}"]


def main():
    from benchmarks.timing import print_table  # It imports torch, which a peer's process must not wait for.

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", choices=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--precisions", default="auto,float32")
    parser.add_argument("--rounds", type=int, default=1, help="run the contestants in turn, and give medians")
    parser.add_argument("--part", choices=["val", "test"], default="val")
    parser.add_argument("--batches", type=int, help="only the first so many, for a quick trial")
    parser.add_argument("--every", type=int, default=1, help="only every so many examples, likewise")
    parser.add_argument("--epochs", type=int, nargs="+", default=CUMULATIVE_EPOCHS, help="those that Cumulative tries")
    given = parser.parse_args()
    for name in given.jobs or JOBS:
        job, stream, library = JOBS[name]
        job = partial(job, tried=given.epochs) if job is moving else job
        if not find_spec(library):
            print(f"\nSkipping {name}: {library} is not installed.")
            continue
        batches = [one[:: given.every] for one in batches_of(stream)[: given.batches]]
        scored = read_part(stream.split("/")[0], given.part)[:: given.every]
        rounds = [list(job(batches, scored, given.precisions.split(","))) for _ in range(given.rounds)]
        columns = ["contestant", "seconds", "CPU seconds", "accuracy", "stored MB", "as fast as the last"]
        print_table(f"{name}: {stream}.", columns, list(rows_of(rounds)))


if __name__ == "__main__":
    main()
