from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from imm import ImmError, Posterior, Training, from_tensors, learn_task, restore, score
from imm.evaluation.reliability import reliability_of
from imm.methods.auto.anchor import EVERY, CovarianceAnchor
from imm.methods.auto.temperature import Mixture
from imm.methods.stage import unpacked
from imm.models.builtin import cnn, mlp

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


def learn(model, tasks, posterior=None, settings=QUICK, **options):
    for one in tasks:
        posterior = learn_task(model, posterior, *one, settings, **options)
    return posterior


def test_learns_classes_in_turn_with_honest_probabilities():
    model = network()
    posterior = learn(model, map(task, PAIRS))
    assert posterior.classes == tuple("0123456789") and posterior.count == 1400
    inputs, labels = (tensor[1400:] for tensor in digits())
    found = reliability_of(model.eval()(inputs).detach().softmax(1), labels)
    assert found.accuracy > 0.97 and found.error < 0.05


def test_controls_keep_their_backbone_and_auto_can_follow_them():
    model, start, everything = network(), network().hidden1.weight, task(range(10), slice(200))
    assert torch.equal(learn(model, [everything], method="untrained").mean["hidden1.weight"], start)
    first = learn(model, [everything], method="frozen")
    second = learn(model, [task(range(10), slice(200, 400))], first, method="frozen")
    third = learn(model, [task(range(10), slice(400, 600))], second)
    weights = [start, *(one.mean["hidden1.weight"] for one in (first, second, third))]
    assert [torch.equal(*pair) for pair in zip(weights, weights[1:], strict=False)] == [False, True, False]


def test_one_class_tiny_and_returning_tasks():
    model = network()
    tasks = [task([0], slice(20)), task([1], slice(900)), task([2, 0], slice(20, 1200)), task([3], slice(60))]
    assert learn(model, tasks).classes == tuple("0123")
    assert score(model, examples(range(4))).accuracy > 0.9


def test_permuted_tasks_are_anchored_and_the_state_keeps_one_size():
    model, posterior, sizes = network(64), None, set()
    classes, train, validation = task(range(10))
    for seed in range(3):
        posterior = learn_task(model, posterior, classes, train.permute(seed), validation.permute(seed), QUICK)
        groups = posterior.mean, posterior.covariances, posterior.moments, posterior.readout
        sizes.add(sum(tensor.numel() for group in groups for tensor in group.values()) if seed else None)
    assert len(sizes - {None}) == 1 and posterior.details["shifted"]
    assert min(score(model, examples(classes).permute(seed)).accuracy for seed in range(3)) > 0.9


def test_the_same_labels_on_other_inputs_do_not_displace_the_earlier_ones():
    model = network()
    learn(model, [("ab", *task(pair)[1:]) for pair in PAIRS[:3]])
    assert min(score(model, examples(pair)).accuracy for pair in PAIRS[:3]) > 0.93


def test_training_helps_when_classes_return():
    """A small sign on a noisy ground, which a network's features show only once it has trained."""

    def signs(count):
        labels = torch.arange(count) % 4
        images = torch.randn(count, 1, 12, 12)
        for image, label, (down, across) in zip(images, labels, torch.randint(8, (count, 2)), strict=True):
            image[0, down : down + 4, across : across + 4] += 2.5 * shapes[label]
        return from_tensors(images, labels)

    shapes = torch.stack(
        [torch.eye(4), torch.eye(4).flip(0), torch.eye(4)[1].expand(4, 4), torch.eye(4)[1].expand(4, 4).T]
    )
    tasks, test, accuracy = [("abcd", signs(size), signs(40)) for size in (40, 400, 400)], signs(600), {}
    for method in ("auto", "frozen"):
        torch.manual_seed(0)
        learn(
            model := cnn((1, 12, 12), 4, width=8, hidden=32), tasks, settings=replace(QUICK, epochs=10), method=method
        )
        accuracy[method] = score(model, test).accuracy
    assert accuracy["auto"] > accuracy["frozen"] + 0.05


def test_mirroring_keeps_left_and_right_apart_and_half_of_a_pretrained_network_stays(monkeypatch):
    def arrows(count):
        labels, images = torch.arange(count) % 2, 0.5 * torch.randn(count, 1, 8, 8)
        images[..., :4] += 1
        return from_tensors(torch.where(labels.bool().view(-1, 1, 1, 1), images.flip(-1), images), labels)

    monkeypatch.setattr("imm.methods.auto.method.FEWEST_MISTAKES", 0)
    model = cnn((1, 8, 8), 2, 4, 8)
    start = model.state_dict()["conv4.weight"].clone()
    state = unpacked(learn_task(model, None, ["left", "right"], arrows(200), arrows(40), QUICK, pretrained=True))
    trained = state.statistics["trained"].mean["conv4.weight"]
    assert not torch.equal(trained, start) and score(model, arrows(200)).accuracy > 0.98
    torch.testing.assert_close(state.weights.mean["conv4.weight"], (start + trained) / 2)


@pytest.mark.parametrize(("noise", "trains"), [(0.1, False), (3.0, True)])
def test_a_pretrained_network_trains_on_its_first_task_only_if_it_makes_mistakes(noise, trains):
    def shades(count):
        labels = torch.arange(count) % 2
        return from_tensors(noise * torch.randn(count, 1, 8, 8) + 0.3 * labels.view(-1, 1, 1, 1), labels)

    model, settings = cnn((1, 8, 8), 2, 4, 8), replace(QUICK, epochs=1)
    first = learn_task(model, None, "ab", shades(200), shades(40), settings, pretrained=True)
    assert ("trained" in unpacked(first).statistics) == trains
    second = learn_task(model, first, "ab", shades(200), shades(40), settings, pretrained=True)
    assert "trained" in unpacked(second).statistics


