"""A project of each kind, as an application meets it: by command, registered, over HTTP and exported."""

import base64
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from mlflow.models.utils import _enforce_schema
from mlflow.pyfunc import scoring_server
from mlflow.types import ColSpec, Schema
from PIL import Image
from safetensors.torch import load_file

from imm.exporting.graph import TOLERANCE
from imm_flows import load_model, update_project, verify
from imm_flows.cli import imm
from tests.imm.data.samples import customers, messages, write_encoder
from tests.imm_flows.conftest import blobs
from tests.imm_flows.projects.conftest import champion_folder, write_colours

PAGE = Path(__file__).parents[3] / "docs" / "shipping.md"
_, WITHOUT_IMM, RESTORING = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
KINDS = ["table", "text", "image"]


@pytest.fixture
def learn(pipeline, write_project, tmp_path):
    """Make a project of a kind. Returns its file, and the labels of the new examples that are in examples.csv."""

    def make(kind):
        if kind == "image":
            write_colours(tmp_path / "inbox/week")
            noise = np.random.default_rng(1).integers(0, 50, (2, 9, 14, 3))
            for name, pixels in zip(("red", "blue"), noise + [[[(200, 0, 0)]], [[(0, 0, 200)]]], strict=True):
                Image.fromarray(pixels.astype("uint8")).save(f"{name}.png")
            examples = pd.DataFrame({"image": ["red.png", "blue.png"], "label": ["red", "blue"]})
            project = write_project(model={"name": "cnn", "options": {"width": 4, "hidden": 8}}, image_size=8)
        elif kind == "text":
            messages(["card", "parcel"], 40).to_csv("inbox/week.csv", index=False)
            examples = messages(["card", "parcel"], 2, seed=1)
            project = write_project(model=write_encoder(tmp_path / "encoder"), method="frozen")
        else:
            customers(200).to_csv("inbox/week.csv", index=False)
            examples = customers(6, seed=1)
            examples.loc[0, "town"], examples.loc[1, "town"], examples.loc[2, "visits"] = "Atlantis", None, None
            project = write_project()
        update_project(project)
        examples.drop(columns="label").to_csv("examples.csv", index=False)
        return project, examples["label"].tolist()

    return make


def served_rows():
    rows = pd.read_csv("examples.csv")
    if "image" in rows:
        return rows.map(lambda path: base64.b64encode(Path(path).read_bytes()).decode())
    return rows.rename(columns=str.upper)


def requests_of(rows):
    """Each body that the scoring server takes, with its content type."""
    records = json.loads(rows.to_json(orient="records", double_precision=15))
    columns = {name: [record[name] for record in records] for name in rows}
    bodies = [
        {"dataframe_records": records},
        {"dataframe_split": {"columns": list(rows), "data": [list(record.values()) for record in records]}},
        {"instances": records},
        {"inputs": records},
        {"inputs": columns},
    ]
    if len(columns) == 1:
        bodies += [{key: rows.iloc[:, 0].tolist()} for key in ("inputs", "instances")]
    yield from ((json.dumps(body), "application/json") for body in bodies)
    yield rows.to_csv(index=False), "text/csv"
    yield rows.to_parquet(), scoring_server.CONTENT_TYPE_PARQUET


def assert_same(found, expected):
    pd.testing.assert_frame_equal(pd.DataFrame(found), expected, check_dtype=False, rtol=TOLERANCE, atol=TOLERANCE)


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_to_ask_gives_the_same_answers(kind, learn, cli):
    project, labels = learn(kind)
    model, rows = mlflow.pyfunc.load_model(champion_folder()), served_rows()
    answers = model.predict(rows)
    assert list(answers) == model.metadata.get_output_schema().input_names()
    assert answers["prediction"].tolist() == labels
    for body, content_type in requests_of(rows):
        reply = scoring_server.invocations(body, content_type, model, model.metadata.get_input_schema())
        assert_same(json.loads(reply.response)["predictions"], answers)

    cli("predict", project, "examples.csv", "--top", 2, "--probabilities", "--csv", "out.csv")
    ranked = model.predict(rows, params={"top": 2, "probabilities": True})
    assert "prediction_2" in ranked and f"probability of {labels[0]}" in ranked
    assert_same(pd.read_csv("out.csv").drop(columns="input"), ranked)

    cli("export", project, "model.onnx")
    forbidden = "import sys; sys.modules.update(imm=None, torch=None, transformers=None)\n"
    program = f"{forbidden}{WITHOUT_IMM}predict(pd.read_csv('examples.csv')).to_csv('onnx.csv', index=False)"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert_same(pd.read_csv("onnx.csv"), answers.drop(columns="novel"))
    assert b"site-packages" not in Path("model.onnx").read_bytes()

    cli("export", project, "model.safetensors")
    exec(RESTORING, names := {})
    whole = load_model(project).model.state_dict()
    torch.testing.assert_close(names["model"].state_dict(), whole, rtol=0, atol=0)
    assert load_file("model.safetensors").keys() == whole.keys()


