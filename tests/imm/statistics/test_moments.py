import pytest
import torch

from imm.statistics.discriminant import Discriminant
from imm.statistics.drift import Drift
from imm.statistics.moments import Moments
from imm.symmetric import pack, packed_gram, quadratic_form, trace, unpack


def gaussians(count=90, width=7, classes=3):
    labels = torch.arange(count) % classes
    return 2 * torch.randn(classes, width)[labels] + torch.randn(count, width), labels


def assert_same(one, other):
    assert one.classes == other.classes
    for name in ("counts", "sizes", "means", "scatter"):
        torch.testing.assert_close(getattr(one, name), getattr(other, name), atol=1e-3, rtol=1e-4)


def test_moments_by_hand():
    moments = Moments.measure("ab", torch.tensor([[0.0, 0], [2, 4], [5, 5]]), torch.tensor([0, 0, 1]))
    assert moments.counts.tolist() == [2, 1] and moments.means.tolist() == [[1, 2], [5, 5]]
    assert unpack(moments.scatter, 2).tolist() == [[2, 4], [4, 8]]


@pytest.mark.parametrize("width", [1, 64, 65, 700])
def test_a_symmetric_matrix_is_kept_as_its_upper_half(width):
    rows = torch.randn(10, width)
    torch.testing.assert_close(unpack(packed_gram(rows), width), rows.T @ rows, atol=1e-4, rtol=1e-4)
    assert len(pack(rows.T @ rows)) <= width * (width + 64) / 2


@pytest.mark.parametrize("seed", range(5))
def test_any_cut_into_tasks_gives_the_moments_of_all(seed):
    torch.manual_seed(seed)
    features, labels = gaussians()
    parts = torch.randperm(90).tensor_split(torch.randperm(88)[:3].add(1).sort().values)
    first, *others = (Moments.measure("abc", features[rows], labels[rows]) for rows in parts)
    assert_same(sum(others, first), Moments.measure("abc", features, labels))


def test_classes_are_matched_by_name_and_joined_exactly():
    features, labels = gaussians()
    both = Moments.measure("ab", features[labels < 2], labels[labels < 2])
    both += Moments.measure("c", features[labels == 2], torch.zeros(30).long())
    assert_same(both, Moments.measure("abc", features, labels))
    assert_same(both.renamed({"c": "a"}), Moments.measure("ab", features, labels % 2))


def test_decay_weighs_examples_and_counts_their_effective_number():
    one = Moments.measure("a", torch.tensor([[0.0], [0]]), torch.zeros(2).long())
    summed = one.decayed(0.5) + Moments.measure("a", torch.tensor([[3.0], [3]]), torch.zeros(2).long())
    assert (summed.counts.item(), summed.means.item()) == (3, 2)
    assert summed.sizes.item() == pytest.approx(3**2 / (2 * 0.25 + 2))
    assert summed.scatter.item() == pytest.approx(4 + 2)


def reference_scores(features, labels, point, ridge, total):
    """The slow way, in float64."""
    features, means = features.double(), torch.stack([features[labels == one].double().mean(0) for one in range(3)])
    centred = features - means[labels]
    precision = torch.linalg.inv(centred.T @ centred / total + ridge * torch.eye(features.shape[1]))
    return -(((point - means) @ precision) * (point - means)).sum(1) / 2


@pytest.mark.parametrize(("count", "width"), [(90, 7), (24, 60)])
def test_left_out_scores_equal_a_refit_without_the_example(count, width):
    features, labels = gaussians(count, width)
    moments = Moments.measure("abc", features, labels)
    discriminant = Discriminant(moments, ridge=0.3)
    ridge = 0.3 * unpack(moments.scatter, width).diagonal().mean().item() / count
    scores, _ = discriminant.left_out(features, labels, spread=0.0)
    served = torch.nn.functional.linear(features, *discriminant.rows(0.0))
    for row in range(6):
        others = torch.arange(count) != row
        for found, rows in ((scores, others), (served, slice(None))):
            wanted = reference_scores(features[rows], labels[rows], features[row], ridge, count).float()
            torch.testing.assert_close(found[row] - found[row, 0], wanted - wanted[0], atol=1e-2, rtol=1e-3)


