import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from imm import ImmError, Posterior, load_posterior, merge


def scalar(value, fisher=None, **more):
    return Posterior(
        {"w": torch.tensor([float(value)])},
        fisher is not None and {"w": torch.tensor([float(fisher)])},
        **more,
    )


def random_posteriors(seed, count):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"a": (3, 4), "b": (5,), "c": ()}
    return [
        Posterior(
            {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()},
            {name: torch.rand(shape, generator=generator) ** 4 for name, shape in shapes.items()},
        )
        for _ in range(count)
    ]


def with_head(classes, rows):
    weight = torch.tensor(rows, dtype=torch.float32)[:, None]
    state = {"head.weight": weight, "head.bias": weight[:, 0].clone()}
    return Posterior(state, {name: torch.ones_like(value) for name, value in state.items()}, classes=classes)


@pytest.mark.parametrize(("method", "expected"), [("mean", 2.0), ("mode", 1.5)])
def test_hand_computed_merge_as_reloaded(tmp_path, method, expected):
    merge([scalar(1, 3), scalar(3, 1)], method).save(tmp_path / "merged")
    assert Posterior.load(tmp_path / "merged").mean["w"].item() == pytest.approx(expected, rel=1e-6)


def test_hand_computed_variances():
    inputs = [scalar(1, 3, count=1), scalar(3, 1, count=3)]
    assert merge(inputs, "mean", variance=True, prior=1).variance["w"].item() == 0.25 + 1
    assert merge(inputs, "mode", variance=True, prior=2).variance["w"].item() == pytest.approx(1 / 5)
    with pytest.raises(ImmError, match="no count"):
        merge([scalar(1, 3), scalar(3, 1)], variance=True)


def test_zero_fishers_give_the_mean_and_scale_changes_nothing():
    assert merge([scalar(1, 0), scalar(3, 0)]).mean["w"].item() == 2
    assert merge([scalar(1, 3e-12), scalar(3, 1e-12)]).mean["w"] == merge([scalar(1, 3), scalar(3, 1)]).mean["w"]


def test_mean_needs_no_fisher_and_mode_says_so():
    assert merge([scalar(1), scalar(3)], "mean", 0.75).mean["w"].item() == 2.5
    with pytest.raises(ImmError, match="Posterior 1 has no fisher"):
        merge([scalar(1), scalar(3)], "mode")


@pytest.mark.parametrize("method", ["mean", "mode"])
def test_buffers(method):
    def state(centre, steps):
        buffers = {
            "w": torch.ones(1),
            "bn.running_mean": torch.tensor([centre]),
            "bn.running_var": torch.tensor([0.5]),
            "steps": torch.tensor(steps),
            "mask": torch.tensor([True, False]),
            "causal": torch.tensor([0, -math.inf]),
        }
        return Posterior(buffers, {"w": torch.ones(1)})

    merged = merge([state(0.0, 3), state(2.0, 8)], method).mean
    assert merged["bn.running_mean"].item() == 1
    assert merged["bn.running_var"].item() == 0.5 + 1
    assert (merged["steps"].dtype, merged["steps"].item()) == (torch.int64, 8)
    assert merged["mask"].tolist() == [True, False]
    assert merged["causal"].tolist() == [0, -math.inf]


def test_tensors_match_by_name():
    first = Posterior({"a": torch.zeros(1), "b": torch.ones(1)})
    second = Posterior({"b": torch.ones(1), "a": torch.zeros(1)})
    assert {name: value.item() for name, value in merge([first, second], "mean").mean.items()} == {
        "a": 0,
        "b": 1,
    }


@pytest.mark.parametrize(
    ("second", "alpha", "message"),
    [
        (Posterior({"v": torch.ones(1)}), None, "no tensor 'v'"),
        (Posterior({"w": torch.ones(2)}, {"w": torch.ones(2)}), None, r"'w' has shape \[1\].*\[2\]"),
        (Posterior({"w": torch.ones(1)}, {"w": torch.ones(2)}), None, r"Fisher has \[2\]"),
        (scalar(math.nan, 1), None, "'w' holds NaN or infinity in posterior 2"),
        (scalar(1, math.nan), None, "Fisher of 'w' in posterior 2"),
        (scalar(1, -1), None, "Fisher of 'w' in posterior 2"),
        (scalar(1, 1), [1.5, -0.5], "not negative"),
        (scalar(1, 1), [1.0], "each of the 2 tasks"),
        (scalar(1, 1), [0, 0], "all zeros"),
        (scalar(1, 1), 2.0, "from 0 to 1"),
    ],
)
def test_bad_input_is_named(second, alpha, message):
    with pytest.raises(ImmError, match=message):
        merge([scalar(1, 1), second], "mode", alpha)


