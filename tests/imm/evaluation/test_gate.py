import pytest
import torch

from imm.evaluation.bounds import Gate
from imm.evaluation.gate import check_batch, check_holdout, check_signal


def logits(predicted, classes=3):
    return torch.eye(classes)[torch.tensor(predicted)]


def test_the_needed_margin_by_hand():
    labels = torch.tensor([0] * 50 + [1] * 50)
    check = check_signal(Gate(), logits([0] * 70 + [1] * 30), labels)
    assert (check.value, check.bound, check.passed) == (
        pytest.approx(0.8),
        pytest.approx(0.5 + 2.33 * 0.05),
        True,
    )


def test_guessing_the_commonest_class_fails_however_common_it_is():
    assert not check_signal(Gate(), logits([0] * 1000), torch.tensor([0] * 950 + [1] * 50)).passed


def test_random_predictions_rarely_pass():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(60) % 3
    assert sum(check_signal(Gate(), torch.randn(60, 3, generator=generator), labels).passed for _ in range(300)) <= 6


def test_a_clearly_worse_candidate_fails_and_one_slip_does_not():
    labels = torch.zeros(100).long()
    assert not check_batch(Gate(), logits([0] * 80 + [1] * 20), logits([0] * 100), labels).passed
    assert check_batch(Gate(), logits([0] * 4 + [1]), logits([0] * 5), labels[:5]).passed


def test_forgetting_and_crowding_are_told_apart():
    candidate = torch.tensor([[1.0, 0, 2], [0, 1, 0]])
    among, overall = check_holdout(Gate(), candidate, logits([0, 1], 2), torch.tensor([0, 1]))
    assert (among.value, among.passed, overall.value, overall.passed) == (1, True, 0.5, False)


def test_one_rare_example_does_not_decide():
    assert check_signal(Gate(), logits([0] * 150 + [1] * 151), torch.tensor([0] * 150 + [1] * 150 + [2])).value == 1
