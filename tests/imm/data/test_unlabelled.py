import pandas as pd
import pytest
import torch
from PIL import Image

from imm.data.preprocessing import ImagePreprocessing, TablePreprocessing
from imm.data.sources import read_task
from imm.data.unlabelled import frame_inputs, image_inputs, read_inputs
from imm.errors import ImmError
from imm.evaluation.predictor import Predictor
from tests.imm.data.samples import everything, write_folder

TABLE = TablePreprocessing(("a", "b"), (1.0, 0.0), (2.0, 1.0))


def test_images_are_prepared_as_in_training(tmp_path):
    task, preprocessing = read_task(write_folder(tmp_path, {"c10": 1, "c2": 1}))
    expected = everything(task.train)[0][task.train.labels.argsort()]
    names, examples = read_inputs(tmp_path, preprocessing)
    assert names == ["c2/0.png", "c10/0.png"]
    assert torch.equal(everything(examples)[0], expected)
    first, second = (tmp_path / name for name in names)
    assert torch.equal(image_inputs([Image.open(first), second.read_bytes()], preprocessing), expected)
    names, examples = read_inputs(first, ImagePreprocessing((28, 28), 1))
    assert (names, everything(examples)[0].shape) == (["0.png"], (1, 1, 28, 28))
    with pytest.raises(ImmError, match="Image 1 is damaged"):
        image_inputs([b"text"], preprocessing)


@pytest.mark.parametrize("text", ["b,a\n\n7,5\n", "Title\nid;a;label;B\nx;5;;7\n"])
def test_a_table_needs_only_the_models_columns(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    names, examples = read_inputs(tmp_path / "t.csv", TABLE)
    assert (names, everything(examples)[0].tolist()) == (["row 3"], [[2, 7]])


def test_data_frames():
    assert frame_inputs(pd.DataFrame({"b": [7], "a": ["5"]}), TABLE).tolist() == [[2, 7]]
    with pytest.raises(ImmError, match="no column 'b'"):
        frame_inputs(pd.DataFrame({"a": [5]}), TABLE)


def test_answers_keep_the_frames_index():
    predictor = Predictor(torch.nn.PReLU(), TABLE, {0: "left", 1: "right"})
    frame = pd.DataFrame({"A": [9, 1], "B": [0, 5]}, index=["secret", "other"])
    assert predictor.predict(frame)["prediction"].to_dict() == {"secret": "left", "other": "right"}
    assert predictor.predict(frame[:0]).empty
    with pytest.raises(ImmError, match="row 1, column 'A'"):
        predictor.predict(frame.assign(A=[None, 1]))


def test_a_requests_text_is_never_opened_as_a_path(tmp_path):
    file = write_folder(tmp_path, {"a": 1}) / "a/0.png"
    with pytest.raises(ImmError, match="Image 1 is"):
        frame_inputs(pd.DataFrame({"image": [str(file)]}), ImagePreprocessing((8, 8)))


def test_the_wrong_kind_of_input(tmp_path):
    with pytest.raises(ImmError, match="takes table rows"):
        read_inputs(write_folder(tmp_path, {"a": 1}), TABLE)
    (tmp_path / "t.csv").write_text("a\n1\n")
    with pytest.raises(ImmError, match="no column 'image'"):
        read_inputs(tmp_path / "t.csv", ImagePreprocessing((8, 8)))
