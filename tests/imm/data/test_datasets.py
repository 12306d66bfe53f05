import pickle

import pytest
import torch

from imm.data.datasets import read_dataset
from imm.data.tasks import Options, one_task_each
from imm.errors import ImmError
from tests.imm.data.samples import digests, everything

PRELUDE = """
import random, torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

class Noisy:
    classes = ["zebra", "ant"]
    targets = [0] * 20
    def __len__(self): return 20
    def __getitem__(self, row): return [row + random.random()], row % 2
"""


@pytest.fixture
def load(tmp_path):
    def load(made, **options):
        (tmp_path / "own.py").write_text(f"{PRELUDE}\ndef make(): return {made}")
        return one_task_each([read_dataset(f"{tmp_path}/own.py:make")], Options(**options))

    return load


def test_a_dataset_with_a_lambda_reaches_a_spawned_worker(load):
    made = "type('Local', (Noisy,), {'__getitem__': lambda self, row: ([float(row)], row % 2)})()"
    train = load(made, max_memory_mb=0).tasks[0].train
    copy = pickle.loads(pickle.dumps(train.store.reader))
    assert torch.equal(copy.read(train.rows), everything(train)[0])


def test_a_spawned_worker_refuses_a_dataset_that_has_changed(load):
    train = load("TensorDataset(torch.zeros(30, 4), torch.arange(30) % 3)", max_memory_mb=0).tasks[0].train
    sent = pickle.dumps(train.store.reader)
    load("TensorDataset(torch.ones(30, 4) * 2, torch.arange(30) % 3)")
    with pytest.raises(ImmError, match="has changed since this run first read it"):
        pickle.loads(sent).read(train.rows)


def test_a_dataset_without_targets_or_classes(load):
    made = "TensorDataset(torch.randn(30, 4).double(), torch.arange(30) % 3 * 5)"
    state = torch.get_rng_state()
    (kept,), (streamed,) = load(made).tasks, load(made, max_memory_mb=0).tasks
    assert kept.classes == ("0", "5", "10")
    assert digests(kept) == digests(streamed) != digests(load(made.replace("randn", "rand")).tasks[0])
    torch.testing.assert_close(everything(kept.train, seed=1), everything(streamed.train, seed=1), atol=0, rtol=0)
    assert everything(kept.train)[0].dtype == torch.float32
    assert torch.equal(state, torch.get_rng_state())


def test_its_own_augmentation_stays_alive_and_reproducible(load):
    (task,) = load("Subset(Noisy(), range(10))").tasks
    first, again, other = (everything(task.train, 3, seed=seed)[0].flatten().sort()[0] for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    inputs, labels = everything(task.train)
    assert task.classes == ("zebra", "ant")
    assert torch.equal(inputs.flatten().long() % 2, labels)


def test_dicts_of_tokens_with_their_own_test_part(load):
    sequence = load("[{'ids': [1, 2], 'labels': 'x'}] * 5, [({'ids': [3, 4]}, 'x')]")
    ((inputs, _),) = sequence.tasks[0].test.batches(2)
    assert (inputs["ids"].tolist(), inputs["ids"].dtype, sequence.input_shape) == (
        [[3, 4]],
        torch.int64,
        None,
    )


def test_pil_images_are_preprocessed(load):
    sequence = load("[(Image.new('L', (9 + n, 9), 255), n % 2) for n in range(8)]", image_size=4)
    assert torch.equal(everything(sequence.tasks[0].test)[0], torch.ones(2, 3, 4, 4))


@pytest.mark.parametrize(
    ("made", "message"),
    [
        ("None", "must return a Dataset"),
        ("1 / 0", "ZeroDivisionError"),
        ("[]", "is empty"),
        ("[([1.0], 0), ([1.0, 2.0], 0)]", "item 1: .* differs"),
        ("[([1.0], 0), ([float('nan')], 0)]", "item 1: .*NaN"),
        ("[([1.0], 0.5)]", "item 0: the label 0.5"),
        ("[torch.ones(2)]", r"item 0: expected \(input, label\)"),
    ],
)
def test_bad_datasets_are_named(load, made, message):
    with pytest.raises(ImmError, match=f"own.py:make.*{message}"):
        load(made)
