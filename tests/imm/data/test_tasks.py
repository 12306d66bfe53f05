from pathlib import Path

import pytest
import torch

from imm.data.builtin import read_built_in
from imm.data.preprocessing import ImagePreprocessing
from imm.data.sources import read_path
from imm.data.tasks import Options, one_task_each, permuted, split_by_class
from imm.errors import ImmError
from tests.imm.data.samples import digests, everything, write_folder


@pytest.fixture(scope="module")
def digits():
    return read_built_in("digits", Path())


def test_splits_are_stratified_disjoint_and_complete(tmp_path):
    source = read_path(write_folder(tmp_path, {"c10": 50, "c2": 25, "pair": 2, "single": 1}))
    (task,) = one_task_each([source]).tasks
    parts = task.train, task.validation, task.test
    assert task.classes == ("c2", "c10", "pair", "single")
    counts = [part.labels.bincount(minlength=4).tolist() for part in parts]
    assert counts == [[18, 36, 1, 1], [2, 4, 0, 0], [5, 10, 1, 0]]
    assert len(torch.cat([everything(part)[0] for part in parts]).unique(dim=0)) == 78


def test_a_task_does_not_depend_on_the_others(digits, tmp_path):
    short, long = (permuted(digits, count).tasks for count in (2, 5))
    assert list(map(digests, short)) == list(map(digests, long[:2]))
    assert len({task.train.digest for task in long}) == 5
    few = read_path(write_folder(tmp_path / "few", {"cat": 9, "dog": 9}))
    more = read_path(write_folder(tmp_path / "more", {"ant": 5, "cat": 9, "dog": 9}))
    alone = split_by_class(few, [["cat", "dog"]]).tasks[0]
    assert digests(alone) == digests(split_by_class(more, [["cat", "dog"], ["ant", "dog"]]).tasks[0])


def test_the_seed_moves_the_splits_and_validation_leaves_the_test_set_alone(digits):
    first, reseeded, whole = (
        split_by_class(digits, 2, options).tasks[0] for options in (Options(), Options(seed=1), Options(validation=0))
    )
    assert first.test.digest == whole.test.digest != reseeded.test.digest
    assert (len(whole.train), len(whole.validation)) == (len(first.train) + len(first.validation), 0)


def test_permuted_tasks_share_the_pixels_and_one_order(digits):
    first, second = permuted(digits, 2).tasks
    assert digests(first) == digests(one_task_each([digits]).tasks[0])
    assert second.train.store.store is first.train.store
    for plain, moved in ((first.train, second.train), (first.test, second.test)):
        expected = everything(plain)[0].flatten(1)[:, second.train.store.permutation]
        assert torch.equal(everything(moved)[0].flatten(1), expected)


def test_groups_order_and_limit(digits):
    sequence = split_by_class(digits, 3, Options(order=[3, 1], max_per_class=4))
    assert [(task.name, "".join(task.classes)) for task in sequence.tasks] == [
        ("task-3", "789"),
        ("task-1", "0123"),
    ]
    assert sequence.classes == tuple("0123456789")
    assert sequence.tasks[0].train.labels.bincount().tolist() == [4, 4, 4]


def test_shared_labels_go_by_position(digits):
    groups = [["3", "0"], ["1", "8"]]
    shared, named = split_by_class(digits, groups, shared_labels=True), split_by_class(digits, groups)
    assert shared.classes == shared.tasks[0].classes == shared.tasks[1].classes == ("0", "1")
    assert digests(shared.tasks[1]) == digests(named.tasks[1])
    with pytest.raises(ImmError, match=r"\[4, 3, 3\]"):
        split_by_class(digits, 3, shared_labels=True)


@pytest.mark.parametrize(
    ("split", "message"), [(11, "10 classes"), ([["1", "x"]], "no class 'x'"), ([["1", "1"]], "named once")]
)
def test_bad_splits(digits, split, message):
    with pytest.raises(ImmError, match=message):
        split_by_class(digits, split)


def test_a_models_preprocessing_applies_to_built_ins(digits):
    images = ImagePreprocessing((224, 224), mean=(0.5,), std=(0.5,), interpolation="nearest")
    plain = everything(split_by_class(digits, 5).tasks[0].test)[0]
    sequence = split_by_class(digits, 5, Options(images=images, image_size=16))
    assert (plain.min(), plain.max(), sequence.input_shape) == (0, 1, (3, 16, 16))
    torch.testing.assert_close(everything(sequence.tasks[0].test)[0][:, 2:, ::2, ::2], plain * 2 - 1)


def test_centred_images_unless_a_scale_is_given(digits):
    for options, ends in ((Options(centred=True), (-2, 2)), (Options(centred=True, mean=(0,)), (0, 1))):
        inputs = everything(split_by_class(digits, 5, options).tasks[0].test)[0]
        assert (inputs.min(), inputs.max()) == ends
