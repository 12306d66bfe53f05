"""The tutorials, command by command as their pages give them."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
from sklearn.datasets import load_digits

from imm import ImmError
from imm_flows.servers.process import Server, free_port
from tests.imm_flows.processes import imm_ui

TUTORIALS = Path(__file__).parents[2] / "docs" / "tutorials"
BLOCK = re.compile(r"(?:Save this as `([^`]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
SERVERS = ("imm ui", "mlflow models serve", "curl")


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["commands", "servers"])
def with_servers(request):
    """Servers are slow to start, and other tests start the same ones."""
    return request.param


@pytest.fixture
def follow(pipeline, cli, with_servers, monkeypatch):
    """Do what a page says, and return each command with what it printed."""
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    port, printed = free_port(), []

    def copied(pattern):
        return re.search(pattern, "\n".join(output for _, output in printed))[1]

    def run(line, running):
        line = line.replace("5001", str(port))
        if "RUN_ID" in line:
            line = line.replace("RUN_ID", copied(r"([0-9a-f]{32}) .* weight → mode · seed 0"))
        program, *arguments = shlex.split(line, comments=True)
        if line == "imm ui":
            with imm_ui() as addresses:
                return " ".join(addresses)
        if program == "mlflow":
            environment = {"MLFLOW_TRACKING_URI": shlex.split(copied("MLFLOW_TRACKING_URI=(.*)"))[0]}
            server = running.enter_context(Server("model", ["-m", program, *arguments], environment, port))
            return server.wait_until_healthy("/ping") or ""
        if program != "imm":
            return subprocess.run(line, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout
        if not line.endswith("# exits 1"):
            return cli(*arguments)
        with pytest.raises(ImmError) as refusal:
            cli(*arguments)
        return str(refusal.value)

    def page(name):
        with ExitStack() as running:
            for file, language, text in BLOCK.findall((TUTORIALS / name).read_text("utf-8")):
                assert bool(file) != (language == "sh"), "Each block is either a file to save or commands."
                if file:
                    Path(file).write_text(text, "utf-8")
                    continue
                for line in text.splitlines():
                    if with_servers or not line.startswith(SERVERS):
                        printed.append((line, run(line, running)))
                        print(f"$ {line}\n{printed[-1][1]}")
        return lambda start: [output for line, output in printed if line.startswith(start)]

    return page


def test_the_researchers_tutorial(follow, with_servers):
    outputs = follow("researcher.md")
    accuracy = pd.read_csv("first.csv").groupby("merge")["accuracy"].mean()
    assert accuracy["none"] < 0.5 and accuracy["auto"] > 0.9
    assert re.search(r"Cached: .*train", outputs("imm run ")[1])
    assert "Paired differences" in Path("report.html").read_text("utf-8")
    assert "α = 0.3, 0.7" in outputs("imm merge")[0]
    assert "bit for bit" in outputs("imm verify")[0]
    assert outputs("imm ui") == ["MLflow: Prefect: first"] * with_servers


def test_the_engineers_tutorial(follow, with_servers):
    outputs = follow("engineer.md")
    first, second, swapped, mended = outputs("imm update")
    assert all("Safe to delete" in one for one in (first, second, mended))
    assert re.search(r"New classes: 7 .* 8 .* 9", second)
    assert "rejected" in swapped and re.search(r"\b3\b", swapped) and re.search(r"\b4\b", swapped)
    truth = load_digits(as_frame=True).frame.sample(frac=1, random_state=0)["target"][1790:].astype(str)
    answers = [line.split("\t")[1] for line in outputs("imm predict")[0].splitlines()]
    assert (truth == answers).sum() >= 6
    if with_servers:
        assert [one["prediction"] for one in json.loads(outputs("curl")[0])["predictions"]] == answers
    assert Path("digits.onnx").exists()
    assert "week2.csv" in outputs("imm merge")[0]
