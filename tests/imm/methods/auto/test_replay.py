import pytest
import torch

from imm import ImmError, Posterior
from imm.methods.auto.history import Contribution, MergeHistory, Relabel, SumHistory
from imm.methods.auto.merging import MergeWeights
from imm.methods.auto.method import Auto
from imm.methods.auto.moments import FitDrift
from imm.methods.auto.replay import Changes, Replay, parse_renames
from imm.methods.method import State
from imm.statistics.drift import Drift
from imm.statistics.moments import Moments

FEATURES = torch.randn(3, 30, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(30) % 2


def moments(task, classes):
    return Moments.measure(classes, FEATURES[task], LABELS).stored()


def weights(value, classes="ab"):
    tensors = {"body": torch.tensor([float(value)]), "last.weight": torch.full((len(classes), 4), float(value))}
    return Posterior(tensors, classes=classes)


def derive(recipe, *inputs):
    return recipe.derive(*inputs)


def replayed(changes, readings=(), tasks=((10, 1), (20, 1 / 2), (40, 1 / 4))):
    """Three tasks whose weights are 10, 20 and 40 everywhere, and were merged with α = 1, 1/2 and 1/4."""
    history = [Contribution(own={"trained": weights(0)}, merge=MergeWeights())]
    for task, (value, alpha) in enumerate(tasks):
        calibration = Posterior({}, details={"trusted": True, "ridge": task + 1.0, "searched_at": 90.0})
        own = {"trained": weights(value), "moments": moments(task, "ab"), "calibration": calibration}
        history.append(Contribution(f"week {task + 1}", own, MergeWeights(alpha), decay=0.5))
    state = State(weights(21.25), None, {"features": Posterior({}, details={"readings": readings})}, tasks=3)
    return Replay(Auto(), state, history, changes)(derive)


def test_one_trained_task_is_weighed_against_the_pretrained_weights_if_it_was_merged_with_them():
    assert replayed(Changes(alpha=0.3), tasks=[(10, 0.5)]).state.weights.mean["body"].item() == pytest.approx(3)
    with pytest.raises(ImmError, match="has all the weight"):
        replayed(Changes(alpha=0.3), tasks=[(10, 1)])


def test_a_sum_with_names_and_a_drift_equals_measuring_all_examples_at_once():
    shift = Drift.fit(FEATURES[0], FEATURES[0] + 2, 1.0, 4).stored()
    names = ((("b", "c"),), (), (("x", None), ("y", None)), ())
    inputs = moments(0, "ab"), shift, moments(1, "xy"), moments(2, "ca")
    summed = Moments.of(SumHistory((1.0,) * 4, names).derive(*inputs))
    expected = Moments.measure("ac", torch.cat([FEATURES[0] + 2, FEATURES[2]]), torch.cat([LABELS, 1 - LABELS]))
    assert summed.classes == ("a", "c")
    torch.testing.assert_close((summed.means, summed.scatter), (expected.means, expected.scatter), atol=1e-4, rtol=0)


def test_relabelling_moves_joins_and_drops_rows():
    last = Posterior({"last.weight": torch.tensor([[1.0], [2.0], [4.0], [8.0]])}, classes="abcd")
    rows = Relabel((("a", "c"), ("b", None)), ("d", "c", "new")).derive(last)
    assert rows.mean["last.weight"].flatten().tolist() == [8, 2.5, 0]


def test_rows_are_merged_under_their_present_names():
    merged = MergeHistory((MergeWeights(0.5),), ((("a", "z"),), ())).derive(weights(2), weights(4, "zb"))
    assert merged.classes == ("z", "b") and merged.mean["last.weight"].unique().tolist() == [3]


@pytest.mark.parametrize(
    ("changes", "served", "trained", "count", "ridge"),
    [
        (Changes(), 21.25, 40, 15 * 1.75, 3),
        (Changes(without=(1,)), 25, 40, 15 * 1.5, 3),
        (Changes(without=(2,)), 17.5, 40, 15 * 1.5, 3),
        (Changes(without=(3,)), 15, 20, 15 * 1.5, 2),
        (Changes(alpha=[0, 3, 1]), 25, 40, 15 * 1.75, 3),
        (Changes(alpha=0.5, decay=1), 27.5, 40, 45, 3),
    ],
)
def test_against_hand_values(changes, served, trained, count, ridge):
    state = replayed(changes).state
    kept = state.statistics
    assert (state.weights.mean["body"].item(), kept["trained"].mean["body"].item()) == (served, trained)
    assert kept["moments"].moments["counts"].tolist() == [count, count]
    assert kept["calibration"].details == {"trusted": True, "ridge": ridge, "searched_at": 0}
    assert state.tasks == 3 - len(changes.without)


def test_features_that_the_network_makes_keep_their_weights_unless_the_last_task_is_undone():
    middle, last = (replayed(Changes(without=(place,)), readings=[["last"]]) for place in (2, 3))
    assert middle.state.weights.mean["body"] == 21.25 and "--inputs takes them out" in middle.notes[0]
    assert last.state.weights.mean["body"] == 15 and "as if it had never come" in last.notes[0]
    # Once the task after it is left out too, nothing was measured under its weights.
    both = Replay(Auto(), middle.state, middle.history, Changes(without=(3,)))(derive)
    assert both.state.weights.mean["body"] == 10 and len(both.history) == 2


@pytest.mark.parametrize(("untrained", "note"), [((1, 3), "--inputs takes them out"), ((2, 3), "No other task")])
def test_the_only_trained_weights_can_leave_if_the_starting_ones_were_served(untrained, note):
    before = replayed(Changes(), readings=[["last"]])
    history = [one.without("trained") if place in untrained else one for place, one in enumerate(before.history)]
    changes = Changes(without=tuple({1, 2, 3} - set(untrained)))
    assert note in Replay(Auto(), before.state, history, changes)(derive).notes[0]

    def with_inputs(recipe, *inputs):
        is_drift = isinstance(recipe, FitDrift)
        return Drift.fit(FEATURES[0], FEATURES[0] + 2, 1.0, 4).stored() if is_drift else recipe.derive(*inputs)

    state = Replay(Auto(), before.state, history, changes, has_inputs=True)(with_inputs).state
    assert state.weights.mean["body"] == (0 if 1 in untrained else 21.25)


def test_joined_classes_end_the_trust_in_the_network():
    state = replayed(Changes(renames={"a": "b"})).state
    assert state.weights.classes == ("b",) and not state.statistics["calibration"].details["trusted"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (Changes(without=(1, 2, 3)), "leave out everything"),
        (Changes(drops=("a", "b")), "drop every class"),
        (Changes(drops=("q",)), "no class 'q'"),
        (Changes(renames={"a": "b"}, drops=("b",)), "both renamed and dropped"),
        (Changes(renames={"a": "cat", "b": "Cat"}), "only in spelling"),
        (Changes(decay=0), "decay must be above 0"),
        (Changes(alpha=[1, 1]), "week 1, week 2, week 3"),
        (Changes(method="mode"), "needs each task's fisher"),
        (Changes(method="ties"), "not by ties"),
        (Changes(alpha=0.5), "Give --inputs"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ImmError, match=message):
        replayed(changes, readings=[["last"]])


def test_a_name_may_hold_an_equals_sign():
    assert parse_renames(["<=50K=low", "high=>=50K"], {"<=50K", "high"}) == {"<=50K": "low", "high": ">=50K"}
    for pairs in (["a"], ["a="], ["a=b", "a=c"]):
        with pytest.raises(ImmError):
            parse_renames(pairs, {"a"})
