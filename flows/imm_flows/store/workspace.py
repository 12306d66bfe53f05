"""The folder that holds the embedded tracking store, its artifacts and Prefect's state."""

import os
import platform
import secrets
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout
from platformdirs import user_cache_path, user_data_path

from imm.errors import ImmError
from imm_flows.store.database import prepare, sqlite_uri
from imm_flows.store.records import json_digest


@dataclass(frozen=True)
class Workspace:
    home: Path

    @classmethod
    def current(cls) -> Workspace:
        return cls(Path(os.environ.get("IMM_HOME") or user_data_path("imm")).expanduser().resolve())

    @property
    def database(self) -> Path:
        return self.home / "mlflow.db"

    @property
    def artifacts(self) -> Path:
        return self.home / "artifacts"

    def folder(self, name: str) -> Path:
        try:
            if not (self.home / name).is_dir():
                self._make_home()
                (self.home / name).mkdir(exist_ok=True)
        except OSError as error:
            raise ImmError(f"Cannot use {self.home} as the workspace: {error.strerror}. Set IMM_HOME.") from error
        return self.home / name

    def _make_home(self) -> None:
        """A new workspace is private to its owner. One that is in use keeps the permissions that it was given."""
        self.home.mkdir(0o700, parents=True, exist_ok=True)
        if not any(self.home.iterdir()):
            with suppress(PermissionError):  # It is someone else's folder, such as a mounted volume.
                self.home.chmod(0o700)

    def lock(self, name: str) -> BaseFileLock:
        """A lock that the operating system releases when its process dies."""
        return FileLock(self.folder("locks") / f"{name}.lock")

    def flows(self, *, running: bool) -> list[Path]:
        """The markers of the flow runs that are under way, or of those whose process is gone."""
        return [
            marker
            for marker in self.folder("flows").glob("*-*-*-*-*")
            if self.is_held(f"flow-{marker.name}") == running
        ]

    def is_held(self, name: str) -> bool:
        try:
            with self.lock(name).acquire(blocking=False):
                return False
        except Timeout:
            return True

    def unfinished(self, key: str) -> Path:
        """Where the step with this key keeps its files and epoch checkpoints until it is stored."""
        return self.folder("unfinished") / key

    @cached_property
    def identity(self) -> str:
        """Tells this folder on this machine from others that use the same server, even if their names are alike."""
        token = self.folder("locks") / "identity"
        with self.lock("identity"):
            if not token.exists():
                token.write_text(secrets.token_hex())
            return json_digest([platform.node(), str(self.home), token.read_text()])[:16]

    def tracking_uri(self) -> str:
        """Return the embedded store's address, once the store is ready to use."""
        with self.lock("store"):
            prepare(self.database, self.artifacts)
        return sqlite_uri(self.database)


def download_folder() -> Path:
    """Where data sets go that IMM_DATA_DIR does not have. Workspaces share it."""
    return user_cache_path("imm") / "data"
