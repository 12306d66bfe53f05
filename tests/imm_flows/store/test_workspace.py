import lzma
import os
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from alembic.operations import Operations
from sqlalchemy.exc import SQLAlchemyError

from imm import ImmError
from imm_flows.store.store import Store
from imm_flows.store.workspace import Workspace
from tests.imm_flows.processes import query


def dump(file):
    with closing(sqlite3.connect(file)) as connection:
        return list(connection.iterdump())


@pytest.fixture
def old_store(tmp_path, monkeypatch):
    """What MLflow 3.1.4 wrote for one run with a parameter and a metric, and one registered model."""
    monkeypatch.setenv("IMM_HOME", str(tmp_path))
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as connection:
        script = lzma.decompress(Path(__file__).with_name("mlflow-3.1.4.sql.xz").read_bytes()).decode()
        connection.executescript(script)
    return tmp_path / "mlflow.db"


def test_an_older_mlflows_store_is_upgraded_whole_or_not_at_all(old_store, monkeypatch):
    before, create_table, created = dump(old_store), Operations.create_table, []

    def fail_part_way(*arguments, **options):
        if len(created) == 3:
            raise SQLAlchemyError("the disk is full")
        created.append(create_table(*arguments, **options))
        return created[-1]

    with monkeypatch.context() as patch, pytest.raises(ImmError, match="which is unchanged: the disk is full"):
        patch.setattr(Operations, "create_table", fail_part_way)
        Store()
    assert len(created) == 3 and dump(old_store) == before

    with Store() as store:
        version = store.client.get_model_version_by_alias("kept", "champion")
        run = store.client.get_run(version.run_id)
        assert (version.tags, run.data.params) == ({"batch": "week1"}, {"seed": "7"})
        assert [one.value for one in store.client.get_metric_history(version.run_id, "accuracy")] == [0.5, 0.75]
        assert run.info.artifact_uri.startswith(store.workspace.artifacts.as_uri())
        store.client.create_run(store.experiment("new"))
    (backup,) = set(old_store.parent.glob("mlflow*")) - {old_store}
    assert dump(backup) == before
    assert len(query(old_store, "SELECT 1 FROM sqlite_master WHERE name IN ('imm_tags', 'imm_runs')")) == 2


def test_a_newer_mlflows_store_is_refused(home):
    with closing(sqlite3.connect(home / "mlflow.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'later'")
    with pytest.raises(ImmError, match="A newer MLflow"):
        Store()


@pytest.mark.parametrize("exists", [False, True])
def test_a_new_workspace_is_private_until_its_owner_shares_it(tmp_path, exists):
    home, umask = tmp_path / "home", os.umask(0o022)
    try:
        if exists:
            home.mkdir()
        Workspace(home).folder("locks")
        assert stat.S_IMODE(home.stat().st_mode) == 0o700
        home.chmod(0o750)
        assert stat.S_IMODE(Workspace(home).folder("flows").stat().st_mode) == 0o755
        assert stat.S_IMODE(home.stat().st_mode) == 0o750
    finally:
        os.umask(umask)


def test_a_workspace_may_have_any_name(tmp_path, monkeypatch):
    monkeypatch.setenv("IMM_HOME", str(home := tmp_path / "Application Support 100%?"))
    with Store() as store:
        store.experiment("one")
    assert (home / "mlflow.db").stat().st_size and list(tmp_path.iterdir()) == [home]
