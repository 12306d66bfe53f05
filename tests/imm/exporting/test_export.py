import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import imm
from imm.data.kind import Preprocessing
from imm.data.memory import read_examples
from imm.data.options import Options
from imm.data.preprocessing import TableEncoding, TablePreprocessing
from imm.data.unlabelled import frame_inputs
from imm.evaluation.predictor import Predictor
from imm.exporting.files import export_graph, export_weights
from imm.exporting.graph import Graph
from imm.exporting.rows import EncodedRows, Tokens
from imm.exporting.serving import MOST_ROWS, OnnxPredictor
from tests.imm.data.samples import customers, messages, write_encoder

PLAIN = TablePreprocessing(("a", "b"), (10.0, 0.0), (2.0, 1.0))
NAMES = {0: "left", 1: "right"}


@pytest.mark.parametrize("columns", [["spend", "visits", "joined", "town"], ["town"], ["joined"]])
def test_the_graph_encodes_a_table_as_training_did(columns):
    later = customers(300, seed=1).assign(
        town=lambda rows: rows["town"].replace("Ely", "Hull"), floor="upper", age=range(300)
    )
    later["spend"] += 1e6  # far enough for a second code
    encoding = TableEncoding.fit(customers(200)[columns]).extended(later[[*columns, "floor"]])
    rows = pd.concat([customers(500, seed=2), later], ignore_index=True)
    rows["joined"] = pd.date_range("1899-11-01", "2101-04-01", len(rows)).floor("min").where(rows["joined"].notna())
    rows.loc[:5, "joined"] = pd.to_datetime(
        ["1900-02-28", "1900-03-01", "2000-02-29", "2000-03-01", "1969-12-31", "1970-01-01"]
    )
    rows.loc[:2, "spend"], rows.loc[:2, "town"] = [np.inf, -1e300, np.nan], ["Leeds", " YORK", "n/a"]
    intake = EncodedRows(encoding)
    torch.testing.assert_close(intake(**intake.read(rows)), frame_inputs(rows, encoding))


def test_columns_beside_a_text_reach_the_model(tmp_path):
    rows = messages(["card", "parcel"], 30).drop(columns="label").join(customers(60))
    options = Options(encoder=write_encoder(tmp_path), plain_tables=False)
    preprocessing = read_examples(rows.drop(columns="label"), rows["label"], options).preprocessing
    intake = Tokens(preprocessing)
    assert list(intake.describe()) == ["texts", "numbers", "categories"]
    for frame in (rows, intake.made_up(5, np.random.default_rng(0))):
        torch.testing.assert_close(intake(**intake.read(frame)), frame_inputs(frame, preprocessing))


def test_a_program_scales_numbers_itself_and_answers_for_its_own_classes(tmp_path):
    model = nn.Linear(2, 3, bias=False)
    model.weight.data = torch.tensor([[1.0, 0], [5, 5], [0, 1]])
    files = export_graph(Predictor(model, PLAIN, {0: "a", 2: "c"}), tmp_path / "model.pt2")
    assert sorted(tmp_path.iterdir()) == files and json.loads(files[1].read_bytes())["classes"] == ["a", "c"]
    outputs = torch.export.load(files[0]).module()({"numbers": torch.tensor([[14.0, 2]]).double()})
    assert {name: one.tolist() for name, one in outputs.items()} == {"probabilities": [[0.5, 0.5]], "logits": [[2, 2]]}


class Branching(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else -inputs)


class OtherWhenTraced(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) + 0.01 * torch.compiler.is_exporting()


@pytest.mark.parametrize(
    ("layer", "message"), [(Branching, "cannot be made into a graph"), (OtherWhenTraced, "differ")]
)
def test_a_failed_export_leaves_earlier_files_as_they_were(layer, message, tmp_path):
    (file := tmp_path / "model.pt2").write_text("earlier")
    with pytest.raises(imm.ImmError, match=message):
        export_graph(Predictor(layer(2, 2), PLAIN, NAMES), file)
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "earlier"


def test_a_model_of_bare_tensors_needs_their_shape():
    predictor = Predictor(nn.Linear(3, 2), Preprocessing(), NAMES)
    graph = Graph(predictor, [3])
    assert graph.check(graph.program().module()) < 1e-6
    with pytest.raises(imm.ImmError, match="shapes"):
        Graph(predictor)


def test_small_requests_go_through_onnx_runtime_and_bad_ones_name_no_index():
    predictor, calls = Predictor(nn.Linear(2, 2), PLAIN, NAMES), []
    fast = OnnxPredictor.of(predictor)
    counted = replace(fast, runtime=lambda inputs: calls.append(len(inputs["numbers"])) or fast.runtime(inputs))
    rows = pd.DataFrame({"B": np.arange(MOST_ROWS + 1), "a": 9.5}).rename(lambda row: f"secret {row}")
    for count in (0, 1, MOST_ROWS, MOST_ROWS + 1):
        pd.testing.assert_frame_equal(counted.predict(rows[:count], 2), predictor.predict(rows[:count], 2))
    assert calls == [1, MOST_ROWS]
    with pytest.raises(imm.ImmError, match="row 1, column 'a'") as caught:
        counted.predict(rows[:1].assign(a="many"))
    assert caught.value.__context__ is None


def test_a_plain_export_is_the_network_s_own_state_dict(tmp_path):
    model, other = nn.Sequential(nn.Linear(2, 3)), nn.Sequential(nn.Linear(2, 5))
    file, _ = export_weights(imm.Posterior(model.state_dict(), classes="abc"), tmp_path / "model.safetensors")
    torch.testing.assert_close(load_file(file), dict(model.state_dict()))
    torch.testing.assert_close(imm.restore(other, imm.Posterior.load(file)).state_dict(), model.state_dict())
