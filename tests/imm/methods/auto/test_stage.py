from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from imm import ImmError, Posterior, Training, from_tensors, score
from imm.methods.auto.anchor import EVERY, CovarianceAnchor
from imm.methods.auto.calibration import calibrate, set_head
from imm.methods.auto.policy import moment_head
from imm.methods.auto.stage import learn_task
from imm.methods.auto.trunk import choose_alpha, merge_trunks, with_covariances
from imm.models.builtin import mlp
from imm.moments.classes import Moments

QUICK = Training(epochs=5, batch_size=32, learning_rate=3e-3, precision="float32")
PAIRS = [(0, 1), (2, 3), (4, 5), (6, 7), (8, 9)]


@cache
def digits():
    inputs, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(inputs / 16).float()[order], torch.tensor(labels)[order]


def examples(classes, rows=slice(1400, None), wrap=lambda inputs: inputs):
    inputs, labels = (tensor[rows] for tensor in digits())
    matches = labels[:, None] == torch.tensor(list(classes))
    return from_tensors(wrap(inputs[matches.any(1)]), matches.nonzero()[:, 1])


def task(classes, rows=slice(1200), **more):
    return classes, examples(classes, rows, **more), examples(classes, slice(1200, 1400), **more)


def network(width=128):
    torch.manual_seed(0)
    return mlp((64,), 10, hidden=(width,))


def learn(model, tasks, posterior=None, **options):
    for one in tasks:
        posterior = learn_task(model, posterior, *one, QUICK, **options)
    return posterior


@pytest.mark.parametrize("method", ["auto", "frozen", "untrained"])
def test_learns_classes_in_turn(method):
    model = network()
    posterior = learn(model, map(task, PAIRS), method=method)
    assert posterior.classes == tuple("0123456789") and posterior.count == 1200
    assert score(model, examples(range(10))).accuracy > 0.92


def test_controls_keep_their_trunk():
    model, start = network(), network().hidden1.weight
    assert torch.equal(learn(model, map(task, PAIRS[:2]), method="untrained").mean["hidden1.weight"], start)
    first = learn(model, [task(PAIRS[0])], method="frozen")
    last = learn(model, [task(PAIRS[1])], first, method="frozen")
    assert not torch.equal(first.mean["hidden1.weight"], start)
    assert torch.equal(last.mean["hidden1.weight"], first.mean["hidden1.weight"])


def test_one_class_tiny_and_returning_tasks():
    model = network()
    tasks = [task([0], slice(20)), task([1], slice(900)), task([2, 0], slice(20, 1200)), task([3], slice(60))]
    assert learn(model, tasks).classes == tuple("0123")
    assert score(model, examples(range(4))).accuracy > 0.85


def test_permuted_tasks_keep_a_trained_head_and_state_of_one_size():
    model, posterior, sizes = network(64), None, set()
    classes, train, validation = task(range(10))
    for seed in range(3):
        longer = replace(QUICK, epochs=15)
        posterior = learn_task(model, posterior, classes, train.permute(seed), validation.permute(seed), longer)
        groups = posterior.mean, posterior.covariances, posterior.moments
        sizes.add(sum(tensor.numel() for group in groups for tensor in group.values()))
    assert len(sizes) == 1
    assert posterior.details["head"] == "trained"
    assert min(score(model, examples(classes).permute(seed)).accuracy for seed in range(3)) > 0.8


def test_large_classes_get_a_quadratic_head_unless_it_is_ruled_out():
    accuracy = {}
    for plain_head in (True, False):
        model = network(32)
        posterior = learn(model, map(task, PAIRS), plain_head=plain_head, method="untrained")
        accuracy[posterior.details["head"]] = score(model, examples(range(10))).accuracy
    assert accuracy["quadratic"] > accuracy["linear"]


def test_held_out_examples_can_vote_the_quadratic_head_out():
    moments = replace(Moments.empty(2, 4), counts=torch.tensor([12.0, 12]))
    assert moment_head(moments, torch.tensor([5.0, 9, 100])) == "quadratic"
    assert moment_head(moments, torch.tensor([5.0, 40, 100])) == "linear"


