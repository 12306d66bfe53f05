import pytest

from imm.data.preprocessing import preprocessing_from_json
from imm.data.sources import read_path, read_task
from imm.data.tasks import Options, one_task_each
from imm.data.unlabelled import read_inputs
from imm.errors import ImmError
from tests.imm.data.samples import everything


def two_tasks(folder, second):
    (folder / "1.csv").write_text("a,b,label\n" + "0,10,cat\n2,30,dog\n" * 5)
    (folder / "2.csv").write_text(second)
    return one_task_each([read_path(folder / name) for name in ("1.csv", "2.csv")])


def test_scaling_is_fitted_once_and_columns_match_by_name(tmp_path):
    sequence = two_tasks(tmp_path, "Label;B;A\ndog;50;0\nant;20;5\n")
    second = sequence.tasks[1]
    inputs, labels = everything(second.train)
    assert (sequence.classes, second.classes) == (("ant", "cat", "dog"), ("ant", "dog"))
    assert (inputs.tolist(), labels.tolist(), sequence.input_shape) == ([[-1, 3], [4, 0]], [1, 0], (2,))
    later, _ = read_task(tmp_path / "2.csv", Options(preprocessing=sequence.preprocessing))
    assert later.train.digest == second.train.digest


def test_scaling_sees_training_rows_only(tmp_path):
    (tmp_path / "t.csv").write_text("a,label\n" + "".join(f"{row**3},x\n" for row in range(30)))
    inputs, _ = everything(read_task(tmp_path / "t.csv")[0].train)
    assert (inputs.mean().item(), inputs.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-6)


def test_a_wild_cell_is_drawn_in_for_learning_but_not_for_serving(tmp_path):
    (tmp_path / "t.csv").write_text("a,label\n999999,x\n" + "-1,x\n1,x\n" * 50)
    stored = preprocessing_from_json({"kind": "table", "columns": ["a"], "mean": [0.0], "std": [1.0]})
    task, _ = read_task(tmp_path / "t.csv", Options(validation=0, test=0, preprocessing=stored))
    assert everything(task.train)[0].max() == 6
    assert everything(read_inputs(tmp_path / "t.csv", stored)[1])[0].max() == 999999
    assert read_task(tmp_path / "t.csv", Options(validation=0, test=0))[1].std == (1.0,)


def test_a_study_uses_a_later_tasks_categories_and_columns(tmp_path):
    (tmp_path / "1.csv").write_text("colour,label\n" + "red,a\n" * 10)
    (tmp_path / "2.csv").write_text("colour,size,label\n" + "blue,3,b\n" * 10)
    sequence = one_task_each([read_path(tmp_path / name) for name in ("1.csv", "2.csv")])
    assert sequence.preprocessing.describe() == {"colour": "category", "size": "number"}
    assert list(sequence.preprocessing.columns[0].categories) == ["red", "blue"]
    assert everything(sequence.tasks[0].train)[0].shape[1:] == sequence.input_shape


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("a,label\n1,x\n", "2.csv has no column 'b'"),
        ("a,b,c,label\n1,2,3,x\n", "2.csv has a column 'c'"),
        ("a,b,a,label\n1,2,3,x\n", "more than one column named 'a'"),
        ("a,b,label\n1,2,Cat\n", "'Cat' and 'cat' look like one"),
    ],
)
def test_tables_that_disagree(tmp_path, second, message):
    with pytest.raises(ImmError, match=message):
        two_tasks(tmp_path, second)
