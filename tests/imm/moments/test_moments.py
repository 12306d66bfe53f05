import copy
import math

import pytest
import torch
from torch import nn

from imm import ImmError, Posterior
from imm.moments import classes
from imm.moments.carry import Carry
from imm.moments.classes import Moments
from imm.moments.estimate import estimate_accuracy
from imm.moments.heads import use_moment_head
from imm.moments.linear import NEVER, linear_rows, ridge_of
from imm.moments.quadratic import DEGREES_OF_FREEDOM, QuadraticHead


def cloud(count=600, width=4, seed=0):
    torch.manual_seed(seed)
    labels = torch.arange(count) % 3
    return torch.randn(count, width) * (1 + labels[:, None]) + 8 * torch.eye(3, width)[labels], labels


def moments_of(features, labels, rows=3):
    return Moments.empty(rows, features.shape[1]).add([(features, labels)])


def posterior_of(moments, head):
    state = dict(zip(("weight", "bias"), linear_rows(moments), strict=True))
    names = "abcd"[: len(moments.counts)]
    return Posterior(state, moments=moments.tensors(), classes=names, details={"head": head})


def test_by_hand():
    moments = moments_of(torch.tensor([[1.0], [3.0], [7.0]]), torch.tensor([0, 0, 1]))
    assert moments.counts.tolist() == [2, 1, 0]
    assert moments.means.flatten().tolist() == [2, 7, 0]
    assert moments.covariances.flatten().tolist() == [1, 0, 0]
    assert moments.pooled().item() == pytest.approx(2 / 3)


@pytest.mark.parametrize("most", [2**25, 40, 1])
def test_returning_and_new_classes_give_the_moments_of_all_examples(monkeypatch, most):
    monkeypatch.setattr(classes, "MOST_NUMBERS", most)
    features, labels = cloud()
    features += 100
    early = (labels < 2) & (torch.arange(600) < 100)
    moments = moments_of(features[early], labels[early], 2).grown(3).add([(features[~early], labels[~early])])
    own = [features[labels == label].double() for label in range(3)]
    covariances = torch.stack([one.T.cov(correction=0) for one in own]).float()
    expected = covariances.mean(0, keepdim=True) if most < 48 else covariances
    torch.testing.assert_close(moments.means, torch.stack([one.mean(0) for one in own]).float())
    torch.testing.assert_close(moments.covariances, expected, atol=1e-3, rtol=0)


def test_decay_favours_recent_examples():
    moments = moments_of(torch.zeros(4, 1), torch.zeros(4).long()).decayed(0.25)
    assert moments.add([(torch.ones(1, 1), torch.zeros(1).long())]).means[0].item() == 0.5
    # Four examples of weight 1/8 and one of weight 1/2.
    assert moments.add([(torch.ones(1, 1), torch.zeros(1).long())]).sizes[0].item() == pytest.approx(
        1 / (4 / 64 + 1 / 4)
    )
    with pytest.raises(ImmError, match="decay"):
        moments.decayed(0)


def test_carry_follows_a_linear_change_to_classes_that_it_never_saw():
    features, labels = cloud(6000)
    moved = features @ (torch.eye(4) + 0.05 * torch.randn(4, 4)) + 1
    carry = Carry.fit(features[labels == 2], moved[labels == 2])
    carried, true = carry(moments_of(features, labels, 4)), moments_of(moved, labels, 4)
    torch.testing.assert_close(carried.tensors(), true.tensors(), atol=0.2, rtol=0.05)
    assert carry.error(features, moved, true) < 0.01


def test_carry_error_is_about_one_for_unrelated_features():
    features, labels = cloud()
    noise = 3 * torch.randn(600, 4)
    carry = Carry.fit(features[:300], noise[:300])
    assert carry.error(features[300:], noise[300:], moments_of(noise, labels)) == pytest.approx(1, abs=0.1)


def test_linear_head_by_hand():
    moments = Moments(
        torch.tensor([9.0, 0, 90]), torch.tensor([[1.0], [0], [5]]), torch.ones(3, 1, 1), torch.tensor([9.0, 0, 90])
    )
    weight, bias = linear_rows(moments)
    assert (weight.flatten() * 1.01).tolist() == pytest.approx([-2, 0, 2])
    fitted = 1 / 1.01
    handicap = 99 * fitted / (97 - fitted) * (1 / 10 - 1 / 91) / 4
    assert bias.tolist() == pytest.approx([4 / 1.01 + handicap, NEVER, -8 / 1.01 - handicap])


