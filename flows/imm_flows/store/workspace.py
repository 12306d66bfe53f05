"""The folder that holds the embedded tracking store, its artifacts and Prefect's state."""

import os
import platform
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from filelock import BaseFileLock, FileLock, Timeout
from platformdirs import user_cache_path, user_data_path

from imm.errors import ImmError
from imm_flows.store.records import json_digest

# Every place where MLflow keeps an artifact's absolute address.
_ADDRESSES = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
# Without these, finding a step by its key or the newest results reads every run.
_INDEXES = """
    CREATE INDEX imm_tags ON tags (key, value);
    CREATE INDEX imm_runs ON runs (status, start_time);
"""


@dataclass(frozen=True)
class Workspace:
    home: Path

    @classmethod
    def current(cls) -> "Workspace":
        return cls(Path(os.environ.get("IMM_HOME") or user_data_path("imm")).expanduser().resolve())

    @property
    def database(self) -> Path:
        return self.home / "mlflow.db"

    @property
    def artifacts(self) -> Path:
        return self.home / "artifacts"

    def folder(self, name: str) -> Path:
        try:
            (self.home / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ImmError(f"Cannot use {self.home} as the workspace: {error.strerror}. Set IMM_HOME.") from error
        return self.home / name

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

    @property
    def identity(self) -> str:
        """Tells this folder on this machine from others that use the same server."""
        return json_digest([platform.node(), str(self.home)])[:16]

    def tracking_uri(self) -> str:
        """Return the embedded store's address, creating the store or following a move first."""
        with self.lock("store"):
            if not self.database.exists():
                self._create()
            self._follow_move()
        return _sqlite_uri(self.database)

    def _create(self) -> None:
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        # An interrupted creation leaves a file that never opens, so it gets its name last.
        for leftover in self.home.glob("mlflow.db.new*"):
            leftover.unlink()
        partial = self.home / "mlflow.db.new"
        SqlAlchemyStore(_sqlite_uri(partial), self.artifacts.as_uri()).engine.dispose()
        with closing(sqlite3.connect(partial)) as database:
            database.executescript(_INDEXES)
        partial.replace(self.database)

    def _follow_move(self) -> None:
        """Point a moved or copied workspace at its own artifacts. The default experiment says where it was."""
        try:
            with closing(sqlite3.connect(self.database, timeout=60)) as database, database:
                query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
                old = database.execute(query).fetchone()[0].removesuffix("0")
                new = self.artifacts.as_uri() + "/"
                for table, column in _ADDRESSES if old != new else ():
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column}, 1, length(:old)) = :old",
                        {"old": old, "new": new},
                    )
        except sqlite3.Error as error:
            raise ImmError(f"Cannot open the tracking store {self.database}: {error}.") from error


def download_folder() -> Path:
    """Where data sets go that IMM_DATA_DIR does not have. Workspaces share it."""
    return user_cache_path("imm") / "data"


def _sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"
