"""mlflow/server.sh as a team runs it: on PostgreSQL, with authentication, and with artifacts in an S3 bucket."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests
from mlflow import MlflowClient

from imm import ImmError
from imm_flows import run_study, update_project, verify
from imm_flows.servers.process import Server, free_port
from imm_flows.store.store import UnreachableError
from imm_flows.store.workspace import Workspace
from tests.imm_flows.processes import eventually

LAUNCHER = Path(__file__).parents[3] / "mlflow" / "server.sh"
PASSWORD = "only-for-this-test"


def started(name, command, environment, port):
    launch = ["-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])", *map(str, command)]
    return Server(name, launch, environment, port)


@pytest.fixture
def s3(monkeypatch):
    """The environment that reaches a SeaweedFS server, and the bucket `imm` in it."""
    if (weed := shutil.which("weed")) is None:
        pytest.skip("SeaweedFS is not installed: `weed` is not on PATH")
    boto3 = pytest.importorskip("boto3")
    from botocore.exceptions import BotoCoreError, ClientError

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    # Each part listens on two ports. Unix sockets need a short path, so this is not in pytest's folder.
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    with tempfile.TemporaryDirectory() as folder:
        user = {"name": "imm", "credentials": [{"accessKey": "imm", "secretKey": PASSWORD}], "actions": ["Admin"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        options = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": folder, "master.telemetry": "false"}
        options |= {"master.peers": "none", "master.volumeSizeLimitMB": 64, "volume.max": 30, "s3.port.iceberg": 0}
        options |= {"s3.config": f"{folder}/s3.json"}
        options |= {f"{part}.localSocket": f"{folder}/{part}.sock" for part in ("filer", "s3")}
        command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        with started("SeaweedFS", command, {}, ports["s3.port"]) as server:
            server.wait_until_healthy("/healthz")
            keys = {"aws_access_key_id": "imm", "aws_secret_access_key": PASSWORD}
            bucket = boto3.resource("s3", "us-east-1", endpoint_url=server.url, **keys).Bucket("imm")

            def create():
                with suppress(BotoCoreError, ClientError):
                    return bucket.create()

            eventually(create)
            environment = {"MLFLOW_S3_ENDPOINT_URL": server.url, "AWS_DEFAULT_REGION": "us-east-1"}
            yield environment | {name.upper(): key for name, key in keys.items()}, bucket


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


@contextmanager
def team_server(database, artifacts, environment):
    port, path = free_port(), os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = environment | {"MLFLOW_BACKEND_STORE_URI": database, "WORKERS": "1", "PATH": path}
    with started("MLflow", [LAUNCHER, artifacts, port], environment, port) as server:
        server.wait_until_healthy("/health")
        yield server.url


@pytest.fixture
def administrator(postgres, pipeline, tmp_path, monkeypatch):
    """Of a server with authentication, whose users are ada and bo."""
    pytest.importorskip("flask_wtf", reason="mlflow[auth] is not installed")
    environment = {"MLFLOW_AUTH_CONFIG_PATH": str(LAUNCHER.with_name("auth.ini"))}
    environment |= {"MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD, "MLFLOW_FLASK_SERVER_SECRET_KEY": PASSWORD}
    with team_server(postgres, tmp_path / "served", environment) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)

        def post(path, **fields):
            requests.post(f"{url}/api/{path}", json=fields, auth=("admin", PASSWORD)).raise_for_status()

        for name in ("ada", "bo"):
            post("2.0/mlflow/users/create", username=name, password=PASSWORD)
        yield post


def test_two_users_share_steps_and_a_project_and_a_refusal_is_named(
    administrator, write_study, write_table, tmp_path, monkeypatch
):
    def sign_in(name, password=PASSWORD):
        monkeypatch.setenv("IMM_HOME", str(tmp_path / name))
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", name)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password)

    sign_in("ada")
    run_id = run_study(write_study())["run_id"][0]
    (tmp_path / "inbox").mkdir()
    (tmp_path / "project.yaml").write_text("name: blobs\ninbox: inbox\nsettle_seconds: 0")
    write_table("inbox/1.csv", "ab")
    update_project("project.yaml")

    sign_in("bo")
    computed = run_study(write_study(alpha=0.3)).attrs["computed"]
    assert "merge" in computed and "train" not in computed
    write_table("inbox/2.csv", "cd")
    update_project("project.yaml")
    champion = MlflowClient().get_model_version_by_alias("blobs", "champion")
    assert champion.version == "2" and verify(champion.tags["update"]).recomputed
    assert verify(run_id).recomputed == 1

    steps = MlflowClient().get_experiment_by_name("imm-steps").experiment_id
    denial = {"username": "bo", "resource_type": "experiment", "resource_id": steps, "permission": "DENY"}
    administrator("3.0/mlflow/users/permissions/grant", **denial)
    with pytest.raises(ImmError, match="refused: your user lacks permission") as refusal:
        run_study(write_study(alpha=0.4))
    assert not isinstance(refusal.value, UnreachableError)
    sign_in("bo", "a mistyped password")
    with pytest.raises(ImmError, match="refused: it does not accept your sign-in"):
        verify(run_id)


def test_artifacts_in_a_bucket_verify_from_an_empty_home(s3, pipeline, write_study, tmp_path, monkeypatch):
    environment, bucket = s3
    with team_server(Workspace(pipeline).tracking_uri(), "s3://imm/artifacts", environment) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        run_id = run_study(write_study())["run_id"][0]
        monkeypatch.setenv("IMM_HOME", str(tmp_path / "empty"))
        assert run_study(write_study()).attrs["computed"] == {}
        (tmp_path / "table.csv").unlink()
        assert verify(run_id).recomputed == 1
        for stored in bucket.objects.all():
            if stored.key.endswith(".safetensors"):
                stored.put(Body=b"?")
        with pytest.raises(ImmError, match="damaged"):
            verify(run_id)
    with pytest.raises(ImmError, match="does not answer"):
        verify(run_id)


def test_the_launcher_stays_on_loopback_without_authentication():
    environment = {"PATH": os.environ["PATH"], "MLFLOW_BACKEND_STORE_URI": "unused", "LISTEN_ON": "127.0.0.2"}
    done = subprocess.run([LAUNCHER, "unused"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "without authentication" in done.stderr
