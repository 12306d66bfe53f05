"""What several commands do before their work: checking arguments, and starting Prefect."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


def comma_list(convert: Callable[[str], Any]) -> Callable[[click.Context, click.Parameter, str | None], Any]:
    def parse(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
        try:
            return None if text is None else [convert(part) for part in text.split(",")]
        except ValueError:
            raise click.BadParameter(f"expected numbers between commas, not '{text}'") from None

    return parse


def output_file(context: click.Context, parameter: click.Parameter, text: str | None) -> Path | None:
    """Refuse a file that cannot be written before the work, not after it."""
    if text is None:
        return None
    path = Path(text).expanduser().absolute()
    if path.is_dir():
        raise click.BadParameter(f"{text} is a folder")
    if not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise click.BadParameter(f"the folder {path.parent} does not exist or cannot be written")
    return path


def set_prefect_home() -> None:
    """Prefect fixes its home on import. Without a server of the user's, their profiles play no part."""
    from imm_flows.store.workspace import Workspace

    if not os.environ.get("PREFECT_API_URL"):
        os.environ["PREFECT_HOME"] = str(Workspace.current().folder("prefect"))


def prepare_prefect() -> None:
    """Without a server of the user's, start ours now."""
    from imm_flows.servers.embedded import head_start

    set_prefect_home()
    if not os.environ.get("PREFECT_API_URL"):
        click.get_current_context().with_resource(head_start())
