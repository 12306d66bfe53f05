"""A project is fed from one inbox, so that two project files with the same name cannot train one model."""

import os
from contextlib import suppress

from imm.errors import ImmError
from imm_flows.projects.ledger import Entry, OvertakenError, storable
from imm_flows.projects.registry import Registry


def inbox_of(registry: Registry) -> dict[str, str]:
    """The fields of an entry that say where the project file's inbox is."""
    inbox, store = registry.project.inbox.resolve(), registry.store
    # On a shared server each user has a workspace of their own, so a path relative to it identifies nothing.
    from_home = "" if store.is_shared else os.path.relpath(inbox, store.workspace.home)
    return {"inbox": storable(str(inbox)), "inbox_from_home": storable(from_home)}


def other_inbox(registry: Registry) -> str | None:
    """The inbox that the project is fed from, if that is not the one in this project file."""
    recorded, here = _recorded(registry), inbox_of(registry)
    if recorded is None or recorded.inbox == here["inbox"]:
        return None
    moved_together = recorded.inbox_from_home and recorded.inbox_from_home == here["inbox_from_home"]
    return None if moved_together else recorded.inbox


def check_inbox(registry: Registry) -> None:
    if other := other_inbox(registry):
        raise ImmError(
            f"The project {registry.project.name} is fed from {other}, but this file names {registry.project.inbox}. "
            "If it is another project, give it another name. If the inbox has moved, run `imm update --inbox-moved`."
        )


def claim_inbox(registry: Registry, *, moved: bool = False) -> None:
    """Record the project file's inbox, if the project has a history that names none or it has moved."""
    while True:
        if not moved:
            check_inbox(registry)
        ledger, recorded, here = registry.ledger, _recorded(registry), inbox_of(registry)
        if not ledger.entries or (recorded and recorded.inbox == here["inbox"]):
            return
        entry = Entry(number=ledger.next_number, verdict="inbox", parent=None, reason=f"The inbox is {here['inbox']}.")
        with suppress(OvertakenError):
            registry.commit(entry.model_copy(update=here))


def _recorded(registry: Registry) -> Entry | None:
    return next((entry for entry in reversed(registry.ledger.entries) if entry.inbox), None)
