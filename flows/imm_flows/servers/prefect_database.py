"""Creating the embedded Prefect server's database.

Prefect would run the same migrations through its asynchronous driver, whose 30,000 changes of thread take seconds.
"""

import warnings
from pathlib import Path

from alembic.runtime.environment import EnvironmentContext
from alembic.script import ScriptDirectory
from prefect.server.database.alembic_commands import alembic_config
from prefect.server.database.orm_models import AioSqliteORMConfiguration, Base
from sqlalchemy import NullPool, create_engine, make_url
from sqlalchemy.exc import SAWarning


def create_prefect_database(url: str) -> None:
    """One that exists is left for Prefect to upgrade."""
    address = make_url(url).set(drivername="sqlite")
    if Path(str(address.database)).exists():
        return
    scripts = ScriptDirectory.from_config(settings := alembic_config())
    scripts.version_locations = [str(AioSqliteORMConfiguration().versions_dir)]
    with (
        create_engine(address, poolclass=NullPool).connect() as connection,
        EnvironmentContext(settings, scripts, fn=lambda now, _: scripts._upgrade_revs("head", now)) as migrations,
        warnings.catch_warnings(action="ignore", category=SAWarning),
    ):
        # These are Prefect's own settings.
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        connection.exec_driver_sql("PRAGMA synchronous = NORMAL")
        connection.commit()
        migrations.configure(connection, target_metadata=Base.metadata, transaction_per_migration=True)
        migrations.run_migrations()
