import pytest

from imm.data.sources import read_task
from imm.data.tables import read_table
from imm.data.tasks import Options, one_task_each
from imm.errors import ImmError
from tests.imm.data.samples import everything


def two_tasks(folder, second):
    (folder / "1.csv").write_text("a,b,label\n0,10,cat\n2,30,dog\n")
    (folder / "2.csv").write_text(second)
    return one_task_each([read_table(folder / name) for name in ("1.csv", "2.csv")])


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
