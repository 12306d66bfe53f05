import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from mlflow import MlflowClient

from imm import ImmError
from imm_flows import run_study, update_project, verify
from imm_flows.servers.process import Server, free_port

LAUNCHER = Path(__file__).parents[3] / "mlflow" / "server.sh"


@pytest.fixture
def postgres():
    installed = os.pathsep.join([os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))])
    if (control := shutil.which("pg_ctl", path=installed)) is None:
        pytest.skip("PostgreSQL is not installed")
    # PostgreSQL refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def pg_ctl(*arguments):
            subprocess.run([control, "-D", f"{folder}/data", "-s", *arguments], check=True, user=user, cwd=folder)

        port = free_port()
        pg_ctl("init", "-o", "--username imm --auth trust --encoding UTF8 --no-sync")
        pg_ctl("start", "-l", f"{folder}/log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}")
        yield f"postgresql+psycopg2://imm@127.0.0.1:{port}/postgres"
        pg_ctl("stop", "-m", "immediate")


def test_a_merge_made_on_the_team_server_verifies_from_an_empty_home(
    postgres, pipeline, write_study, tmp_path, monkeypatch
):
    port, artifacts = free_port(), tmp_path / "served"
    environment = {
        "MLFLOW_BACKEND_STORE_URI": postgres,
        "WORKERS": "1",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    launch = ["-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])", str(LAUNCHER), str(artifacts), str(port)]
    with Server("MLflow", launch, environment, port) as server:
        server.wait_until_healthy("/health")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
        run_id = run_study(write_study())["run_id"][0]
        (tmp_path / "inbox").mkdir()
        (tmp_path / "project.yaml").write_text("name: blobs\ninbox: inbox\nsettle_seconds: 0")
        shutil.copy(tmp_path / "table.csv", tmp_path / "inbox")
        assert update_project("project.yaml")[0].standing.state == "absorbed"

        monkeypatch.setenv("IMM_HOME", str(tmp_path / "empty"))
        assert run_study(write_study()).attrs["computed"] == {}
        (tmp_path / "table.csv").unlink()
        assert verify(run_id).recomputed == 1
        assert verify(MlflowClient().get_model_version_by_alias("blobs", "champion").tags["update"]).recomputed
        for file in artifacts.rglob("*.safetensors"):
            file.write_bytes(file.read_bytes()[:-1] + b"?")
        with pytest.raises(ImmError, match="damaged"):
            verify(run_id)
    with pytest.raises(ImmError, match="does not answer"):
        verify(run_id)


def test_the_launcher_stays_on_loopback_without_authentication():
    environment = {"PATH": os.environ["PATH"], "MLFLOW_BACKEND_STORE_URI": "unused", "LISTEN_ON": "127.0.0.2"}
    done = subprocess.run([LAUNCHER, "unused"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "without authentication" in done.stderr
