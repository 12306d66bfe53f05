"""The workspace's SQLite tracking store: creating it, and keeping it usable after a move or an upgrade of MLflow."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

from imm.errors import ImmError
from imm_flows.display import console
from imm_flows.environment import own_settings
from imm_flows.store.records import FORMAT_TAG, FORMAT_VERSION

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
    CREATE INDEX IF NOT EXISTS imm_tags ON tags (key, value);
    CREATE INDEX IF NOT EXISTS imm_runs ON runs (status, start_time);
"""


def sqlite_uri(file: Path, driver: str = "sqlite") -> str:
    return f"{driver}:///{quote(str(file))}"


def prepare(file: Path, artifacts: Path) -> None:
    """Make the store ready for the installed MLflow. The caller holds the workspace's lock on it."""
    # Importing MLflow sets its log level, so that comes before our own settings.
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    try:
        if not file.exists():
            # An interrupted creation leaves a file that never opens, so it gets its name last.
            with own_settings(), _draft_of(file) as draft:
                with _unsynced(draft):
                    SqlAlchemyStore(sqlite_uri(draft), artifacts.as_uri()).engine.dispose()
                with closing(sqlite3.connect(draft)) as database:
                    database.executescript(_INDEXES)
                draft.replace(file)
        with closing(sqlite3.connect(file, timeout=60)) as database:
            (schema,) = database.execute("SELECT version_num FROM alembic_version").fetchone()
            if schema not in _schemas():
                raise ImmError(f"A newer MLflow than {version('mlflow')} wrote {file}. Upgrade imm and MLflow.")
            if database.execute("PRAGMA user_version").fetchone()[0] < FORMAT_VERSION:
                _back_up_older_format(database, file)
            if schema != _schemas()[0]:
                _upgrade(database, file, file.with_name(f"mlflow-{schema}.backup.db"))
            _follow_move(database, artifacts)
    except sqlite3.Error as error:
        raise ImmError(f"Cannot open the tracking store {file}: {error}.") from error


@cache
def _schemas() -> list[str]:
    """The versions of the schema that the installed MLflow knows, its own first."""
    from alembic.script import ScriptDirectory

    return [one.revision for one in ScriptDirectory(str(files("mlflow.store.db_migrations"))).walk_revisions()]


@contextmanager
def _draft_of(file: Path) -> Iterator[Path]:
    """A name for work in progress. What a killed process left under it is removed first."""

    def clear() -> None:
        for leftover in file.parent.glob(f"{file.name}.new*"):
            leftover.unlink()

    clear()
    try:
        yield file.with_name(f"{file.name}.new")
    finally:
        clear()


@contextmanager
def _unsynced(draft: Path) -> Iterator[None]:
    """MLflow makes its tables in hundreds of commits, which need not each wait for the disk. The next one syncs all."""
    from sqlalchemy import Pool, event

    def hurry(connection: object, _: object) -> None:
        if isinstance(connection, sqlite3.Connection):
            _, _, file = connection.execute("PRAGMA database_list").fetchone()
            if Path(file) == draft.resolve():
                connection.execute("PRAGMA synchronous = OFF")

    event.listen(Pool, "connect", hurry)
    try:
        yield
    finally:
        event.remove(Pool, "connect", hurry)


def _back_up_older_format(database: sqlite3.Connection, file: Path) -> None:
    """Older runs' artifacts are never changed, so this copy is all that it takes to go back to an older imm."""
    query = "SELECT max(CAST(value AS INTEGER)) FROM tags WHERE key = ?"
    if (stored := database.execute(query, [FORMAT_TAG]).fetchone()[0] or FORMAT_VERSION) < FORMAT_VERSION:
        _back_up(database, file, backup := file.with_name(f"mlflow-format-{stored}.backup.db"))
        console.print(f"An older imm wrote this workspace. Its store's backup is {backup}.", soft_wrap=True)
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _back_up(database: sqlite3.Connection, file: Path, backup: Path) -> None:
    with _draft_of(file) as draft:
        with closing(sqlite3.connect(draft)) as copy:
            database.backup(copy)
        draft.replace(backup)


def _upgrade(database: sqlite3.Connection, file: Path, backup: Path) -> None:
    """MLflow's migrations are not atomic, so they run on a copy, which is then written back in one transaction."""
    from mlflow.db import upgrade
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    # The lock lasts until the connection closes, so nobody writes anything that the copy would miss.
    database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
    _back_up(database, file, backup)
    with _draft_of(file) as draft, own_settings(), closing(sqlite3.connect(draft)) as copy:
        database.backup(copy)
        try:
            upgrade.main([sqlite_uri(draft)], standalone_mode=False)
        except (MlflowException, SQLAlchemyError) as error:
            cause = str(error).partition("\n")[0]
            raise ImmError(f"MLflow could not upgrade {file}, which is unchanged: {cause}") from error
        copy.executescript(_INDEXES)
        copy.backup(database)
    console.print(
        f"Upgraded the tracking store for MLflow {version('mlflow')}. Its backup is {backup}.", soft_wrap=True
    )


def _follow_move(database: sqlite3.Connection, artifacts: Path) -> None:
    """Point a moved or copied workspace at its own artifacts. The default experiment says where it was."""
    with database:
        query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
        old, new = database.execute(query).fetchone()[0].removesuffix("0"), artifacts.as_uri() + "/"
        for table, column in _ADDRESSES if old != new else ():
            database.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column}, 1, length(:old)) = :old",
                {"old": old, "new": new},
            )