@pytest.mark.parametrize("first", ["ab", "a"])
def test_a_very_easy_first_task_does_not_set_the_scale_of_later_probabilities(first):
    patterns = torch.randn(4, 1, 8, 8)

    def shown(count, classes, noise):
        labels = torch.arange(count) % classes
        return from_tensors(patterns[labels] + noise * torch.randn(count, 1, 8, 8), labels)

    model, easy = cnn((1, 8, 8), 2, 4, 8), (shown(count, len(first), 0.01) for count in (300, 60))
    posterior = learn_task(model, None, first, *easy, QUICK, pretrained=True)
    learn_task(model, posterior, "abcd", shown(400, 4, 1.0), shown(80, 4, 1.0), QUICK, pretrained=True)
    inputs, labels = next(shown(1000, 4, 1.0).batches(1000))
    logits, novelty = (one.detach() for one in model.eval().with_novelty(inputs))
    assert reliability_of(logits.softmax(1), labels).error < 0.06 and 0.01 < (novelty > 1).float().mean() < 0.15


def test_priors_follow_the_frequencies_seen_unless_they_are_equal():
    def rows(count):
        labels = (torch.rand(count) < 0.1).long()
        return from_tensors(torch.randn(count, 2) + labels[:, None], labels)

    train, validation, inputs, shares = rows(1500), rows(300), torch.randn(2000, 2), {}
    for priors in ("seen", "equal"):
        learn_task(model := mlp((2,), 2, (16,)), None, "ab", train, validation, QUICK, priors=priors)
        shares[priors] = model.eval()(inputs).argmax(1).float().mean().item()
    # The best rules take 1.2% and 24% of the common class for the rare one.
    assert shares["seen"] < 0.04 and 0.17 < shares["equal"] < 0.33


@pytest.mark.parametrize("bias", [True, False])
def test_a_plain_head_is_the_networks_own_last_layer(bias):
    def make():
        return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 4, bias))

    posterior = learn(model := make(), map(task, PAIRS[:2]), plain_head=True)
    (plain := make()).load_state_dict(posterior.mean)
    assert type(model) is nn.Sequential and score(model, examples(range(4))).accuracy > 0.93
    assert score(plain, examples(range(4))) == score(model, examples(range(4)))


def test_dict_inputs_logits_outputs_batch_norm_and_task_identity():
    class Wrapped(nn.Sequential):
        def forward(self, pixels):
            return SimpleNamespace(logits=super().forward(pixels))

    model = Wrapped(nn.Linear(64, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Linear(96, 7))
    wrap = {"wrap": lambda inputs: {"pixels": inputs}}
    learn(model, [task(pair, **wrap) for pair in PAIRS[:3]], task_identity=True, pretrained=True)
    assert score(model, examples(range(6), **wrap), PAIRS[:3]).accuracy > 0.97


def test_seeded_and_resumable_from_a_file(tmp_path):
    tasks = [task(range(4), slice(300)), task(range(5), slice(300, 600))]
    whole = learn(model := network(), tasks)
    learn(network(), tasks[:1]).save(tmp_path / "first")
    resumed = learn(network(), tasks[1:], Posterior.load(tmp_path / "first"))
    for group in ("mean", "readout"):
        torch.testing.assert_close(dict(getattr(resumed, group)), dict(getattr(whole, group)), atol=0, rtol=0)
    assert score(restore(network(), resumed), examples(range(5))) == score(model, examples(range(5)))


def test_it_needs_no_held_out_examples():
    tasks = [
        (range(4), examples(range(4), rows), examples(range(4), slice(0))) for rows in (slice(300), slice(300, 600))
    ]
    learn(model := network(32), tasks)
    assert score(model, examples(range(4))).accuracy > 0.93


@pytest.mark.parametrize(("steps", "pulls"), [(EVERY, EVERY), (3, 3)])
def test_the_anchor_pulls_back_only_where_earlier_inputs_lay_however_short_the_task(steps, pulls):
    layer = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(layer.weight)
    covariances, optimizer = {"weight": torch.tensor([[[[6.0, 0], [0, 0]]]])}, torch.optim.SGD(layer.parameters(), 0.5)
    anchor = CovarianceAnchor(layer, covariances, {"weight": 1 / EVERY}, optimizer, steps)
    nn.init.ones_(layer.weight)
    for _ in range(pulls):
        anchor.add_gradient()
    assert layer.weight.tolist() == [[0.5, 1]]


def test_a_mixture_finds_the_weights_that_drew_the_labels():
    terms = torch.randn(2, 5000, 3)
    labels = torch.multinomial((2 * terms[0] + 0.5 * terms[1]).softmax(1), 1)[:, 0]
    found = Mixture.starting_from(1.0).fitted(terms, torch.zeros(3), labels)
    assert found.weights == pytest.approx((2, 0.5), abs=0.1)
    assert found.fitted(terms[:, :5], torch.zeros(3), 2 - labels[:5]).weights == pytest.approx(found.weights, abs=0.05)


def test_bad_input_is_named():
    _, train, validation = task(PAIRS[0])
    with pytest.raises(ImmError, match="labels from 0 to 0"):
        learn_task(network(), None, ["a"], train, validation)
    with pytest.raises(ImmError, match="ends in a linear"):
        learn_task(nn.Sequential(nn.Linear(64, 2), nn.LayerNorm(2)), None, "ab", train, validation)
    with pytest.raises(ImmError, match="not what the next task needs"):
        learn_task(network(), Posterior(network().state_dict()), "ab", train, validation)
