import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from imm_flows.servers.prefect_database import create_prefect_database
from imm_flows.store.database import sqlite_uri


def contents(file):
    """A table's constraints come in any order."""
    with closing(sqlite3.connect(file)) as database:
        return sorted(line.strip(" ,\t") for statement in database.iterdump() for line in statement.splitlines())


@pytest.mark.slow
def test_it_is_the_database_that_prefect_itself_would_create(tmp_path):
    ours, own = tmp_path / "a 100% file?.db", tmp_path / "own.db"
    create_prefect_database(sqlite_uri(ours, "sqlite+aiosqlite"))
    upgrade = (
        "import asyncio, prefect.server.database as own; asyncio.run(own.provide_database_interface().create_db())"
    )
    address = {"PREFECT_SERVER_DATABASE_CONNECTION_URL": sqlite_uri(own, "sqlite+aiosqlite")}
    subprocess.run([sys.executable, "-P", "-c", upgrade], env=os.environ | address, check=True)
    assert contents(ours) == contents(own) != []
