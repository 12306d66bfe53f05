"""Every model of the shared list against the float64 loop."""

import copy

import pytest
import torch

from imm.statistics.fisher.estimate import estimate_fisher
from tests.imm.statistics.reference import assert_same_fisher, batches_of, loop_fisher, relative_error
from tests.imm.statistics.zoo import CASES, build

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(scope="module", params=CASES)
def case(request):
    model, inputs, labels = build(request.param)
    return model, inputs, labels, loop_fisher(model, inputs, labels)


def test_float32(case):
    model, inputs, labels, expected = case
    assert_same_fisher(estimate_fisher(model, batches_of(inputs, labels, 3)), expected)


def test_bfloat16(case):
    model, inputs, labels, expected = case
    fisher = estimate_fisher(model, [(inputs, labels)], precision="bfloat16")
    assert {value.dtype for value in fisher.values()} == {torch.float32}
    assert relative_error(fisher, expected) < 1e-2


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="no GPU")
def test_accelerator(case):
    device = torch.accelerator.current_accelerator()
    model, inputs, labels, expected = case
    model = copy.deepcopy(model).to(device)
    exact, rounded = (
        {name: value.cpu() for name, value in estimate_fisher(model, [(inputs, labels)], precision=precision).items()}
        for precision in (None, "bfloat16")
    )
    assert_same_fisher(exact, expected)
    assert relative_error(rounded, expected) < 2e-2
