"""Commands that keep a served model up to date."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from imm_flows.cli.arguments import prepare_prefect

if TYPE_CHECKING:
    from imm_flows.flows.update import Outcome
    from imm_flows.projects.ledger import Ledger
    from imm_flows.projects.status import Standing

project_file = click.argument("project", metavar="PROJECT.yaml")


@click.command()
@project_file
@click.option("--retry", multiple=True, metavar="NAME", help="Try a bad, rejected or rolled-back batch again.")
@click.option("--accept", multiple=True, metavar="NAME", help="Overrule the gate on a held or rejected batch.")
@click.option("--inbox-moved", is_flag=True, help="This is the same project as before, with its inbox elsewhere.")
def update(project: str, retry: tuple[str, ...], accept: tuple[str, ...], inbox_moved: bool) -> None:
    """Learn the inbox's new batches, and register each model that passes the gate's checks.

    Exits 1 if a batch is bad, or the gate holds or rejects it; the others are still absorbed.
    """
    from imm_flows.projects.config import read_project

    settings = read_project(project)
    if started := _work_is_likely(settings.inbox):
        prepare_prefect()
    from imm_flows.projects.inbox import batches_in
    from imm_flows.projects.ownership import claim_inbox
    from imm_flows.projects.registry import open_project
    from imm_flows.projects.status import PASSED_OVER, PENDING, standing_of
    from imm_flows.store.store import Store

    batches = batches_in(settings.inbox)
    with Store() as store:
        registry = open_project(store, settings)
        registry.check_champion_is_ours()
        claim_inbox(registry, moved=inbox_moved)
        found = [standing_of(batch, registry) for batch in batches]
    if not (retry or accept) and not any(one.state in (PENDING, "unreadable") for one in found):
        for one in found:
            if one.keep or one.state in ("settling", "duplicate", "held", PASSED_OVER):
                _say(_headline(one))
        click.echo("Nothing new to absorb.")
        return
    if not started:
        prepare_prefect()
    from imm_flows.flows.update import TurnedDownError, update_project

    try:
        _show(update_project(project, list(retry), list(accept)))
    except TurnedDownError as error:
        _show(error.outcomes)
        raise


def _work_is_likely(inbox: Path) -> bool:
    """Whether the inbox has changed since the store did. To know takes MLflow, and Prefect can start meanwhile."""
    from imm_flows.store.workspace import Workspace

    database = Workspace.current().database
    stored = database.stat().st_mtime if database.exists() else 0
    return inbox.is_dir() and inbox.stat().st_mtime > stored and any(inbox.iterdir())


def _show(outcomes: Sequence[Outcome]) -> None:
    from imm_flows.projects.summary import describe

    for outcome in outcomes:
        _say(_headline(outcome.standing))
        for line in describe(outcome.observation):
            _say(f"  {line}")
        for check in outcome.checks:
            _say(f"  {'pass' if check.passed else 'FAIL'}  {check}")


def _headline(one: Standing) -> str:
    # The error that ends the command says why a batch was turned down.
    note = "" if one.state in ("bad", "held", "rejected", "unreadable") else f", {one.note}"
    files = ". Safe to delete." if one.safe_to_delete else f". Keep it; {one.keep}." if one.keep else ""
    return f"{one.name}: {one.state}{note}{files}"


def _say(line: str) -> None:
    from imm_flows.cli.tables import printable

    click.echo(printable(line))


@click.command()
@project_file
def status(project: str) -> None:
    """Show where each batch stands, how the champion did on the latest ones, and its weakest classes."""
    from imm_flows.cli.tables import print_table
    from imm_flows.projects.config import read_project
    from imm_flows.projects.ownership import check_inbox
    from imm_flows.projects.registry import open_project
    from imm_flows.projects.status import standings
    from imm_flows.projects.versions import CHAMPION
    from imm_flows.store.records import without_credentials
    from imm_flows.store.store import Store

    settings = read_project(project)
    with Store() as store:
        registry = open_project(store, settings)
        check_inbox(registry)
        if champion := registry.ledger.champion:
            # Say that data is safe to delete only while what was learnt from it is whole.
            store.check_all(store.record(champion.run_id).step)
        if version := registry.foreign or (champion and registry.ledger.versions[champion.number]):
            click.echo(f"Champion: version {version}, models:/{settings.name}@{CHAMPION}")
            if registry.foreign:
                click.echo("imm did not make that version, so updates wait. `imm rollback` takes the alias back.")
            click.echo(f"MLFLOW_TRACKING_URI={shlex.quote(without_credentials(store.uri))}\n")
        else:
            click.echo(f"{settings.name} has no champion yet.\n")
        rows = [
            (one.name, one.state, _files(one), one.run_id, "; ".join(filter(None, [one.note, one.keep])))
            for one in standings(registry)
        ]
        if rows:
            print_table(["batch", "state", "files", "run id", "note"], rows)
        else:
            click.echo("The inbox is empty.")
        _show_history(registry.ledger)


def _files(one: Standing) -> str:
    return "safe to delete" if one.safe_to_delete else "keep" if one.keep else "in the inbox" if one.batch else "gone"


def _show_history(ledger: Ledger) -> None:
    from imm_flows.cli.tables import print_table
    from imm_flows.projects import summary
    from imm_flows.projects.observation import counted

    observed = summary.latest_observations(ledger)
    served = summary.of_champion(ledger, observed)
    for columns, rows in (
        (summary.HISTORY_COLUMNS, list(summary.history(observed))),
        (summary.WEAKEST_COLUMNS, list(summary.weakest_classes(served))),
    ):
        if rows:
            click.echo()
            print_table(columns, rows)
    if served and (waiting := served[-1][1].unserved_classes):
        click.echo()
        _say(f"Remembered, but served only from three examples: {', '.join(counted(waiting))}.")


@click.command()
@project_file
@click.option("--to", "version", type=int, metavar="VERSION", help="By default, the one before the champion.")
def rollback(project: str, version: int | None) -> None:
    """Make an earlier version the champion, which is the one to serve. Later updates build on it."""
    from imm_flows.projects import status

    click.echo(f"The champion is now version {status.rollback(project, version)}. Restart the service to serve it.")


def merge_project(project: str, **changes: Any) -> None:
    from imm_flows.projects.config import read_project

    read_project(project)
    prepare_prefect()
    from imm_flows.flows import merge_project as flow

    merged = flow.merge_project(project, **changes)
    for note in merged.notes:
        _say(note)
    if merged.is_new:
        click.echo(f"The champion is now version {merged.version}. Restart the service to serve it.")
        click.echo(f"Run id: {merged.run_id}")
    else:
        click.echo(f"Nothing to change: the champion, version {merged.version}, is already so.")


@click.command()
@project_file
@click.argument("batch")
@click.option("--yes", is_flag=True, help="Erase it for good. Without this, only show what would go.")
def erase(project: str, batch: str, yes: bool) -> None:
    """Erase the statistics of a batch that is not in the champion, and the versions that hold them.

    Take it out first with `imm merge PROJECT.yaml --without BATCH`.
    """
    from imm_flows.projects import erasure

    for line in erasure.erase(project, batch, confirmed=yes):
        _say(line)
