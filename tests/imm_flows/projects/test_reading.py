import numpy as np
import pandas as pd
import pytest

from imm.data.batches import Seen
from imm.errors import ImmError
from imm_flows.projects.config import Project
from imm_flows.projects.reading import read_batch
from imm_flows.steps.data import Split, forget_data
from tests.imm.data.samples import write_folder


@pytest.fixture
def read(tmp_path):
    def read(frame, settings=None, name="batch.csv", **arguments):
        frame.to_csv(tmp_path / name, index=False)
        return read_batch(Project(name="p", inbox=tmp_path, **(settings or {})), tmp_path / name, **arguments)

    return read


def rows(count, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame({"a": random.normal(50, 10, count).round(3), "b": 1, "label": np.resize(["x", "y"], count)})


def test_the_order_of_rows_and_columns_changes_nothing(read):
    frame = rows(100)
    first = read(frame.assign(row=range(100)))
    again = read(frame.sample(frac=1, random_state=0).assign(row=range(100))[["a", "label", "b", "row"]])
    assert first.fingerprints.tolist() == again.fingerprints.tolist() and first.fingerprints.max() < 2**40
    assert first.examined.train.digest == again.examined.train.digest
    assert (first.examined.model.name, first.examined.counts) == ("mlp", {"x": 50, "y": 50})
    assert first.notes == ("Columns read as number: a, b.", "Columns left out, as an id or row number: row.")


def test_rows_that_were_seen_count_once(read):
    first = read(rows(100))
    known = {"preprocessing": first.examined.preprocessing, "seen": Seen(first.fingerprints)}
    assert read(rows(100)[::-1], **known).examined is None
    export = read(pd.concat([rows(100), rows(40, 1)]), **known)
    assert (len(export.repeats), export.examined.counts, len(export.fingerprints)) == (100, {"x": 20, "y": 20}, 40)
    forget_data()
    assert len(Split.model_validate_json(export.examined.train.model_dump_json()).examples()) == 34
    assert not len(read(rows(100).assign(label="z"), **known).repeats)


def test_rows_that_coincide_by_nature_are_all_learnt(read):
    first = read(rows(100).assign(a=1))
    later = read(rows(80).assign(a=1), seen=Seen(first.fingerprints))
    assert (len(later.repeats), later.examined.counts) == (0, {"x": 40, "y": 40})
    assert "counted again" in later.notes[-1]
    assert read(rows(100).assign(a=1)[::-1], seen=Seen(first.fingerprints)).examined is None


def test_names_follow_the_champion_and_each_class_keeps_a_training_example(read):
    frame = rows(4).assign(label=["CAT", "kitten", "NULL", "dgo"])
    settings = {"classes": ["NULL"], "rename": {"kitten": "cat"}}
    examined = read(frame, settings, known=["cat"], rename={"dgo": "dog"}).examined
    assert examined.counts == {"cat": 2, "dog": 1, "NULL": 1}
    assert sorted(examined.train.examples().labels.tolist()) == [0, 1, 2]
    assert examined.validation.examples().labels.tolist() == [0]
    with pytest.raises(ImmError, match="row 4: the label is missing"):
        read(frame)


def test_columns_overrides_what_a_column_looks_like(read):
    assert "Columns read as category: b." in read(rows(30), {"columns": {"B": "category"}}).notes
    with pytest.raises(ImmError, match="`columns` names 'c'"):
        read(rows(30), {"columns": {"c": "category"}})


def test_a_column_taken_for_an_id_can_be_asked_for_later_but_a_holdout_grows_nothing(read):
    stored = read(rows(30).assign(age=range(30))).examined.preprocessing
    later, asked = rows(30, 1).assign(age=range(30)), {"columns": {"age": "number"}}
    assert read(later, asked, preprocessing=stored).notes == ("Columns read as number: age.",)
    assert read(later, asked, preprocessing=stored, held_out=0).examined.preprocessing == stored


def test_images_get_the_default_model_and_unread_files_are_named(tmp_path):
    for part in ("train", "test"):
        write_folder(tmp_path / "week" / part, {"a": 3, part: 2}, size=(40, 40))
    (tmp_path / "week/bed.zip").write_text("x")
    batch = read_batch(Project(name="p", inbox=tmp_path), tmp_path / "week")
    examined = batch.examined
    assert (examined.model.name, examined.input_shape) == ("resnet18.a1_in1k", (3, 80, 80))
    assert (len(batch.files.read), batch.files.unread) == (10, ("bed.zip",))
    assert len(examined.train.examples()) + len(examined.validation.examples()) == 10
