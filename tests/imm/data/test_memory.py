import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from imm.data.memory import as_frame, read_examples
from imm.data.options import Options, ReadOptions
from imm.data.unlabelled import frame_inputs
from imm.errors import ImmError
from tests.imm.data.samples import everything, write_folder


def test_an_array_and_a_frame_agree_and_a_later_batch_keeps_the_width():
    values, labels = np.random.default_rng(0).normal(size=(40, 2)), np.arange(40) % 2
    first = read_examples(values, labels)
    same = read_examples(pd.DataFrame(values[::-1], columns=["x0", "x1"]), torch.tensor(labels[::-1].copy()))
    assert (first.task.classes, first.task.train.digest) == (("0", "1"), same.task.train.digest)
    later = read_examples(
        values + 1, ["CAT"] * 40, Options(preprocessing=first.preprocessing), ReadOptions(classes=["cat"])
    )
    assert later.task.classes == ("cat",)
    assert everything(later.task.train)[0].shape[1:] == first.preprocessing.shape


def test_images_and_their_paths_agree(tmp_path):
    paths = sorted(map(str, write_folder(tmp_path, {"a": 1, "b": 1}).glob("*/*")))
    for inputs in (paths, [Image.open(path) for path in paths]):
        task, preprocessing, _ = read_examples(inputs, ["a", "b"])
        served = frame_inputs(as_frame(paths, preprocessing), preprocessing)
        assert torch.equal(everything(task.train)[0], served[task.train.labels])


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        ([[1], [2]], ["a"], "one label for each"),
        ([[1], [2]], ["a", None], "row 2: the label is missing"),
        ([], [], "Expected"),
        ("one text", ["a"], "not a single one"),
        (np.zeros((2, 3, 8, 8)), ["a", "b"], "PIL images"),
    ],
)
def test_bad_input_is_named(inputs, labels, message):
    with pytest.raises(ImmError, match=message):
        read_examples(inputs, labels)