def test_novelty_is_printed_and_is_a_batch_s_drift_and_versions_hold_only_what_they_need(pipeline, write_project, cli):
    pd.concat([blobs("ab", 60), blobs("c", 1)]).to_csv("inbox/1.csv", index=False)
    update_project(project := write_project(method="frozen"))
    first = Path(champion_folder(), "data/imm")
    model = mlflow.pyfunc.load_model(first.parents[1])
    assert model.metadata.metadata["classes"] == ["a", "b"]
    head = load_file(first / "head.safetensors")
    assert len(head["readout/novelty.means"]) == 2 and not head["readout/head.weight"][2].any()
    assert {name.partition("/")[0] for file in first.glob("*.safetensors") for name in load_file(file)} == {
        "mean",
        "readout",
    }

    (batch := pd.concat([blobs("ab", 30, seed=1), blobs("z", 40, seed=2)])).to_csv("inbox/2.csv", index=False)
    novel = model.predict(batch)["novel"].to_numpy()
    assert novel[:60].mean() < 0.2 and novel[60:].mean() > 0.9
    lines = [
        line.split("\t") for line in cli("predict", project, "inbox/2.csv", "--probabilities", "--novelty").splitlines()
    ]
    assert [line[6] == "novel" for line in lines] == novel.tolist() and lines[0][1:5:2] == ["a", "b"]
    assert cli("predict", project, "inbox/2.csv").splitlines()[0].split("\t") == lines[0][:3]
    [outcome] = update_project(project)[-1:]
    assert verify(outcome.standing.run_id).recomputed
    assert f"{100 * novel.mean():.1f}%" in cli("status", project)
    for name, copies in {"backbone": 1, "features": 1, "head": 2}.items():
        files = [file.stat().st_ino for file in pipeline.rglob(f"{name}.safetensors")]
        assert (len(files), len(set(files))) == (2, copies)

    refused = CliRunner().invoke(imm, ["export", project, "model.pkl"])
    assert refused.exit_code == 2 and "must end in" in refused.output


def test_mlflow_would_spoil_a_table_s_rows_if_the_signature_named_its_columns():
    schema = Schema([ColSpec("double", "age", required=False), ColSpec("string", "town")])
    assert list(_enforce_schema(pd.DataFrame({"AGE": [30.0], "town": ["Ely"]}), schema)) == ["town"]
    with pytest.raises(mlflow.MlflowException, match="int64 to float64"):
        _enforce_schema(pd.DataFrame({"age": [30], "town": ["Ely"]}), schema)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_mlflow_s_own_server_answers_each_form_of_request(kind, learn):
    learn(kind)
    folder, rows = champion_folder(), served_rows()
    answers = mlflow.pyfunc.load_model(folder, model_config={"runtime": "torch"}).predict(rows)
    described = Path(folder, "MLmodel")
    described.write_text(described.read_text().replace("runtime: torch", "runtime: onnx"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "models",
        "serve",
        "-m",
        folder,
        "--env-manager",
        "local",
        "-p",
        str(port),
    ]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (
        Path("server.log").open("w") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300) as client,
    ):
        server = subprocess.Popen(command, env=os.environ | {"PATH": path}, stderr=log, start_new_session=True)
        try:
            while "Application startup complete" not in Path("server.log").read_text():
                assert server.poll() is None, Path("server.log").read_text()
                time.sleep(0.5)
            time.sleep(1)
            for body, content_type in requests_of(rows):
                reply = client.post("/invocations", content=body, headers={"Content-Type": content_type})
                assert_same(reply.raise_for_status().json()["predictions"], answers)
            refused = client.post("/invocations", json={"dataframe_records": [{"other": 1}]})
            assert refused.status_code == 400
        finally:
            os.killpg(server.pid, 15)
            server.wait()
    assert "served by torch" not in Path("server.log").read_text()
