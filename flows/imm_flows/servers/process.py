"""A server process on loopback that ends with the process that started it."""

import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing

from imm.errors import ImmError
from imm_flows.servers import lifeline
from imm_flows.store.records import without_credentials

HOST = "127.0.0.1"
START_SECONDS = 300


def free_port(wanted: int = 0) -> int:
    try:
        with socket.create_server((HOST, wanted)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise ImmError(f"Port {wanted} is not free ({error.strerror}). Choose another.") from error


class Server:
    """Starts `python ARGUMENTS` at once. Use it in a `with` block."""

    def __init__(self, name: str, arguments: Sequence[str], environment: Mapping[str, str], port: int) -> None:
        self.name, self.port, self.url = name, port, f"http://{HOST}:{port}"
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            # -P keeps the user's working folder, and any mlflow/ or prefect.py in it, off the import path.
            [sys.executable, "-I", "-S", lifeline.__file__, sys.executable, "-P", *arguments],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env={**os.environ, **environment},
            # Ctrl-C must reach only us, so that we can still report to the server.
            start_new_session=True,
        )

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.communicate()
        self._log.close()

    def check(self) -> None:
        if self._process.poll() is not None:
            self._log.seek(0)
            last = without_credentials((self._log.read().strip().splitlines() or ["no message"])[-1])
            raise ImmError(f"The {self.name} server stopped: {last}")

    def wait_until_healthy(self, path: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self._answers(path):
            self.check()
            if time.monotonic() > deadline:
                raise ImmError(f"The {self.name} server did not start in {START_SECONDS} seconds.")
            time.sleep(0.05)

    def _answers(self, path: str) -> bool:
        try:
            with closing(http.client.HTTPConnection(HOST, self.port, timeout=5)) as connection:
                connection.request("GET", path)
                return connection.getresponse().status == 200
        except OSError:
            return False
