from dataclasses import replace

import pytest
import torch
from torch import nn

from imm import ImmError, Posterior, estimate_fisher, merge
from imm.merging.cov import Cov
from imm.statistics.covariance import estimate_covariances


def task(seed, block=None):
    torch.manual_seed(seed)
    layers = nn.Conv1d(2, 4, 2, groups=2), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(12, 3)
    model = nn.Sequential(*layers).double()
    nn.init.normal_(model[1].weight)
    batches = [(torch.randn(20, 2, 4).double() + seed, torch.zeros(20).long())]
    covariances = estimate_covariances(model, batches, block=block)
    return Posterior(model.state_dict(), estimate_fisher(model, batches), covariances)


def row(weights, variances, **more):
    covariance = torch.diag(torch.tensor(variances))[None, None]
    return Posterior({"weight": torch.tensor(weights)}, covariances={"weight": covariance}, **more)


def test_by_hand():
    merged = merge([row([[1.0]], [3.0]), row([[3.0]], [1.0])], "cov")
    assert merged.mean["weight"].item() == pytest.approx(1.5)
    assert merged.covariances["weight"].item() == 2


def test_each_task_keeps_the_inputs_that_only_it_uses_and_the_rest_get_the_mean():
    merged = merge([row([[1.0, 1, 1]], [1.0, 0, 0]), row([[3.0, 3, 3]], [0.0, 1, 0])], "cov")
    assert merged.mean["weight"][0].tolist() == pytest.approx([1, 3, 2], abs=1e-3)
    assert merge([row([[1.0]], [0.0]), row([[3.0]], [0.0])], "cov").mean["weight"].item() == pytest.approx(2)


def test_against_the_formula_with_the_bias_as_a_column():
    tasks, alpha = [task(0), task(1)], [0.3, 0.7]
    weighted = summed = 0
    for one, weight in zip(tasks, alpha, strict=True):
        covariance = one.covariances["3.weight"][0, 0]
        precision = weight * (covariance + Cov.damping * covariance.diag().mean() * torch.eye(13).double())
        weighted += torch.cat([one.mean["3.weight"], one.mean["3.bias"][:, None]], 1) @ precision
        summed += precision
    merged, expected = merge(tasks, "cov", alpha), weighted @ summed.inverse()
    torch.testing.assert_close(merged.mean["3.weight"], expected[:, :-1])
    torch.testing.assert_close(merged.mean["3.bias"], expected[:, -1])
    assert torch.equal(merged.mean["1.weight"], merge(tasks, "mode", alpha).mean["1.weight"])


def test_without_fishers_other_parameters_get_the_mean():
    tasks = [replace(task(seed), fisher={}) for seed in (0, 1)]
    assert torch.equal(merge(tasks, "cov").mean["1.weight"], merge(tasks, "mean").mean["1.weight"])


@pytest.mark.parametrize("block", [None, 2, 5])
def test_one_task_at_a_time_equals_all_at_once(block):
    tasks = [task(seed, block) for seed in range(4)]
    running = tasks[0]
    for count, one in enumerate(tasks[1:], 2):
        running = merge([running, one], "cov", 1 / count)
    at_once = merge(tasks, "cov")
    torch.testing.assert_close(dict(running.covariances), dict(at_once.covariances))
    torch.testing.assert_close(dict(running.mean), dict(at_once.mean), atol=1e-4, rtol=0)
    torch.testing.assert_close(running.mean["3.weight"], at_once.mean["3.weight"])


def test_head_rows_follow_class_names_and_a_new_row_is_not_diluted():
    first = row([[1.0], [5.0]], [3.0], classes=["cat", "dog"])
    second = row([[7.0], [3.0]], [1.0], classes=["ant", "cat"])
    assert merge([first, second], "cov").mean["weight"].flatten().tolist() == pytest.approx([1.5, 5, 7])


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (row([[1.0]], [1.0, 1.0]), r"'weight' in posterior 2 has shape \[1, 1, 2, 2\]"),
        (row([[1.0]], [torch.nan]), "'weight' in posterior 2 holds NaN"),
        (row([[1.0]], [-9.0]), "not positive"),
        (Posterior({"weight": torch.ones(1, 1)}), "Posterior 2 has no covariances"),
    ],
)
def test_bad_covariances_are_named(other, cause):
    with pytest.raises(ImmError, match=cause):
        merge([row([[1.0]], [1.0]), other], "cov")
