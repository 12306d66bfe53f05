"""The `imm` command. Each command imports what it needs only when it runs, so that help is instant."""

import os
import signal
import sys
import threading

import click

from imm.errors import ImmError
from imm_flows.cli import checkpoints, projects, reports, servers, stored, studies, upkeep
from imm_flows.environment import own_settings
from imm_flows.startup import collect_rarely, quick_exit


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="imm")
def imm() -> None:
    """Teach a neural network new tasks without the old data, and without forgetting.

    Start with `imm run digits`. Results are kept in the folder IMM_HOME, or on the servers that
    MLFLOW_TRACKING_URI and PREFECT_API_URL name.
    """


for _module in (studies, stored, checkpoints, projects, reports, servers, upkeep):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            imm.add_command(_command)


def _interrupt_again(lost: sys.UnraisableHookArgs) -> None:
    """Python drops an interrupt that arrives while a finalizer runs."""
    if issubclass(lost.exc_type, Exception):
        sys.__unraisablehook__(lost)
    else:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()


def _follows_interrupt(error: BaseException | None) -> bool:
    """A library that is interrupted half-way can fail in its own clean-up."""
    return error is not None and (not isinstance(error, Exception) or _follows_interrupt(error.__context__))


@quick_exit()
def main() -> None:
    collect_rarely()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.unraisablehook = _interrupt_again
    # This process is ours alone, so MLflow can be quiet from its import on.
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "CRITICAL")
    try:
        with own_settings():
            imm(prog_name="imm")
    except (ImmError, OSError) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
    except Exception as error:
        if not _follows_interrupt(error):
            raise
        click.echo("Aborted!", err=True)
        sys.exit(1)
    finally:
        # Only the libraries' exit hooks are left, and an interrupt in one of them would print a traceback.
        for interrupt in (signal.SIGINT, signal.SIGTERM):
            signal.signal(interrupt, signal.SIG_DFL)