@pytest.mark.parametrize("method", ["mean", "mode"])
def test_bfloat16_merged_with_itself_keeps_its_bits(method):
    weight = torch.randn(1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[0] = -0.0
    posterior = Posterior({"w": weight}, {"w": weight.float().abs()})
    merged = merge([posterior] * 3, method).mean["w"]
    assert merged.dtype == torch.bfloat16
    assert torch.equal(merged.view(torch.int16), weight.view(torch.int16))


@pytest.mark.parametrize("method", ["mean", "mode"])
def test_head_rows_follow_class_names(method):
    merged = merge([with_head(["cat", "dog"], [1, 10]), with_head(["dog", "ant", "cat"], [20, 7, 3])], method)
    assert merged.classes == ("cat", "dog", "ant")
    assert merged.mean["head.bias"].tolist() == merged.mean["head.weight"][:, 0].tolist() == [2, 15, 7]


def test_a_class_keeps_its_row_when_its_only_task_has_no_weight():
    merged = merge([with_head(["cat"], [1]), with_head(["cat", "dog"], [3, 7])], "mode", [1, 0])
    assert merged.mean["head.bias"].tolist() == [1, 7]


def test_tied_weights_stay_tied(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    fisher = {name: torch.ones_like(value) for name, value in model.named_parameters()}
    for number in (1, 3):
        nn.init.constant_(model[0].weight, number)
        Posterior(model.state_dict(), fisher).save(tmp_path / str(number))
    merged = merge([Posterior.load(tmp_path / "1"), Posterior.load(tmp_path / "3")])
    assert merged.tied == {"1.weight": "0.weight"}
    load_posterior(model, merged)
    assert model[1].weight is model[0].weight
    assert model[1].weight.eq(2).all()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.lists(st.floats(0.01, 1), min_size=1, max_size=5))
def test_mode_equals_a_scalar_float64_reference(seed, alpha):
    posteriors = random_posteriors(seed, len(alpha))
    merged = merge(posteriors, "mode", alpha)
    epsilon, weights = merged.details["merge"]["epsilon"], [one / sum(alpha) for one in alpha]
    for name, tensor in merged.mean.items():
        for index, value in enumerate(tensor.flatten().tolist()):
            means = [one.mean[name].flatten()[index].item() for one in posteriors]
            fishers = [one.fisher[name].flatten()[index].item() for one in posteriors]
            precisions = [weight * (fisher + epsilon) for weight, fisher in zip(weights, fishers, strict=True)]
            expected = math.fsum(map(float.__mul__, precisions, means)) / math.fsum(precisions)
            assert value == pytest.approx(expected, rel=1e-6, abs=1e-7)
            assert min(means) <= value <= max(means)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from(["mean", "mode"]))
def test_folding_in_one_task_equals_merging_at_once(seed, method):
    posteriors = random_posteriors(seed, 4)
    folded = merge([merge(posteriors[:3], method, epsilon=1e-12), posteriors[3]], method, 0.25, epsilon=1e-12)
    torch.testing.assert_close(dict(folded.mean), dict(merge(posteriors, method, epsilon=1e-12).mean))


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("task-arithmetic", [1 + 3, 1 - 2, 1 + 3, 1, 1]),
        ("magmax", [1 + 4, 1 - 3, 1 + 2, 1, 1]),
        # Each task keeps only its largest fifth: the first its 4, the second its -3.
        ("ties", [1 + 4, 1 - 3, 1, 1, 1]),
    ],
)
def test_task_vectors_by_hand(method, expected):
    base = Posterior({"w": torch.ones(5)})
    tasks = [Posterior({"w": 1 + torch.tensor(vector)}) for vector in ([4.0, 1, 1, 0, 0], [-1.0, -3, 2, 0, 0])]
    assert merge(tasks, method, base=base, scale=1).mean["w"].tolist() == expected
    with pytest.raises(ImmError, match="needs `base`"):
        merge(tasks, method)


def test_ties_averages_only_what_agrees_with_the_elected_sign():
    tasks = [scalar(4), scalar(2), scalar(-3)]
    assert merge(tasks, "ties", base=scalar(0)).mean["w"].item() == 3


PEAK_MEMORY = """
import resource, sys, imm
for count in (2, 50):
    imm.merge([imm.Posterior.load(sys.argv[1]) for _ in range(count)])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def test_fifty_tasks_take_the_memory_of_two(tmp_path):
    state = {f"w{number}": torch.ones(250_000) for number in range(4)}
    Posterior(state, state).save(tmp_path / "task")
    done = subprocess.run([sys.executable, "-c", PEAK_MEMORY, tmp_path / "task"], capture_output=True, check=True)
    two, fifty = map(int, done.stdout.split())
    # Holding all fifty would add 400 MB.
    assert fifty < 1.1 * two


def test_two_kinds_of_half_precision_merge_in_either_order():
    halves = [Posterior({"w": torch.tensor([0.0]).half()}), Posterior({"w": torch.tensor([2.0**18]).bfloat16()})]
    assert [merge(order, "mean").mean["w"].item() for order in (halves, halves[::-1])] == [2**17] * 2
