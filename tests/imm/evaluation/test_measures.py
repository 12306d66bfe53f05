import math

import pytest
import torch
from torch import nn

from imm import AccuracyMatrix, from_tensors, score


def test_forgetting_and_backward_transfer_by_hand():
    matrix = AccuracyMatrix([[0.8], [0.9, 0.7], [0.5, 0.7, 0.9]])
    assert matrix.forgetting_by_task == pytest.approx([0.4, 0])
    assert matrix.backward_transfer_by_task == pytest.approx([-0.3, 0])
    assert (matrix.average_accuracy, matrix.forgetting, matrix.backward_transfer) == pytest.approx((0.7, 0.2, -0.15))


def test_score_with_and_without_task_identity():
    model = nn.Linear(3, 3, bias=False)
    nn.init.eye_(model.weight)
    examples = from_tensors(torch.tensor([[math.log(3), 0, 9], [0, math.log(3), -99]]), torch.tensor([0, 1]))
    assert score(model, examples).accuracy == 0.5
    assert score(model, examples, [[0, 1]]) == pytest.approx((1, -math.log(0.75)))
    assert model.training
