"""Each of the library's paths on an accelerator, against the CPU where the two draw the same numbers."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import imm
from imm.data.memory import read_examples
from imm.data.options import Options
from imm.merging.rules import MERGES
from imm.methods.auto.layout import ChooseFeatures
from imm.methods.auto.method import Auto
from imm.methods.learners import LEARNERS
from imm.methods.stage import starting_state
from imm.models.builtin import cnn, mlp
from imm.models.catalogue import build_model
from tests.imm.data.samples import messages, write_encoder
from tests.imm.statistics.reference import assert_same_fisher, loop_fisher
from tests.imm.statistics.zoo import build

QUICK = imm.Training(2, 32, learning_rate=0.01, precision="float32")
# Half of the classes return in the second batch, which therefore trains and merges. The third only adds moments.
BATCHES = ([0, 1], [0, 1, 2], [3])


@pytest.fixture(autouse=True)
def few_cosines(monkeypatch):
    monkeypatch.setattr(Auto, "features", lambda one: ChooseFeatures(one.plain_head, one.pretrained, cosine_width=192))


def blobs(classes, shape, count=160, seed=0):
    """Inputs around a centre for each class, and labels that index `classes`."""
    centres = torch.randn(8, *shape, generator=torch.Generator().manual_seed(99))
    labels, generator = torch.arange(count) % len(classes), torch.Generator().manual_seed(seed)
    return centres[classes][labels] + 0.3 * torch.randn(count, *shape, generator=generator), labels


def examples(*args, **options):
    return imm.from_tensors(*blobs(*args, **options))


def table(classes, seed):
    inputs, labels = blobs(classes, (6,), seed=seed)
    return pd.DataFrame(inputs.numpy()).add_prefix("x").assign(town=["ab"[row % 3 > 0] for row in range(160)]), labels


def images(classes, seed):
    inputs, labels = blobs(classes, (8, 8, 3), seed=seed)
    return [Image.fromarray(one) for one in (inputs.sigmoid() * 255).byte().numpy()], labels


def texts(classes, seed):
    frame = messages([["my", "card", "is", "lost"][one] for one in classes], 60, seed)
    return frame["text"].tolist(), torch.arange(len(classes)).repeat_interleave(60)


@pytest.mark.parametrize("kind", [table, images, texts])
def test_the_estimator_learns_judges_and_moves_to_the_cpu(device, kind, tmp_path):
    def batch(classes, seed):
        inputs, labels = kind(classes, seed)
        return inputs, np.array(classes)[labels.numpy()]

    model = write_encoder(tmp_path) if kind is texts else "cnn" if kind is images else None
    classifier = imm.IncrementalClassifier(model, training=replace(QUICK, precision="auto"), device=str(device))
    for seed, classes in enumerate(BATCHES):
        classifier.partial_fit(*batch(classes, seed))
    inputs, labels = batch([0, 1, 2, 3], 9)
    assert classifier.score(inputs, labels) > 0.95
    with pytest.raises(imm.RejectedError):
        classifier.partial_fit(inputs, (labels + 1) % 4)
    chances = classifier.predict_proba(inputs)
    classifier.set_params(device="cpu").save(tmp_path / "saved")
    np.testing.assert_allclose(
        imm.IncrementalClassifier.load(tmp_path / "saved").predict_proba(inputs), chances, atol=1e-4
    )


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell, self.head = kind(4, 16, batch_first=True), nn.Linear(16, 2)

    def forward(self, inputs):
        return self.head(self.cell(inputs)[0][:, -1])


def with_batch_norm():
    stages = [(nn.Conv2d(width, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()) for width in (3, 8)]
    return nn.Sequential(*sum(stages, ()), nn.Flatten(), nn.Linear(32, 2))


NETWORKS = {
    "mlp": (lambda: mlp([12], 2, [32]), (12,), {}),
    "plain head": (lambda: mlp([12], 2, [32]), (12,), {"plain_head": True}),
    "batch norm": (with_batch_norm, (3, 8, 8), {"decay": 0.9}),
    "pretrained": (with_batch_norm, (3, 8, 8), {"pretrained": True, "task_identity": True}),
    "rnn": (lambda: Recurrent(nn.RNN), (3, 4), {}),
    "lstm": (lambda: Recurrent(nn.LSTM), (3, 4), {}),
    "gru": (lambda: Recurrent(nn.GRU), (3, 4), {}),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_auto_learns_with_a_network_of_ones_own(device, name):
    make, shape, options = NETWORKS[name]
    model, posterior = make().to(device), None
    for seed, classes in enumerate(BATCHES):
        task = examples(classes, shape, seed=seed), examples(classes, shape, 48, seed + 10)
        posterior = imm.learn_task(model, posterior, classes, *task, QUICK, **options)
    assert {tensor.device for tensor in model.state_dict().values()} == {device}
    test = examples([0, 1, 2, 3], shape, seed=9)
    found, on_cpu = imm.score(model, test), imm.score(imm.restore(make(), posterior), test)
    assert found.accuracy > 0.9 and found == pytest.approx(on_cpu, abs=1e-4)


def test_auto_anchors_a_permuted_task(device):
    model, posterior, task = mlp([24], 2, [32]).to(device), None, examples([0, 1], (24,))
    for seed in range(2):
        posterior = imm.learn_task(model, posterior, "ab", task.permute(seed), task.permute(seed), QUICK)
    assert posterior.details["shift"] > 0.8
    assert min(imm.score(model, task.permute(seed)).accuracy for seed in range(2)) > 0.95


def test_moments_and_head_equal_the_cpus_even_if_the_user_allows_tf32(device, tf32_allowed):
    model, task = cnn([3, 8, 8], 4, 16, 32), examples([0, 1, 2, 3], (3, 8, 8))
    expected, found = (
        imm.learn_task(copy.deepcopy(model).to(place), None, "abcd", task, task, method="untrained")
        for place in ("cpu", device)
    )
    for group, tolerance in (("moments", 2e-5), ("readout", 2e-3)):
        for name, tensor in getattr(expected, group).items():
            assert (getattr(found, group)[name] - tensor).float().norm() <= tolerance * tensor.float().norm(), name
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("name", sorted(LEARNERS.keys() - {"auto", "frozen", "untrained"}))
def test_each_learner_learns_a_second_task(device, name, monkeypatch):
    monkeypatch.setattr("imm.methods.pathnet.LEAST_GENERATIONS", 1)
    method = LEARNERS[name]()
    model = (method.own_model([12]) if method.own_model else mlp([12], 2, [32])).to(device)
    state = imm.State(imm.Posterior(model.state_dict()))
    for classes in ([0, 1], [2, 3]):
        task = examples(classes, (12,))
        run = imm.DirectRunner(model, classes, task, task, replace(QUICK, epochs=4), task_identity=True)
        if not (state.tasks or method.own_model):
            state = starting_state(model, run.task.classes, task, 0)
        state = method.learn(state, run.task, run)
    assert imm.score(model.to(device), task.relabel(torch.tensor([2, 3])), [[2, 3]]).accuracy > 0.9


@pytest.mark.parametrize("name", ["mlp", "cnn", "lstm"])
def test_the_fisher_equals_a_float64_loop(device, name):
    model, inputs, labels = build(name)
    expected = loop_fisher(model, inputs, labels)
    fisher = imm.estimate_fisher(model.to(device), [(inputs, labels)])
    assert_same_fisher({name: value.cpu() for name, value in fisher.items()}, expected)


def test_statistics_and_every_merge_equal_the_cpus(device):
    models, batches = [cnn([3, 8, 8], 3, 4, 8) for _ in range(3)], [blobs([0, 1, 2], (3, 8, 8), 64)]

    def measured(model, estimator):
        fisher, covariances = imm.estimate_fisher(model, batches, estimator), imm.estimate_covariances(model, batches)
        return imm.Posterior(model.state_dict(), fisher, covariances, classes="abc")

    expected, found = (
        [measured(model.to(place), one) for model, one in zip(models, ("exact", "sampled", "empirical"), strict=True)]
        for place in ("cpu", device)
    )
    for name, rule in MERGES.items():
        merged = [imm.merge(tasks, name, base=base if rule.from_base else None) for base, *tasks in (expected, found)]
        imm.load_posterior(models[0], merged[1])
        state = {key: value.cpu() for key, value in models[0].state_dict().items()}
        torch.testing.assert_close(state, dict(merged[0].mean), rtol=1e-3, atol=1e-4, msg=name)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_float32_training_equals_the_cpus(device, optimizer):
    models = [model := mlp([1, 8, 8], 2, [16], input_dropout=0, dropout=0), copy.deepcopy(model).to(device)]
    settings = imm.Training(2, 32, optimizer, precision="float32", augment=True, mirror=True)
    for one in models:
        imm.train(one, examples([0, 1], (1, 8, 8)), settings, penalties=[imm.L2Transfer(one, 0.1)])
    torch.testing.assert_close(models[1].cpu().state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["auto", "l2+drop", "ewc", "lwf"])
def test_the_host_does_not_wait_in_a_training_step(device, waits_in, name):
    method, task = LEARNERS[name](), examples([0, 1], (3, 8, 8), 64)

    def waits_with(batch_size):
        model = with_batch_norm().to(device)
        state = starting_state(model, "ab", task, 0)
        run = imm.DirectRunner(model, "ab", task, task, replace(QUICK, epochs=1, batch_size=batch_size))
        if name == "auto":
            layout = run(method.features(), state.weights)
            return waits_in(lambda: method.train(state, run.task, layout, run))
        state, run = method.learn(state, run.task, run), replace(run, classes="cd")
        return waits_in(lambda: method.learn(state, run.task, run))

    waits_with(8)  # the first also moves the examples
    assert 0 < waits_with(4) == waits_with(8)


@pytest.mark.parametrize("kind", [table, images, texts])
def test_the_host_does_not_wait_for_a_batch(device, waits_in, kind, tmp_path, monkeypatch):
    monkeypatch.setattr("imm.data.stores.InputPool.batches_per_chunk", lambda *_: 1)
    inputs, labels = kind([0, 1], 0)
    options = Options(plain_tables=False, encoder=write_encoder(tmp_path) if kind is texts else None, centred=True)
    task, preprocessing, _ = read_examples(inputs, labels.numpy(), options)
    model = build_model(options.encoder or "mlp", preprocessing.factory_shape, 2).to(device)
    few = task.train.select(torch.arange(8))
    waits = [waits_in(partial(imm.train, model, few, imm.Training(1, size))) for size in (4, 4, 2)]
    assert 0 < waits[1] == waits[2]
