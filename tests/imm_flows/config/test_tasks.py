import subprocess
import sys

import pytest
from pydantic import ValidationError

from imm.errors import ImmError
from imm_flows.config.tasks import Tasks
from tests.imm.data.samples import write_folder


@pytest.mark.parametrize(
    "values",
    [
        {"source": "mnist", "split": [[0, 1], ["cat"]], "order": [2, 1]},
        {"source": "mnist", "permutations": 2},
        {"source": "./mnist", "split": 2, "image_size": 64, "test_source": "own.py:make"},
        {"sources": ["a.csv", "b.csv"], "label": "species", "ignore": ["id"]},
    ],
)
def test_json_round_trip(values, tmp_path):
    tasks = Tasks.model_validate(values, context={"folder": tmp_path})
    assert Tasks.model_validate(tasks.model_dump(mode="json")) == tasks
    assert tasks.count == 2


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "either `source` or `sources`"),
        ({"source": "mnist"}, "`split` or `permutations`"),
        ({"source": "mnist", "split": [0, 1]}, "lists of classes"),
        ({"source": "mnist", "split": 0}, "from 1 to 1000"),
        ({"source": "mnist", "split": [[True]]}, "quotes"),
        ({"source": "mnist", "split": 2, "order": [3]}, "from 1 to 2"),
        ({"source": "mnist", "permutations": 2, "shared_labels": True}, "needs `split`"),
        ({"sources": ["a"], "split": 2}, "go with `source`"),
        ({"sources": ["a"], "test_sources": ["b", "c"]}, "one entry for each"),
    ],
)
def test_a_mistake_gives_one_message(values, message):
    with pytest.raises(ValidationError, match=message) as raised:
        Tasks.model_validate(values)
    assert raised.value.error_count() == 1


def test_loading_from_beside_the_study(tmp_path):
    def load(**values):
        return Tasks.model_validate(values, context={"folder": tmp_path}).load(download_dir=tmp_path)

    write_folder(tmp_path / "mnist", {"a": 10, "b": 10})
    write_folder(tmp_path / "held", {"a": 3})
    sequence = load(source="./mnist", test_source="held", permutations=2, image_size=4)
    assert [(len(task.train), len(task.test)) for task in sequence.tasks] == [(18, 3)] * 2
    assert sequence.input_shape == (3, 4, 4)
    assert [task.classes for task in load(sources=["./mnist", "held"]).tasks] == [("a", "b"), ("a",)]
    with pytest.raises(ImmError, match="task-2 has no test examples"):
        load(source="./mnist", test_source="held", split=2)
    with pytest.raises(ImmError, match="Did you mean .*'cifar10'"):
        load(source="CIFAR-10", split=2)


def test_reading_the_section_needs_no_torch():
    code = "import sys, imm_flows.config.tasks; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
