import copy

import pytest
import torch

import imm
from imm.models.builtin import cnn, mlp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def examples(seed=0):
    labels = torch.arange(256) % 2
    noise = torch.randn(256, 1, 8, 8, generator=torch.Generator().manual_seed(seed))
    return imm.from_tensors(noise + labels.view(-1, 1, 1, 1) * (1 + seed), labels)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_float32_training_equals_the_cpus(optimizer):
    model = mlp([1, 8, 8], 2, [16], input_dropout=0, dropout=0)
    on_gpu = copy.deepcopy(model).cuda()
    for one in (model, on_gpu):
        settings = imm.Training(2, 32, optimizer, precision="float32")
        imm.train(one, examples(), settings, penalties=[imm.L2Transfer(one, 0.1)])
    torch.testing.assert_close(on_gpu.cpu().state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


def test_the_default_precision_learns_with_drop_transfer():
    model, seen = cnn([1, 8, 8], 2, 4, 16).cuda(), examples()
    with imm.drop_transfer(model, 0.2, next(seen.batches(2, device="cuda"))[0]):
        imm.train(model, seen, imm.Training(10, 32, learning_rate=0.01))
    assert imm.score(model, seen).accuracy > 0.95


def test_auto_learns_two_tasks():
    model, posterior = mlp([1, 8, 8], 2, [32]).cuda(), None
    for seed, classes in enumerate([["none", "dim"], ["none", "bright"]]):
        posterior = imm.learn_task(model, posterior, classes, examples(seed), examples(seed))
    assert imm.score(model, examples()).accuracy > 0.9
