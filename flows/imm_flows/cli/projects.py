"""Commands that keep a served model up to date."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from imm_flows.cli.arguments import prepare_prefect

if TYPE_CHECKING:
    from imm_flows.flows.update import Outcome

project_file = click.argument("project", metavar="PROJECT.yaml")


@click.command()
@project_file
@click.option("--retry", multiple=True, metavar="NAME", help="Try a bad, rejected or rolled-back batch again.")
def update(project: str, retry: tuple[str, ...]) -> None:
    """Fold the inbox's new batches into the registered model.

    Exits 1 if a batch is bad or the gate rejects it; the others are still absorbed.
    """
    from imm_flows.cli.tables import printable
    from imm_flows.projects.config import read_project
    from imm_flows.projects.inbox import batches_in
    from imm_flows.projects.ledger import Ledger
    from imm_flows.projects.status import PENDING, standing_of
    from imm_flows.store.store import Store

    settings = read_project(project)
    batches = batches_in(settings.inbox)
    with Store() as store:
        ledger = Ledger(store, settings.name)
        ledger.promote()
    found = [standing_of(batch, settings, ledger) for batch in batches]
    if not retry and not any(one.state in (PENDING, "unreadable") for one in found):
        for one in found:
            if one.state in ("settling", "duplicate"):
                click.echo(printable(f"{one.name}: {one.state}, {one.note}"))
        click.echo("Nothing new to absorb.")
        return
    prepare_prefect()
    from imm_flows.flows.update import TurnedDownError, update_project

    try:
        _show(update_project(project, list(retry)))
    except TurnedDownError as error:
        _show(error.outcomes)
        raise


def _show(outcomes: Sequence["Outcome"]) -> None:
    from imm_flows.cli.tables import printable

    for outcome in outcomes:
        one = outcome.standing
        note = "" if one.state in ("bad", "rejected", "unreadable") else f", {one.note}"
        click.echo(printable(f"{one.name}: {one.state}{note}{'. Safe to delete.' if one.safe_to_delete else ''}"))
        for check in outcome.checks:
            click.echo(f"  {'pass' if check.passed else 'FAIL'}  {check}")


@click.command()
@project_file
def status(project: str) -> None:
    """List what is absorbed and safe to delete, rejected, and pending."""
    from imm_flows.cli.tables import print_table
    from imm_flows.projects.config import read_project
    from imm_flows.projects.ledger import CHAMPION, Ledger
    from imm_flows.projects.status import standings
    from imm_flows.store.records import without_credentials
    from imm_flows.store.store import Store

    settings = read_project(project)
    with Store() as store:
        ledger = Ledger(store, settings.name)
        if champion := ledger.champion:
            # Say that data is safe to delete only while what was learnt from it is whole.
            store.check_all(store.record(champion.run_id).step)
    if champion:
        click.echo(f"Champion: version {champion.version}, models:/{settings.name}@{CHAMPION}")
        click.echo(f"MLFLOW_TRACKING_URI={without_credentials(store.uri)}\n")
    else:
        click.echo(f"{settings.name} has no champion yet.\n")
    rows = [
        (
            one.name,
            one.state,
            "safe to delete" if one.safe_to_delete else "in the inbox" if one.batch else "gone",
            one.run_id,
            one.note,
        )
        for one in standings(settings, ledger)
    ]
    if rows:
        print_table(["batch", "state", "files", "run id", "note"], rows)
    else:
        click.echo("The inbox is empty.")


@click.command()
@project_file
@click.option("--to", "version", type=int, metavar="VERSION", help="By default the version before the champion.")
def rollback(project: str, version: int | None) -> None:
    """Make an earlier version the champion. Later updates build on it."""
    from imm_flows.projects import status

    click.echo(f"The champion is now version {status.rollback(project, version)}. Restart the service to serve it.")
