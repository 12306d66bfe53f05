import pytest
import torch
from torch.nn import functional

from imm.data.examples import concatenate, from_tensors
from imm.errors import ImmError
from tests.imm.data.samples import everything


def numbered(start, stop, width=3):
    labels = torch.arange(start, stop)
    return from_tensors(labels[:, None].float().repeat(1, width), labels)


@pytest.mark.parametrize("width", [3, 20_000])
def test_an_epoch_has_each_example_once_in_whole_batches(width):
    examples = numbered(0, 53, width)
    assert [len(labels) for _, labels in examples.batches(5, seed=1)] == [5] * 10 + [3]
    inputs, labels = everything(examples, 5, seed=1)
    assert torch.equal(inputs[:, 0].long(), labels)
    assert labels.tolist() != sorted(labels.tolist()) == everything(examples)[1].tolist() == list(range(53))


def test_the_seed_alone_decides_the_epoch():
    examples = from_tensors(torch.rand(40, 3, 8, 8), torch.arange(40))
    state = torch.get_rng_state()
    first = everything(examples, 5, seed=3, augment=True)[0]
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    assert torch.equal(first, everything(examples, 16, seed=3, augment=True)[0])
    assert not torch.equal(first, everything(examples, 5, seed=4, augment=True)[0])


def test_augmentation_gives_every_shift_and_flip_and_nothing_else():
    image = torch.rand(2, 8, 9)
    padded = functional.pad(image, (1, 1, 1, 1))
    shifts = [padded[:, top : top + 8, left : left + 9] for top in range(3) for left in range(3)]
    expected = torch.stack(shifts + [shift.flip(2) for shift in shifts])
    examples = from_tensors(image.repeat(400, 1, 1, 1), torch.zeros(400).long())
    assert torch.equal(everything(examples, seed=0, augment=True)[0].unique(dim=0), expected[:9].unique(dim=0))
    both = everything(examples, seed=0, augment=True, mirror=True)[0]
    assert torch.equal(both.unique(dim=0), expected.unique(dim=0))


def test_only_images_are_augmented():
    with pytest.raises(ImmError, match="flips images"):
        numbered(0, 4).batches(2, augment=True)


def test_select_and_relabel_share_the_inputs_and_change_the_digest():
    examples = numbered(0, 4)
    chosen = examples.select(torch.tensor([3, 1]))
    renamed = chosen.relabel(torch.tensor([9, 8, 7, 6]))
    inputs, labels = everything(renamed)
    assert (inputs[:, 0].tolist(), labels.tolist()) == ([3, 1], [6, 8])
    assert renamed.store is examples.store
    assert len({examples.digest, chosen.digest, renamed.digest, numbered(0, 4, 2).digest}) == 4
    assert examples.digest == numbered(0, 4).digest


def test_changing_a_batch_leaves_the_examples_alone():
    examples = numbered(0, 4)
    next(examples.batches(4))[0].zero_()
    assert everything(examples)[0][:, 0].tolist() == [0, 1, 2, 3]


def test_concatenation_shuffles_across_parts():
    empty = numbered(0, 3).select(torch.arange(0))
    joined = concatenate([numbered(0, 30), empty, numbered(0, 60).select(torch.arange(30, 60))])
    assert list(empty.batches(2)) == []
    assert everything(joined)[0][:, 0].tolist() == list(range(60))
    inputs, labels = everything(joined, seed=0)
    assert torch.equal(inputs[:, 0].long(), labels)
    assert labels[:10].min() < 30 <= labels[:10].max()


def test_dicts_of_tokens_stay_integer():
    part = from_tensors({"ids": torch.arange(6).view(3, 2)}, torch.arange(3))
    inputs, labels = next(concatenate([part, part]).batches(4, seed=0))
    assert inputs["ids"].dtype == torch.int64
    assert torch.equal(inputs["ids"][:, 0], labels * 2)


def test_a_permutation_moves_whole_pixels():
    examples = from_tensors(torch.arange(32.0).view(1, 2, 4, 4), torch.tensor([0]))
    first, second = everything(examples.permute(1))[0][0].flatten(1)
    assert first.tolist() != sorted(first.tolist()) == list(range(16))
    assert torch.equal(second, first + 16)


def test_labels_must_fit_the_inputs():
    with pytest.raises(ImmError, match="label for each input"):
        from_tensors(torch.zeros(3, 2), torch.arange(2))
