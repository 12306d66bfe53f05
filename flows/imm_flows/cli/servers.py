"""Commands that keep servers running until Ctrl-C."""

import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from zoneinfo import available_timezones

import click

from imm_flows.cli.arguments import set_prefect_home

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
    set_prefect_home()
    from imm_flows.projects.config import read_project
    from imm_flows.servers.group import Servers
    from imm_flows.servers.process import Server
    from imm_flows.store.workspace import Workspace

    name = read_project(project).name
    if timezone not in available_timezones():
        raise click.BadParameter(f"there is no time zone '{timezone}'", param_hint="--timezone")
    times = next_times(cron, timezone)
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
        click.echo(f"The next updates of {name} are on {', '.join(f'{one:%a %Y-%m-%d %H:%M}' for one in times)}")
        click.echo(f"({timezone}). Prefect's UI and `imm status` show each outcome.")
        servers.wait()


def next_times(cron: str, timezone: str) -> Sequence[datetime]:
    """The next three times, from the code that Prefect's scheduler runs. Cron's dialects differ."""
    import asyncio

    from prefect.server.schemas.schedules import CronSchedule

    try:
        return asyncio.run(CronSchedule(cron=cron, timezone=timezone).get_dates(3))
    except ValueError:
        raise click.BadParameter(f"Prefect finds no time in '{cron}'. Try '0 3 * * 1'.", param_hint="--cron") from None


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