def test_a_small_class_is_not_crowded_out_by_a_large_one():
    centres, labels = 0.25 * torch.randn(2, 200), torch.tensor([0] * 300 + [1] * 6)
    features = centres[labels] + torch.randn(306, 200)
    discriminant = Discriminant(Moments.measure("ab", features, labels), ridge=3.0)
    spread, fresh = discriminant.left_out(features, labels)[1], centres[1] + torch.randn(500, 200)
    plain, allowed = (torch.nn.functional.linear(fresh, *discriminant.rows(one)).argmax(1) for one in (0.0, spread))
    assert allowed.float().mean() > max(0.8, plain.float().mean() + 0.2)


def test_a_class_that_is_not_served_leaves_no_row():
    features, labels = gaussians(5, classes=2)
    weight, bias = Discriminant(Moments.measure("ab", features, labels), 1.0, least_examples=3).rows(0.0)
    assert not weight[1].any() and bias[1] < -1000 < bias[0]


def test_an_affine_drift_carries_the_moments_of_classes_that_it_never_saw():
    (features, labels), current = gaussians(300), 3 * torch.randn(500, 7)
    matrix, offset = torch.eye(7) + 0.2 * torch.randn(7, 7), torch.randn(7)
    drift = Drift.of(Drift.fit(current, current @ matrix + offset, ridge=1e-3, rank=512).stored())
    carried, wanted = (
        drift(Moments.measure("abc", features, labels)),
        Moments.measure("abc", features @ matrix + offset, labels),
    )
    assert drift.error < 1e-3
    torch.testing.assert_close(carried.means, wanted.means, atol=0.03, rtol=0)
    assert (carried.scatter - wanted.scatter).norm() < 0.01 * wanted.scatter.norm()


def test_what_a_drift_cannot_predict_widens_the_covariance():
    before = torch.randn(2000, 4)
    drift = Drift.fit(before, before + torch.randn(2000, 4), ridge=1.0, rank=4)
    carried = drift(Moments.measure("a", before, torch.zeros(2000).long()))
    assert drift.error.item() == pytest.approx(0.5, abs=0.05)
    torch.testing.assert_close(unpack(carried.scatter, 4).diagonal() / 2000, torch.full((4,), 2.0), atol=0.2, rtol=0)


def test_features_that_do_not_vary_give_no_drift():
    moments = Moments.measure("abc", *gaussians())
    assert_same(Drift.fit(torch.ones(3, 7), torch.ones(3, 7), 1.0, 8)(moments), moments)


@pytest.mark.parametrize("width", [1, 64, 65, 200])
def test_a_packed_matrix_gives_its_trace_and_quadratic_form(width):
    torch.manual_seed(width)
    examples, rows = torch.randn(9, width).double(), torch.randn(3, width).double()
    matrix = examples.T @ examples
    torch.testing.assert_close(trace(pack(matrix), width), matrix.trace())
    torch.testing.assert_close(quadratic_form(pack(matrix), rows), rows @ matrix @ rows.T)


@pytest.mark.parametrize("width", [5, 70, 600])
def test_a_drift_carries_the_scatter_as_its_matrix_does(width):
    torch.manual_seed(width)
    features = torch.randn(40, width).double()
    moments = Moments.measure("ab", features, torch.arange(40) % 2)
    drift = Drift.fit(features, features.tanh().roll(1, 1), 1.0, 16)
    matrix = torch.eye(width).double() + drift.basis @ drift.slopes
    noise = drift.noise.T @ drift.noise + drift.rest.diag()
    expected = matrix.T @ unpack(moments.scatter, width) @ matrix + 40 * noise
    torch.testing.assert_close(unpack(drift(moments).scatter, width), expected)