def test_linear_head_without_a_bias_and_with_one_example_a_class():
    features, labels = cloud()
    (weight,) = linear_rows(moments_of(features, labels), has_bias=False)
    assert ((features @ weight.T).argmax(1) == labels).float().mean() > 0.95
    rows = linear_rows(moments_of(features[:3], labels[:3]))
    assert nn.functional.linear(features[:3], *rows).argmax(1).tolist() == [0, 1, 2]


def test_quadratic_head_is_students_t():
    features, labels = cloud()
    moments, expected = moments_of(features, labels, 4), []
    for row in range(3):
        shape = moments.covariances[row].lerp(moments.pooled(), (4 / 204) ** 2).double()
        shape += ridge_of(moments) * torch.eye(4)
        offset = (features - moments.means[row]).double()
        distance = (offset @ shape.inverse() * offset).sum(1)
        expected.append(-(DEGREES_OF_FREEDOM + 4) / 2 * (distance / DEGREES_OF_FREEDOM).log1p() - shape.logdet() / 2)
    found = QuadraticHead(moments)(features)
    torch.testing.assert_close(found.softmax(1)[:, :3], torch.stack(expected, 1).softmax(1).float())
    assert (found[:, 3] == NEVER).all()


def test_a_layer_answers_with_the_quadratic_head_and_keeps_its_state_dict():
    features, labels = cloud()
    moments, layer = moments_of(features, labels), nn.Linear(4, 3)
    plain = layer(features)
    use_moment_head(layer, posterior_of(moments, "quadratic"))
    assert torch.equal(copy.deepcopy(layer)(features), QuadraticHead(moments)(features))
    assert list(layer.state_dict()) == ["weight", "bias"]
    use_moment_head(layer, posterior_of(moments, "linear"))
    assert torch.equal(layer(features), plain)


@pytest.mark.parametrize("head", ["linear", "quadratic"])
def test_estimate_is_the_gaussian_tail(head):
    moments = Moments(
        torch.tensor([1e3, 1e3, 0]), torch.tensor([[-1.0], [1], [0]]), torch.ones(3, 1, 1), torch.tensor([1e3, 1e3, 0])
    )
    posterior, expected = posterior_of(moments, head), (1 + math.erf(0.5**0.5)) / 2
    assert estimate_accuracy(posterior) == pytest.approx({"a": expected, "b": expected}, abs=0.05)
    assert estimate_accuracy(posterior, [[0], [1]]) == {"a": 1, "b": 1}


def test_estimate_is_not_fooled_by_more_features_than_examples():
    torch.manual_seed(0)
    centres, spreads = 0.15 * torch.randn(4, 300), torch.rand(300) + 0.5
    labels = torch.arange(8000) % 4
    features = centres[labels] + spreads * torch.randn(8000, 300)
    moments = moments_of(features[:160], labels[:160], 4)
    right = nn.functional.linear(features, *linear_rows(moments)).argmax(1) == labels
    estimate = sum(estimate_accuracy(posterior_of(moments, "linear")).values()) / 4
    assert right[:160].all()
    assert estimate == pytest.approx(right[160:].float().mean().item(), abs=0.08)


@pytest.mark.parametrize("decay", [1, 1e-3])
def test_a_small_or_long_past_class_is_neither_crowded_out_nor_favoured(decay):
    torch.manual_seed(0)
    labels = torch.arange(4000) % 2
    features = 0.2 * torch.randn(2, 200)[labels] + torch.randn(4000, 200)
    moments = moments_of(features[0:40:2], labels[0:40:2], 2).decayed(decay).add([(features[1:600:2], labels[1:600:2])])
    right = nn.functional.linear(features, *linear_rows(moments)).argmax(1) == labels
    true = {"a": right[600::2].float().mean().item(), "b": right[601::2].float().mean().item()}
    assert min(true.values()) > 0.7
    assert estimate_accuracy(posterior_of(moments, "linear")) == pytest.approx(true, abs=0.15)


def test_estimate_of_a_head_without_a_bias():
    torch.manual_seed(0)
    labels = torch.arange(200) % 2
    moments = moments_of(torch.randn(2, 100)[labels] + torch.randn(200, 100), labels, 2)
    (weight,) = linear_rows(moments, has_bias=False)
    posterior = Posterior({"weight": weight}, moments=moments.tensors(), classes="ab", details={"head": "linear"})
    assert min(estimate_accuracy(posterior).values()) > 0.99
