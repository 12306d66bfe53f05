import math

import pytest
import torch

from imm import Posterior
from imm.evaluation.geometry import Plane, fisher_overlap
from imm.evaluation.reliability import draws, reliability_of


def test_calibration_by_hand():
    probabilities = torch.tensor([[0.95, 0.05], [0.95, 0.05], [0.25, 0.75], [0.25, 0.75]])
    found = reliability_of(probabilities, torch.tensor([0, 1, 1, 1]))
    assert (found.accuracy, found.error) == pytest.approx((0.75, (0.45 + 0.25) / 2))
    assert found.loss == pytest.approx(-math.log(0.95 * 0.05 * 0.75 * 0.75) / 4)


def test_draws_have_the_posteriors_moments():
    posterior = Posterior({"w": torch.full((20_000,), 3.0)}, variance={"w": torch.full((20_000,), 4.0)})
    (drawn,) = draws(posterior, 1)
    assert (drawn["w"].mean().item(), drawn["w"].std().item()) == pytest.approx((3, 2), abs=0.05)


def test_plane_by_hand():
    points = [{"w": torch.tensor(one)} for one in ([1.0, 1, 1], [1.0, 3, 1], [4.0, 2, 1])]
    plane = Plane(points, points[2])
    assert plane.coordinates(points[1]) == pytest.approx([2, 0], abs=1e-6)
    assert plane.coordinates({"w": torch.tensor([4.0, 2, 9])}) == pytest.approx([1, 3])
    assert plane.at(1, 3)["w"].tolist() == pytest.approx([4, 2, 1])


def test_overlap_by_hand():
    first, second, third = ({"w": torch.tensor(one)} for one in ([2.0, 0], [0.0, 5], [3.0, 3]))
    assert [fisher_overlap(first, other) for other in (first, second, third)] == pytest.approx([1, 0, 0.5**0.5])
