"""Take a mislabelled batch out of a project, and compare with a project that never had it.

    python -m benchmarks.remerge letter/new banking77/new gtsrb/mixed

The stream comes in eight batches. Each label of the third is drawn at random from the classes of the first three.
Whatever the gate stops is accepted, the inbox is deleted, and accuracy is measured on the part `val`.
"""

import argparse
import os
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
from click.testing import CliRunner

from benchmarks.streams import Part, batches_of, read_part
from imm_flows.cli import imm as commands
from imm_flows.flows.update import TurnedDownError
from imm_flows.servers.embedded import prefect_server

BATCHES, WRONG, INPUTS = 8, 2, 600


def imm(*words):
    """Run the command in this process, and return what it printed."""
    done = CliRunner().invoke(commands, words, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def measure(stream, seed, own_classes, folder):
    os.environ["IMM_HOME"] = str(folder / "home")

    def saved(part, name):
        part.save(folder / name)
        return name if (folder / name).is_dir() else f"{name}.csv"

    def absorb(project, batches):
        """Return the batches that the gate stopped."""
        (folder / project).mkdir(exist_ok=True)
        (folder / f"{project}.yaml").write_text(f"name: {project}\ninbox: {project}\nsettle_seconds: 0\nseed: {seed}")
        stopped = []
        # The third batch is in the model before the later ones come.
        for numbers in (range(WRONG + 1), range(WRONG + 1, BATCHES)):
            for number in batches.keys() & numbers:
                saved(batches[number], f"{project}/week-{number + 1}")
            try:
                imm("update", f"{project}.yaml")
            except TurnedDownError as error:
                stopped += (names := [one.standing.name for one in error.outcomes if one.standing.state != "absorbed"])
                imm("update", f"{project}.yaml", *(f"--accept={name}" for name in names))
        shutil.rmtree(folder / project)
        (folder / project).mkdir()
        return stopped

    def report(title, project):
        imm("predict", f"{project}.yaml", scored, "--csv", "out.csv")
        found = pd.read_csv(folder / "out.csv", dtype={"prediction": str}, keep_default_na=False)
        truth = validation.labels if scored.endswith(".csv") else found["input"].str.partition("/")[0]
        right = found["prediction"] == truth
        error = (found["probability"] - right).groupby((found["probability"] * 15).astype(int).clip(upper=14)).sum()
        print(
            f"{stream}, {title}: {right.mean():.2%}, calibration error {error.abs().sum() / len(found):.1%}", flush=True
        )

    batches, random = dict(enumerate(batches_of(stream, seed, BATCHES))), np.random.default_rng(seed)
    known = np.unique(np.concatenate([batches[number].labels for number in range(own_classes * WRONG, WRONG + 1)]))
    wrong = Part(batches[WRONG].inputs, random.choice(known, len(batches[WRONG].labels)))
    # Classes that only the third batch had are in neither project, so they are not scored.
    others = {number: batch for number, batch in batches.items() if number != WRONG}
    validation, train = (read_part(stream.partition("/")[0], part) for part in ("val", "train"))
    validation = validation[np.isin(validation.labels, np.concatenate([one.labels for one in others.values()]))]
    scored = saved(validation, "val")
    inputs = saved(train[random.permutation(len(train.labels)) < INPUTS], "inputs")

    print(f"{stream}: the gate stopped {absorb('mislabelled', batches | {WRONG: wrong})}", flush=True)
    report("with the mislabelled batch", "mislabelled")
    name = f"week-{WRONG + 1}{Path(scored).suffix}"
    print(printed := imm("merge", "mislabelled.yaml", "--without", name), end="")
    report("taken out", "mislabelled")
    if "--inputs" in printed:
        print(imm("merge", "mislabelled.yaml", "--inputs", inputs), end="")
        report("taken out, with inputs", "mislabelled")
    print(f"{stream}: the gate stopped {absorb('clean', others)}", flush=True)
    report("never had it", "clean")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("streams", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--own-classes", action="store_true", help="Draw the labels from its own classes alone.")
    parser.add_argument("--keep", type=Path, help="Leave the projects in this folder.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["IMM_HOME"] = scratch
        with prefect_server() as server:
            os.environ["PREFECT_API_URL"] = f"{server.url}/api"
            for stream in given.streams:
                folder = (given.keep or Path(scratch)).absolute() / stream.replace("/", "-")
                folder.mkdir(parents=True, exist_ok=True)
                with chdir(folder):
                    measure(stream, given.seed, given.own_classes, folder)
