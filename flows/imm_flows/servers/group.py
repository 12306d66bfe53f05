"""The servers behind `imm ui` and `imm schedule`."""

import os
import time
from contextlib import AbstractContextManager, ExitStack

from imm_flows.servers.addresses import remember_mlflow_address, team_server
from imm_flows.servers.embedded import mlflow_server, prefect_server
from imm_flows.servers.process import Server


class Servers(ExitStack):
    """Starts what the environment does not name. All of it stops with the `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self._own: list[Server] = []

    def add(self, server: AbstractContextManager[Server]) -> str:
        self._own.append(self.enter_context(server))
        return self._own[-1].url

    def mlflow(self, port: int) -> str:
        """Return the UI's address."""
        address = team_server() or self.add(mlflow_server(port))
        remember_mlflow_address(address)
        return address

    def prefect(self, port: int, *, scheduling: bool = False) -> str:
        """Return the API's address."""
        return (
            os.environ.get("PREFECT_API_URL") or self.add(prefect_server(port, ui=True, scheduling=scheduling)) + "/api"
        )

    def wait(self) -> None:
        """Until interrupted, or until one of them stops."""
        while self._own:
            time.sleep(1)
            for server in self._own:
                server.check()
