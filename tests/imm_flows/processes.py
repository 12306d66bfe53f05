"""The `imm` command in a process of its own, which a test can signal."""

import atexit
import logging
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from itertools import takewhile

import psutil

IMM = [sys.executable, "-m", "imm_flows"]
LONGEST_SECONDS = 300

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    ["imm_flows.cli", "imm_flows.flows.study", "imm_flows.flows.remerge", "imm_flows.flows.update", "torch._dynamo"]
    + ["imm_flows.flows.merge_project", "imm_flows.projects.erasure"]
    + ["mlflow.store.tracking.sqlalchemy_store", "mlflow.store.model_registry.sqlalchemy_store", "mlflow.pyfunc"]
)


class Command:
    """A warm one is forked with the libraries imported, so that its time is spent in our code."""

    def __init__(self, arguments, *, warm):
        arguments = list(map(str, arguments))
        reader, writer = _forks.Pipe(duplex=False)
        if warm:
            self._process = _forks.Process(target=_main, args=(arguments, dict(os.environ), writer))
            self._process.start()
        else:
            self._process = subprocess.Popen(
                [*IMM, *arguments], stdout=writer.fileno(), stderr=writer.fileno(), start_new_session=True
            )
        writer.close()
        self.pid, self.output = self._process.pid, ""
        self._reading = threading.Thread(target=self._read, args=(reader,), daemon=True)
        self._reading.start()

    def _read(self, reader):
        with reader, open(reader.fileno(), closefd=False) as text:
            self.output = text.read()

    def wait(self):
        """Return the exit code."""
        self._reading.join(LONGEST_SECONDS)
        if self._reading.is_alive():
            os.kill(self.pid, 9)
            raise AssertionError("The command hangs.")
        if isinstance(self._process, subprocess.Popen):
            return self._process.wait()
        self._process.join()
        return self._process.exitcode


def _main(arguments, environment, output):
    from imm_flows.cli import main

    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    # `main` silences MLflow through a variable that is read on import, which has already happened here.
    logging.getLogger("mlflow").setLevel(logging.CRITICAL)
    sys.argv = ["imm", *arguments]
    try:
        main()
    finally:
        atexit._run_exitfuncs()


@contextmanager
def imm_ui():
    """Runs `imm ui` on free ports, and gives the addresses that it prints, by name."""
    command = [*IMM, "ui", "--port", "0", "--prefect-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ui:
        try:
            printed = takewhile(lambda line: "Ctrl-C" not in line, ui.stdout)
            yield dict(line.split() for line in printed if "http://127.0.0.1:" in line)
        finally:
            ui.send_signal(signal.SIGINT)
    assert ui.returncode == 0


def query(database, sql):
    with closing(sqlite3.connect(database, timeout=30)) as connection:
        return connection.execute(sql).fetchall()


def servers_of(home):
    """The servers and workers that were started for this workspace."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_ours = process.pid != os.getpid() and process.environ().get("IMM_HOME") == str(home)
            helpers = ("multiprocessing.forkserver", "multiprocessing.resource_tracker")
            if is_ours and not any(name in " ".join(process.cmdline()) for name in helpers):
                found.append(process)
    return found


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found