def test_dict_inputs_logits_outputs_batch_norm_and_task_identity():
    class Wrapped(nn.Sequential):
        def forward(self, pixels):
            return SimpleNamespace(logits=super().forward(pixels))

    torch.manual_seed(0)
    model = Wrapped(nn.Linear(64, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Linear(96, 7))
    wrap = {"wrap": lambda inputs: {"pixels": inputs}}
    learn(model, [task(pair, **wrap) for pair in PAIRS[:3]], task_identity=True, pretrained=True)
    assert score(model, examples(range(6), **wrap), PAIRS[:3]).accuracy > 0.97


def test_seeded_and_resumable_from_a_file(tmp_path):
    whole = learn(network(), map(task, PAIRS[:2]))
    learn(network(), [task(PAIRS[0])]).save(tmp_path / "first")
    resumed = learn(network(), [task(PAIRS[1])], Posterior.load(tmp_path / "first"))
    torch.testing.assert_close(dict(resumed.mean), dict(whole.mean), atol=0, rtol=0)


def shaken(noise):
    """A previous merge, and a task that only added noise to its trunk."""
    model = network()
    previous = learn(model, [task(range(10), slice(100))])
    _, train, validation = task(range(10), slice(100, 1200))
    model.hidden1.weight.data += noise * torch.randn(128, 64)
    trained = Posterior(model.state_dict(), classes=previous.classes, count=1100, details={"training": "gentle"})
    return model, previous, with_covariances(model, trained, train), train, validation


def test_a_move_that_cannot_be_carried_is_refused():
    model, previous, trained, train, validation = shaken(10)
    assert choose_alpha(model, previous, trained, train, validation) == 0
    merged = merge_trunks(previous, trained, 0)
    assert torch.equal(merged.mean["hidden1.weight"], previous.mean["hidden1.weight"])


def test_the_head_is_recomputed_from_a_file_and_never_from_stale_moments(tmp_path):
    model, previous, trained, train, validation = shaken(0.01)
    merged = merge_trunks(previous, trained, 0.5)
    with pytest.raises(ImmError, match="Calibrate"):
        set_head(merged)
    calibrated = calibrate(model, previous, merged, train, validation)
    calibrated.save(tmp_path / "calibrated")
    assert 0 < calibrated.details["carry_error"] < 0.05
    again = set_head(Posterior.load(tmp_path / "calibrated"))
    assert torch.equal(again.mean["head.weight"], set_head(calibrated).mean["head.weight"])


def test_the_anchor_pulls_back_only_where_earlier_inputs_lay():
    layer = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(layer.weight)
    covariances = {"weight": torch.tensor([[[[6.0, 0], [0, 0]]]])}
    anchor = CovarianceAnchor(layer, covariances, {"weight": 1 / EVERY}, torch.optim.SGD(layer.parameters(), 0.5))
    nn.init.ones_(layer.weight)
    for _ in range(EVERY):
        anchor.add_gradient()
    assert layer.weight.tolist() == [[0.5, 1]]


def test_bad_input_is_named():
    _, train, validation = task(PAIRS[0])
    with pytest.raises(ImmError, match="labels from 0 to 0"):
        learn_task(network(), None, ["a"], train, validation)
    with pytest.raises(ImmError, match="ends in nn.Linear"):
        learn_task(nn.Sequential(nn.Linear(64, 2), nn.LayerNorm(2)), None, "ab", train, validation)


def test_without_held_out_examples_a_trained_trunk_stays():
    model, posteriors = network(32), [None]
    for pair in PAIRS[:2]:
        train, nothing = examples(pair, slice(300)), examples(pair, slice(0))
        posteriors.append(learn_task(model, posteriors[-1], pair, train, nothing, QUICK))
    assert torch.equal(posteriors[1].mean["hidden1.weight"], posteriors[2].mean["hidden1.weight"])
    assert score(model, examples(range(4))).accuracy > 0.85


def test_a_small_first_task_does_not_keep_its_undertrained_head():
    model, classes = network(32), range(3)
    posterior = learn_task(model, None, classes, examples(classes, slice(200)), examples(classes, slice(200, 220)))
    assert posterior.details["head"] == "linear"
    assert score(model, examples(classes)).accuracy > 0.85
