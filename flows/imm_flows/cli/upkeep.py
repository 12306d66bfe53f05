"""Commands that look after the store."""

import click

from imm.errors import ImmError


@click.command()
def check() -> None:
    """Check every stored artifact against its SHA-256, and that nothing needed is gone."""
    from imm_flows.cli.tables import printable
    from imm_flows.store.store import Store
    from imm_flows.store.upkeep import check_store

    with Store() as store:
        count, faults = check_store(store)
    for fault in faults:
        click.echo(printable(fault))
    if faults:
        raise ImmError("The store is not whole. Running a study again recomputes its steps, if you have the data.")
    click.echo(f"Runs checked: {count}. Their artifacts match their SHA-256, and nothing that they need is gone.")


@click.command()
@click.option("--yes", is_flag=True, help="Remove it. Without this, only show what would go.")
@click.option(
    "--hours", default=24.0, type=click.FloatRange(0), show_default=True, help="Keep anything newer than this."
)
@click.option("--recomputable", is_flag=True, help="Also remove tensors that imm can compute again without data.")
def gc(yes: bool, hours: float, recomputable: bool) -> None:
    """Reclaim the space of steps that no result, registered model or project needs.

    To give up results, first delete their rows or their experiment in `imm ui`.
    """
    from imm_flows.cli.tables import print_table
    from imm_flows.store.store import Store
    from imm_flows.store.upkeep import garbage_in, reclaim

    with Store() as store, garbage_in(store, hours) as garbage:
        if recomputable:
            from imm_flows.steps.recomputable import recomputable_in

            garbage += recomputable_in(store, hours)
        if not garbage:
            click.echo(f"Nothing to reclaim: all is needed, or younger than --hours {hours:g}.")
            return
        largest = sorted(garbage, key=lambda one: -one.size)
        print_table(["MB", "step"], [(f"{one.size / 1e6:.2f}", one.name) for one in largest])
        if yes:
            reclaim(store, garbage)
    total = f"{len(garbage)} steps and {sum(one.size for one in garbage) / 1e6:.1f} MB"
    click.echo(f"Removed {total}." if yes else f"Would remove {total}. Add --yes to do it.")
