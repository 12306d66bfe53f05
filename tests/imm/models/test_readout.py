"""The served head's softening, and the novelty score."""

import math

import pytest
import torch

from imm.models.classifier import NEVER, LinearHead
from imm.models.novelty import RIDGE, Misfit
from imm.statistics.discriminant import Discriminant
from imm.statistics.moments import Moments


def test_scores_are_softened_before_the_priors_are_added():
    tensors = {"weight": torch.eye(3), "bias": torch.zeros(3), "rows": torch.arange(3), "trust": torch.zeros(3)}
    bent = tensors | {"knee": torch.tensor([4.0]), "offset": torch.tensor([1.0, 0, NEVER])}
    features = torch.tensor([[3.0, -3, 0]])
    assert LinearHead(tensors)(features, features).tolist() == [[3, -3, 0]]
    # asinh(3/4) is log 2.
    assert LinearHead(bent)(features, features)[0].tolist() == pytest.approx([1 + math.log(16), -math.log(16), NEVER])


def test_the_misfit_of_two_classes_by_hand():
    means = torch.tensor([[-2.0, 0], [2, 0]])
    bias, points = torch.tensor([-2.0, -2]), torch.tensor([[2.0, 0], [2, 9], [0, 0], [5, 0]])
    # The scores' one variance is 8 and the classes' squared length 4, so a step of 1, which is usual, is this far.
    step = 3 * math.sqrt(8 / (8 + 4 * RIDGE) / 4)
    found = Misfit(means, bias, means, 3)(points @ means.T + bias) + step
    assert found.tolist() == pytest.approx([-0.5, -0.5, 2 * step + 0.5, 3 * step - 2], abs=2e-3)


@pytest.mark.parametrize("classes", [1, 3, 12])
def test_the_misfit_is_a_mahalanobis_distance_that_ignores_what_all_scores_share(classes):
    labels = torch.arange(600) % classes
    features = (3 * torch.randn(classes, 8)[labels] + torch.randn(600, 8)).double()
    discriminant = Discriminant(moments := Moments.measure("abcdefghijkl"[:classes], features, labels), 0.1)
    (weight, bias), inputs = discriminant.rows(0), 3 * torch.randn(20, 8).double()
    gram = (moments.means - moments.means.mean(0)) @ weight.T
    lengths = gram.diagonal().clamp_min(1e-6)
    precision = (gram + RIDGE * lengths.mean() * torch.eye(classes)).inverse() / lengths.mean()
    gaps = (inputs[:, None] - moments.means) @ weight.T
    distances = 3 * torch.einsum("nki,ij,nkj->nk", gaps, precision, gaps).sqrt().amin(1)
    misfit, scores = Misfit(weight.float(), bias.float(), moments.means.float(), 3), inputs @ weight.T + bias
    for shifted in (scores, scores + 5 * (classes > 1)):
        expected = distances - 3 * (precision @ gram).trace().sqrt() - (shifted / lengths).amax(1)
        torch.testing.assert_close(misfit(shifted.float()).double(), expected, atol=5e-3, rtol=1e-3)
