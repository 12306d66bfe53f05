"""Commands that run studies and merges."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from imm_flows.cli import checkpoints, projects
from imm_flows.cli.arguments import comma_list, output_file, prepare_prefect


@click.command()
@click.argument("study")
@click.option("--seeds", callback=comma_list(int), metavar="0,1,2", help="Use these seeds, not the study's.")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a setting: training.epochs=3.")
@click.option("--csv", callback=output_file, metavar="FILE", help="Write each seed's and task's accuracy.")
@click.option("--workers", default=1, type=click.IntRange(1, 256), metavar="N", help="Run on this many processes.")
@click.option("--dask", metavar="ADDRESS", help="Run on this Dask scheduler, or with `local` on a new cluster.")
def run(
    study: str, seeds: list[int] | None, overrides: tuple[str, ...], csv: Path | None, workers: int, dask: str | None
) -> None:
    """Run a study, computing only what is not stored.

    STUDY is a YAML file or a preset's name; `imm init` lists the presets.
    """
    from imm_flows.studies.presets import study_path

    path = str(study_path(study))
    prepare_prefect()
    from imm_flows.studies.sweeps import read_study

    name = read_study(path, seeds, overrides)[0].study.name
    from imm_flows.cli.tables import print_table, printable
    from imm_flows.flows.study import run_study
    from imm_flows.spreadsheets import write_csv
    from imm_flows.studies.frames import headline, summary

    frame = run_study(path, seeds, list(overrides), workers, dask)
    if csv:
        write_csv(frame, csv)
    table = summary(frame)
    click.echo(f"\n{printable(name)}: {headline(frame)}\n")
    print_table(list(table.columns), table.itertuples(index=False))
    click.echo(f"\nComputed: {_counts(frame.attrs['computed'])}.\nCached: {_counts(frame.attrs['cached'])}.")
    click.echo("`imm ui` opens these runs in a browser, `imm report` explains them, and `imm runs` lists their ids.")


@click.command()
@click.argument("preset", required=False)
def init(preset: str | None) -> None:
    """Print a preset as a commented file to edit, or list the presets."""
    from imm_flows.studies.presets import PRESETS, preset_path

    if preset:
        click.echo(preset_path(preset).read_text("utf-8"), nl=False)
        return
    for name, path in PRESETS.items():
        click.echo(f"{name:20}{path.read_text('utf-8').splitlines()[0].lstrip('# ')}")


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="PROJECT.yaml | RUN_ID | FILE...")
@click.option(
    "--method", help="mean, mode, cov, task-arithmetic, ties, magmax or FILE.py:NAME. Default: the run's own."
)
@click.option("--alpha", callback=comma_list(float), metavar="A,B,...", help="Each task's weight, or the last's.")
@click.option("--tasks", callback=comma_list(int), metavar="1,3", help="Merge only these tasks.")
@click.option("--without", multiple=True, metavar="BATCH", help="Leave out this batch, as `imm status` names it.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Rename a class, or join it to another.")
@click.option("--drop", multiple=True, metavar="CLASS", help="Remove this class.")
@click.option("--decay", type=float, metavar="D", help="The share of its weight that evidence keeps at each batch.")
@click.option("--inputs", metavar="PATH", help="Unlabelled examples, to carry the class moments to new weights.")
@click.option("--scale", type=click.FloatRange(0, min_open=True), help="Multiply the merged task vector by this.")
@click.option("--base", metavar="CHECKPOINT", help="The checkpoint that the fine-tunes started from, for task vectors.")
@click.option("--out", callback=output_file, metavar="FILE", help="Write the state dict as safetensors.")
@click.option("--run-code", is_flag=True, help="Import the model, Dataset or merge code that the run names.")
def merge(
    sources: tuple[str, ...],
    method: str | None,
    alpha: list[float] | None,
    tasks: list[int] | None,
    without: tuple[str, ...],
    rename: tuple[str, ...],
    drop: tuple[str, ...],
    decay: float | None,
    inputs: str | None,
    scale: float | None,
    base: str | None,
    out: Path | None,
    run_code: bool,
) -> None:
    """Merge a project's batches or a run's tasks again, or merge saved posteriors or checkpoints. Needs no data.

    A project gets a new champion. --without, --rename, --drop, --decay and --inputs are for projects and for auto.
    """
    weights = alpha[0] if alpha and len(alpha) == 1 else alpha
    changes: dict[str, Any] = {"without": [*without], "rename": [*rename], "drop": [*drop]}
    changes |= {"decay": decay, "inputs": inputs}
    if any(Path(source).suffix.lower() in (".yaml", ".yml") for source in sources):
        if len(sources) > 1 or tasks or scale or base or out:
            raise click.UsageError("A project is merged alone, without --tasks, --scale, --base or --out.")
        projects.merge_project(sources[0], method=method, alpha=weights, **changes)
        return
    if checkpoints.are_checkpoints(sources):
        if given := [name for name, value in changes.items() if value not in (None, [])]:
            raise click.UsageError(f"--{given[0]} is for a project or a run of auto.")
        if tasks:
            raise click.UsageError("--tasks picks from a stored run. List only the checkpoints that you want.")
        checkpoints.merge_checkpoints(sources, method, alpha, scale, base, out)
        return
    if base:
        raise click.UsageError("--base is for plain checkpoints. A stored run knows its starting weights.")
    prepare_prefect()
    from imm_flows.cli.tables import print_table, printable
    from imm_flows.flows.remerge import are_files, merge_step, remerge
    from imm_flows.store.store import Store
    from imm_flows.studies.result import stored_result

    if not are_files(sources):
        # Refuse a bad request before waiting for Prefect to start.
        with Store() as store:
            if not (stored := stored_result(store, sources[0])).states:
                merge_step(stored, method, weights, tasks, scale, run_code)
    frame = remerge(list(sources), method, weights, tasks, scale, str(out) if out else None, run_code, **changes)
    if frame.attrs["alpha"]:
        click.echo(f"Merged with α = {', '.join(f'{one:.3g}' for one in frame.attrs['alpha'])}.")
    for note in frame.attrs["notes"]:
        click.echo(printable(note))
    if reason := frame.attrs["not_evaluated"]:
        click.echo(f"Could not evaluate: {reason.rstrip('.')}.")
    else:
        rows = [*zip(frame["task"], frame["accuracy"], strict=True), ("mean", frame["accuracy"].mean())]
        print_table(["task", "accuracy %"], [(task, f"{100 * accuracy:.2f}") for task, accuracy in rows])
    if out:
        click.echo(f"Wrote {out}.")
    click.echo(f"Run id: {frame.attrs['run_id']}")


def _counts(steps: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in steps.items() if kind != "study") or "nothing"
