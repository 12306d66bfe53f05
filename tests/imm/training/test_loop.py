import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from imm import ImmError, L2Transfer, Training, from_tensors, score, train
from imm.hardware import fast_products, pick_device, pick_precision
from imm.training.dropout import dropout_mask, fast_dropout


def blobs(count=64):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(count) % 2
    return torch.randn(count, 4, generator=generator) + 3 * labels[:, None], labels


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_equals_a_plain_float64_loop_with_the_penalty_in_the_loss(optimizer):
    inputs, labels = blobs()
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    reference, anchor = copy.deepcopy(model).double(), copy.deepcopy(model).double().requires_grad_(False)
    settings = Training(5, 64, optimizer, 0.05, precision="float32")
    train(model, from_tensors(inputs, labels), settings, penalties=[L2Transfer(model, 0.3)])
    plain = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer](reference.parameters(), 0.05)
    for _ in range(5):
        pairs = zip(reference.parameters(), anchor.parameters(), strict=True)
        loss = nn.functional.cross_entropy(reference(inputs.double()), labels)
        plain.zero_grad()
        (loss + 0.3 * sum((now - old).square().sum() for now, old in pairs)).backward()
        plain.step()
    torch.testing.assert_close(model.state_dict(), reference.float().state_dict(), rtol=1e-3, atol=1e-4)


def test_bfloat16_products_keep_float32_weights():
    model, examples, seen = (
        nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 2)),
        from_tensors(*blobs()),
        set(),
    )
    with model[0].register_forward_hook(lambda layer, inputs, output: seen.add(output.dtype)):
        train(model, examples, Training(20, 16, learning_rate=0.03, precision="bfloat16"))
    assert seen == {torch.bfloat16}
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert score(model, examples).accuracy > 0.95


def test_a_diverging_loss_stops_in_its_epoch():
    inputs, labels = blobs()
    model, calls = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)), []
    with pytest.raises(ImmError, match=r"diverged.*learning_rate \(now 1e\+30\)"):
        train(
            model,
            from_tensors(inputs, labels),
            Training(100, 8, "sgd", 1e30),
            progress=lambda *one: calls.append(one),
        )
    assert not calls


SEEDED = """
import hashlib, torch, imm
from imm.models.builtin import mlp
torch.manual_seed(0)
model, examples = mlp([6], 2, [16]), imm.from_tensors(torch.randn(40, 6), torch.arange(40) % 2)
torch.seed()
imm.train(model, examples, imm.Training(2, 8), seed=5)
print(hashlib.sha256(model.head.weight.detach().numpy().tobytes()).hexdigest())
"""


def test_the_same_seed_gives_the_same_bits_in_another_process(capsys):
    exec(SEEDED, {})
    other = subprocess.run([sys.executable, "-c", SEEDED], capture_output=True, text=True, check=True)
    assert other.stdout == capsys.readouterr().out


@pytest.mark.parametrize(
    ("batch_norm", "variance", "moves"), [("match", 2, True), ("freeze", 2, False), ("freeze", 1, True)]
)
def test_batch_norm_and_a_last_batch_of_one(batch_norm, variance, moves):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()
    model[0].running_var.fill_(variance)
    state = torch.get_rng_state()
    train(model, from_tensors(*blobs(9)), Training(1, 4, batch_norm=batch_norm))
    assert bool(model[0].running_mean.any()) == moves
    assert not model[0].training
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("rate", [0.0, 0.2, 0.5])
def test_masks_drop_the_rate_and_keep_the_mean(rate):
    torch.manual_seed(0)
    mask = dropout_mask(torch.ones(()), (400, 501), rate)
    assert mask.eq(0).float().mean().item() == pytest.approx(rate, abs=0.005)
    assert mask.mean().item() == pytest.approx(1, abs=0.01)


def test_masks_are_independent_between_draws_and_within_a_large_one():
    torch.manual_seed(0)
    first, second = (dropout_mask(torch.ones(()), (3, 2**20), 0.5) for _ in range(2))
    correlations = torch.cat([first, second]).corrcoef() - torch.eye(6)
    assert correlations.abs().max() < 0.01


def test_fast_products_keep_float32s_precision_and_restore_the_setting():
    left, right = torch.randn(2, 300, 300, generator=torch.Generator().manual_seed(0))
    before = torch.backends.mkldnn.matmul.fp32_precision
    with fast_products():
        product = left @ right
    assert (product - left.double() @ right.double()).abs().max() < 1e-3
    assert torch.backends.mkldnn.matmul.fp32_precision == before


class Convolutional(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.convolution, self.head, self.flatten = nn.Conv2d(2, 3, 2), nn.Linear(12, 2), flatten

    def forward(self, images):
        return self.head(getattr(self.convolution(images).tanh(), self.flatten)(len(images), -1))


@pytest.mark.parametrize("flatten", ["view", "reshape"])
def test_convolutions_equal_a_plain_loop_over_two_calls_with_one_optimiser(flatten):
    torch.manual_seed(0)
    model, images, labels = Convolutional(flatten), torch.randn(8, 2, 3, 3), torch.arange(8) % 2
    reference = copy.deepcopy(model).double()
    optimizer, plain = (
        torch.optim.Adam(model.parameters(), 0.01, fused=True),
        torch.optim.Adam(reference.parameters(), 0.01),
    )
    for _ in range(2):
        train(model, from_tensors(images, labels), Training(3, 8, precision="float32"), optimizer=optimizer)
    for _ in range(6):
        plain.zero_grad()
        nn.functional.cross_entropy(reference(images.double()), labels).backward()
        plain.step()
    torch.testing.assert_close(model.state_dict(), reference.float().state_dict(), rtol=1e-3, atol=1e-4)
    assert model.convolution.weight.is_contiguous()


def test_fast_dropout_is_off_in_evaluation_and_leaves_no_trace():
    model = nn.Sequential(nn.Dropout(0.5))
    with fast_dropout(model):
        assert model(torch.ones(100)).unique().tolist() == [0, 2]
        assert model.eval()(torch.ones(100)).unique().tolist() == [1]
    assert "forward" not in vars(model[0])


def test_devices_and_precision():
    assert pick_device("cpu").type == "cpu"
    assert pick_precision("auto", torch.device("mps")) == "float32"
    with pytest.raises(ImmError, match="'cuda:99' is not available"):
        pick_device("cuda:99")
