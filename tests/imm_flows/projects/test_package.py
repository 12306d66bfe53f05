import json
import subprocess
import sys

import mlflow.pyfunc
import pytest
from mlflow.pyfunc import scoring_server

from imm_flows import update_project, verify
from imm_flows.projects import bundle
from tests.imm_flows.conftest import blobs
from tests.imm_flows.projects.conftest import champion_folder, write_colours

NET = """
import imm.seeds
from torch import nn
from sizes import WIDTH

def make():
    assert imm.Posterior and imm.seeds.seeded
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.Tanh(), nn.Conv2d(4, WIDTH, 4), nn.Flatten(), nn.Linear(WIDTH, 2))
"""
# There seems to be a GPU, so a model that did not keep to the CPU would fail.
SERVICE = """
import sys
import mlflow.pyfunc, pandas, torch
torch.cuda.is_available = lambda: True
model = mlflow.pyfunc.load_model(sys.argv[1])
print(model.predict(pandas.DataFrame({"image": [open(sys.argv[2], "rb").read()]}))["prediction"][0])
print("imm" in sys.modules)
"""


def test_the_registered_model_uses_only_its_own_code_and_no_pickle(pipeline, write_project, tmp_path):
    (tmp_path / "sizes.py").write_text("from imm.errors import ImmError\nWIDTH = 8\n")
    (tmp_path / "net (1).py").write_text(NET)
    write_colours(tmp_path / "inbox/week")
    (tmp_path / "inbox/week/none this week").mkdir()
    [outcome] = update_project(write_project(model="net (1).py:make", device="cpu"))
    for file in ("net (1).py", "sizes.py"):
        (tmp_path / file).unlink()
    assert verify(outcome.standing.run_id).recomputed
    command = [sys.executable, "-P", "-c", SERVICE, champion_folder(), "inbox/week/blue/0.png"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["blue", "False"], done.stderr
    assert not list(tmp_path.glob("download-1/**/*.p[kt]*"))


def test_a_served_table_takes_rows_in_any_form_and_letter_case(pipeline, write_project, write_table):
    write_table("inbox/1.csv", "ab")
    update_project(write_project())
    model = mlflow.pyfunc.load_model(champion_folder())
    rows = blobs("ab", 3, seed=1).sample(frac=1, random_state=0).rename(columns=str.upper)
    labels = rows.pop("LABEL")
    assert model.predict(rows)["prediction"].to_dict() == labels.to_dict()
    records = rows.to_dict("records")
    assert model.predict(records[0])["prediction"].tolist() == [labels.iloc[0]]
    for request in ({"dataframe_records": records}, {"instances": records}, {"inputs": rows.to_dict("list")}):
        reply = scoring_server.invocations(json.dumps(request), "application/json", model, None).response
        assert [one["prediction"] for one in json.loads(reply)["predictions"]] == labels.tolist()


def test_each_release_has_its_own_name_and_always_the_same_bytes(tmp_path, monkeypatch):
    release = tmp_path / "imm"
    release.mkdir()
    monkeypatch.setattr(bundle, "_ROOT", release)
    (release / "__init__.py").write_text("from imm.answer import ANSWER\n")
    names = []
    for archive, answer in (("a.zip", 1), ("b.zip", 2), ("c.zip", 1)):
        (release / "answer.py").write_text(f"ANSWER = {answer}\n")
        names.append(bundle.private_name())
        bundle.write_library(tmp_path / archive, names[-1])
        monkeypatch.syspath_prepend(tmp_path / archive)
    assert (tmp_path / "a.zip").read_bytes() == (tmp_path / "c.zip").read_bytes()
    assert [__import__(name).ANSWER for name in names] == [1, 2, 1]


@pytest.mark.parametrize("code", ["import immutables", "from .imm import x", "x = 'imm.model'  # imm"])
def test_other_code_is_copied_as_it_is(code, tmp_path):
    (tmp_path / "code.py").write_text(code)
    assert bundle.importing("imm_1", tmp_path / "code.py") == code.encode()
