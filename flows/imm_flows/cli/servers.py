"""Commands that keep servers running until Ctrl-C."""

import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from zoneinfo import available_timezones

import click

PORT = click.IntRange(0, 65535)
mlflow_port = click.option("--port", default=5000, type=PORT, show_default=True, help="MLflow's port; 0 picks one.")
prefect_port = click.option("--prefect-port", default=4200, type=PORT, show_default=True, help="Prefect's port.")


@click.command()
@mlflow_port
@prefect_port
def ui(port: int, prefect_port: int) -> None:
    """Serve the MLflow and Prefect UIs on loopback, until Ctrl-C."""
    from imm_flows.servers.group import Servers

    with Servers() as servers, suppress(KeyboardInterrupt):
        _show_addresses(servers.mlflow(port), servers.prefect(prefect_port))
        servers.wait()


@click.command()
@click.argument("project", metavar="PROJECT.yaml", type=click.Path(path_type=Path))
@click.option("--cron", default="0 3 * * 1", show_default=True, help="When to update: by default Mondays at 3:00.")
@click.option("--timezone", default="UTC", show_default=True, help="Such as Europe/Paris.")
@mlflow_port
@prefect_port
def schedule(project: Path, cron: str, timezone: str, port: int, prefect_port: int) -> None:
    """Update a project on a schedule, with both UIs on loopback, until Ctrl-C."""
    from cronsim import CronSim, CronSimError

    from imm_flows.projects.config import read_project
    from imm_flows.servers.group import Servers
    from imm_flows.servers.process import Server
    from imm_flows.store.workspace import Workspace

    name = read_project(project).name
    if timezone not in available_timezones():
        raise click.BadParameter(f"there is no time zone '{timezone}'", param_hint="--timezone")
    try:
        when = CronSim(cron, datetime.now()).explain()
    except CronSimError as error:
        raise click.BadParameter(str(error), param_hint="--cron") from error
    with Servers() as servers, suppress(KeyboardInterrupt):
        mlflow, api = servers.mlflow(port), servers.prefect(prefect_port, scheduling=True)
        workspace = Workspace.current()
        environment = {
            "PREFECT_API_URL": api,
            "IMM_OWN_PREFECT": "" if os.environ.get("PREFECT_API_URL") else api,
            "PREFECT_HOME": str(workspace.folder("prefect")),
            "IMM_HOME": str(workspace.home),
        }
        servers.add(
            Server(
                "runner",
                ["-m", "imm_flows.flows.scheduled", str(project.resolve()), cron, timezone],
                environment,
                0,
            )
        )
        _show_addresses(mlflow, api)
        click.echo(f"Updating {name}: {when} ({timezone}). Prefect's UI and `imm status` show each outcome.")
        servers.wait()


def _show_addresses(mlflow: str, prefect_api: str) -> None:
    from imm_flows.cli.tables import printable
    from imm_flows.servers.links import experiments_page, view_page, with_views
    from imm_flows.store.records import without_credentials
    from imm_flows.store.store import Store

    with Store() as store:
        views = {printable(one.name): view_page(f"{mlflow}/", one.experiment_id) for one in with_views(store)}
    click.echo(f"MLflow:  {next(iter(views.values()), experiments_page(f'{mlflow}/'))}")
    click.echo(f"Prefect: {without_credentials(prefect_api).rstrip('/').removesuffix('/api')}/runs")
    if views:
        click.echo("\nThe table of each study and project, the latest first:")
    for name, page in views.items():
        click.echo(f"  {name:{max(map(len, views))}}  {page}")
    click.echo("\nPress Ctrl-C to stop.")
