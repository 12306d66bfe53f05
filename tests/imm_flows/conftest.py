import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from ruamel.yaml import YAML

from imm_flows.cli import imm
from imm_flows.servers.embedded import prefect_server
from imm_flows.store.workspace import Workspace


@pytest.fixture(scope="session")
def blank_home(tmp_path_factory):
    """A workspace to copy, since creating a store takes seconds."""
    home = tmp_path_factory.mktemp("blank")
    Workspace(home).tracking_uri()
    return home


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory):
    """One real Prefect server for all tests that do not test its starting and stopping."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IMM_HOME", str(tmp_path_factory.mktemp("prefect")))
        starting = prefect_server(scheduling=True)
        server = starting.__enter__()
    yield f"{server.url}/api"
    APILogWorker.drain_all()
    EventsWorker.drain_all()
    starting.__exit__(None, None, None)


@pytest.fixture
def home(tmp_path, blank_home, monkeypatch):
    home = shutil.copytree(blank_home, tmp_path / "a 100% wörkspace?")
    monkeypatch.setenv("IMM_HOME", str(home))
    monkeypatch.chdir(tmp_path)
    return home


@pytest.fixture
def pipeline(home, prefect_url, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    return home


@pytest.fixture
def cli():
    """Run a command in this process, and return what it printed."""

    def invoke(*arguments):
        done = CliRunner().invoke(imm, list(map(str, arguments)), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    return invoke


def blobs(classes, count=40, seed=0):
    """A table in which each class is a well-separated blob."""
    labels = np.repeat(list(classes), count)
    centres = np.array([np.random.default_rng(list(label.encode())).normal(size=6) for label in labels])
    features = 3 * centres + np.random.default_rng(seed).normal(size=centres.shape)
    return pd.DataFrame(features).add_prefix("x").assign(label=labels)


@pytest.fixture
def write_table(tmp_path):
    def write(name="table.csv", classes="abcd", count=40, seed=0):
        blobs(classes, count, seed).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return write


@pytest.fixture
def write_study(tmp_path, write_table):
    """Write a study of two small tasks, with any top-level key replaced."""
    write_table()

    def write(file="study.yaml", **changes):
        study = {
            "tasks": {"source": "table.csv", "split": 2},
            "model": {"name": "mlp", "options": {"hidden": [16]}},
            "training": {"epochs": 4, "batch_size": 16, "learning_rate": 0.02},
            "learners": ["weight"],
            "merges": ["mode"],
        }
        YAML().dump(study | changes, Path(tmp_path / file))
        return str(tmp_path / file)

    return write


@pytest.fixture
def browser():
    """Opens a tab of headless Chromium. It runs an event loop in this thread, so flows come before it."""
    from playwright.sync_api import expect, sync_playwright

    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

    @contextmanager
    def tab(width):
        with sync_playwright() as playwright:
            launched = playwright.chromium.launch(executable_path=chromium, args=quiet)
            page = launched.new_page(viewport={"width": width, "height": 900})
            page.set_default_timeout(60_000)
            expect.set_options(timeout=60_000)
            yield page

    return tab
