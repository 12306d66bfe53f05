"""The command that writes a report."""

from pathlib import Path

import click

from imm_flows.cli.arguments import output_file, prepare_prefect


@click.command()
@click.argument("subject", required=False, metavar="[STUDY | PROJECT.yaml]")
@click.option("--out", default="report.html", callback=output_file, metavar="FILE", show_default=True)
@click.option("--run-code", is_flag=True, help="Import the model or Dataset code that a study's runs name.")
def report(subject: str | None, out: Path, run_code: bool) -> None:
    """Write one HTML page about a study's latest run, or about a project's history.

    STUDY is its name or its file; by default the study that ran last. A study also gets CSV and LaTeX tables.
    """
    from imm_flows.config.files import read_settings
    from imm_flows.projects.config import Project

    if subject and Path(subject).suffix.lower() in (".yaml", ".yml"):
        file = Path(subject).expanduser()
        if out.exists() and file.exists() and out.samefile(file):
            raise click.BadParameter("it would overwrite the input", param_hint="--out")
        if "tasks" not in read_settings(Project, file):
            click.echo(f"Wrote {_on_project(file, out)}")
            return
        from imm_flows.studies.sweeps import read_study

        subject = read_study(str(file), None, ())[0].study.name
    click.echo("\n".join(f"Wrote {path}" for path in _on_study(subject, out, run_code)))


def _on_project(file: Path, out: Path) -> Path:
    from imm.errors import ImmError
    from imm_flows.projects.config import read_project
    from imm_flows.projects.registry import open_project
    from imm_flows.projects.report.sections import project_page
    from imm_flows.store.store import Store

    project = read_project(file)
    with Store() as store:
        if not (ledger := open_project(store, project).ledger).entries:
            raise ImmError(f"{project.name} has no history yet. `imm update` starts it.")
        out.write_text(project_page(ledger), "utf-8")
    return out


def _on_study(study: str | None, out: Path, run_code: bool) -> list[Path]:
    from imm_flows.store.store import Store
    from imm_flows.studies.frames import latest_results

    # A study that is not there is refused before waiting for Prefect to start.
    with Store() as store:
        name, _ = latest_results(store, study)
    prepare_prefect()
    from imm_flows.flows.report import build_report

    return build_report(name, str(out), run_code)
