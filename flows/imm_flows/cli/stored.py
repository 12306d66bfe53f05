"""Commands that read what is stored."""

import sys
from datetime import datetime
from itertools import islice
from pathlib import Path

import click

from imm.errors import ImmError
from imm_flows.cli.arguments import output_file


@click.command()
@click.argument("run_id")
@click.option("--run-code", is_flag=True, help="Import your own merge or method, if the run names one.")
def verify(run_id: str, run_code: bool) -> None:
    """Recompute a stored merge without data. Exits 0 only if it agrees."""
    from imm_flows import verification

    verdict = verification.verify(run_id, run_code)
    if not verdict.recomputed:
        click.echo("This run has no merge to recompute. Its artifacts match their SHA-256.")
        return
    error = verdict.largest_error
    how = f"to {error:.1e} of each tensor's norm" if error else "bit for bit"
    steps = f"{verdict.recomputed} steps agree" if verdict.recomputed > 1 else "the merge agrees"
    click.echo(f"Verified: {steps} {how}, and {len(verdict.checked)} runs' artifacts match their SHA-256.")
    click.echo("Training and what was measured on data are checked by SHA-256 alone, and not computed again.")


@click.command()
@click.argument("study", required=False)
@click.option("--limit", default=100, type=click.IntRange(1), show_default=True, help="List this many at most.")
def runs(study: str | None, limit: int) -> None:
    """List the newest results with their run ids, of one study or of all."""
    from imm_flows.cli.tables import print_table
    from imm_flows.store.records import STEPS_EXPERIMENT
    from imm_flows.store.store import Store
    from imm_flows.studies.frames import RESULTS, describe, experiments

    with Store() as store:
        ids = [one.experiment_id for one in experiments(store, study) if one.name != STEPS_EXPERIMENT]
        found = list(islice(store.search(ids, RESULTS, limit + 1), limit + 1))
    if not found:
        click.echo("No results yet. `imm run digits` makes some.")
        return
    rows = [
        (
            run.info.run_id,
            describe(run)["study"],
            run.info.run_name,
            f"{100 * run.data.metrics['accuracy']:.2f}" if "accuracy" in run.data.metrics else "",
            f"{datetime.fromtimestamp(run.info.start_time / 1000):%Y-%m-%d %H:%M}",
        )
        for run in reversed(found[:limit])
    ]
    print_table(["run id", "study", "method", "accuracy %", "made"], rows)
    if len(found) > limit:
        click.echo(f"These are the newest {limit}; --limit shows more.")


_task = click.option("--task", type=int, help="The task, from 1, for a model with a head for each.")


@click.command()
@click.argument("model")
@click.argument("inputs", metavar="INPUT")
@_task
@click.option("--top", default=1, type=click.IntRange(1), metavar="K", help="Give the K likeliest classes.")
@click.option("--probabilities", is_flag=True, help="Give the probability of every class.")
@click.option("--novelty", is_flag=True, help="Print how unlike anything seen each input is. --csv always has it.")
@click.option("--csv", callback=output_file, metavar="FILE", help="Write the predictions here instead.")
def predict(
    model: str, inputs: str, task: int | None, top: int, probabilities: bool, novelty: bool, csv: Path | None
) -> None:
    """Name the class of an image, a folder of images or a table's rows.

    Prints a line for each input: its name, its class and that class's probability.
    MODEL is a run id, or a project file for its champion. If its model is your own code, that code is imported.
    """
    from imm_flows import prediction
    from imm_flows.cli.tables import printable
    from imm_flows.spreadsheets import write_csv

    if csv and csv.exists() and Path(inputs).exists() and csv.samefile(inputs):
        raise click.BadParameter("it would overwrite the input", param_hint="--csv")
    # Printed lines have no header, so there each probability follows its class's name.
    ranked = probabilities and not csv
    frame = prediction.predict(model, inputs, task, sys.maxsize if ranked else top, probabilities and not ranked)
    if novelty and "novelty" not in frame:
        raise ImmError("This model has no measure of novelty. Models of `auto` have one, unless `plain_head` is set.")
    if csv:
        write_csv(frame, csv)
        click.echo(f"Wrote {len(frame)} predictions to {csv}.")
        return
    if novelty:
        frame["novel"] = frame["novel"].map({True: "novel", False: "ordinary"})
    rows = frame.drop(columns=[] if novelty else ["novelty", "novel"], errors="ignore").to_numpy(object)
    lines = ("\t".join(printable(cell) if isinstance(cell, str) else f"{cell:.3f}" for cell in row) for row in rows)
    click.echo("\n".join(lines))


@click.command()
@click.argument("model")
@click.argument("file", callback=output_file)
@_task
def export(model: str, file: Path, task: int | None) -> None:
    """Write a whole model as .onnx, .pt2 or .safetensors, and check it. MODEL is a run id or a project file.

    The class names, categories and tokeniser go into files beside it. For .onnx and .pt2, a model that is your own
    code is imported.
    """
    if file.suffix.lower() not in (".onnx", ".pt2", ".safetensors"):
        raise click.BadParameter("its name must end in .onnx, .pt2 or .safetensors", param_hint="FILE")
    from imm_flows import prediction

    first, *beside = prediction.export(model, file, task)
    click.echo(f"Wrote {first}, and checked it against the model. Beside it: {', '.join(one.name for one in beside)}.")
