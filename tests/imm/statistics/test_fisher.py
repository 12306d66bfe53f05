"""Hand-computed values, the estimators, the options and what the call leaves behind."""

import copy
import math
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from imm.errors import ImmError
from imm.statistics.fisher.estimate import estimate_fisher
from tests.imm.statistics.reference import assert_same_fisher, batches_of, loop_fisher, relative_error
from tests.imm.statistics.zoo import build, trap

ONE = [(torch.ones(1, 1), torch.tensor([0]))]


def two_classes(bias=(0.0, 0.0)):
    model = nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor(bias)})
    return model


def values(tensor):
    return tensor.flatten().tolist()


@pytest.mark.parametrize("estimator", ["exact", "sampled", "empirical"])
@pytest.mark.parametrize("size", [1, 2])
def test_opposite_gradients_do_not_cancel(estimator, size):
    fisher = estimate_fisher(two_classes(), batches_of(torch.ones(2, 1), torch.arange(2), size), estimator)
    assert values(fisher["weight"]) == pytest.approx([0.25, 0.25])


@pytest.mark.parametrize(("estimator", "expected"), [("exact", 0.1875), ("empirical", 0.0625)])
def test_estimators_by_hand(estimator, expected):
    fisher = estimate_fisher(two_classes((math.log(3), 0.0)), ONE, estimator)
    assert values(fisher["weight"]) + values(fisher["bias"]) == pytest.approx([expected] * 4)


@pytest.mark.parametrize(("estimator", "exponent"), [("exact", -30), ("empirical", -60)])
def test_a_confident_example_keeps_its_tiny_fisher(estimator, exponent):
    fisher = estimate_fisher(two_classes((30.0, 0.0)), ONE, estimator)
    assert values(fisher["bias"]) == pytest.approx([math.exp(exponent)] * 2, rel=1e-5, abs=0)


def test_a_layer_called_twice_sums_its_gradient_before_squaring():
    class Twice(nn.Linear):
        def forward(self, x):
            return nn.functional.pad(super().forward(super().forward(x)) - 1, (0, 1))

    model = Twice(1, 1, bias=False)
    nn.init.ones_(model.weight)
    assert estimate_fisher(model, ONE)["weight"].item() == pytest.approx(1.0)


def test_frozen_layers_get_a_fisher_and_unused_ones_zeros():
    model, inputs, labels = build("frozen_and_unused")
    fisher = estimate_fisher(model, [(inputs, labels)])
    assert fisher["a.weight"].all()
    assert not fisher["b.weight"].any()


def test_a_tied_weight_appears_once_and_stays_tied():
    model, inputs, labels = build("tied")
    fisher = estimate_fisher(model, [(inputs, labels)])
    assert "a.weight" in fisher and "b.weight" not in fisher
    assert model.a.weight is model.b.weight


def test_float16_gradients_are_squared_in_float32():
    batch = (torch.full((1, 1), 2e-4).half(), torch.tensor([0]))
    fisher = estimate_fisher(two_classes().half(), [batch])
    assert values(fisher["weight"]) == pytest.approx([1e-8, 1e-8], rel=2e-3, abs=0)


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [(torch.float64, None, 1e-12), (torch.bfloat16, None, 1e-2), (torch.bfloat16, "float32", 1e-5)],
)
def test_precision(dtype, precision, tolerance):
    model, inputs, labels = build("mlp")
    model, inputs = model.to(dtype), inputs.to(dtype)
    fisher = estimate_fisher(model, [(inputs, labels)], precision=precision)
    assert relative_error(fisher, loop_fisher(model, inputs, labels)) < tolerance
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}


@pytest.mark.parametrize("estimator", ["exact", "sampled", "empirical"])
def test_the_batch_size_changes_nothing(estimator, monkeypatch):
    model, inputs, labels = build("mlp")
    expected = estimate_fisher(model, [(inputs, labels)], estimator)
    monkeypatch.setattr("imm.statistics.fisher.estimate.MAX_EXAMPLES", 7)
    monkeypatch.setattr("imm.statistics.fisher.estimate.MAX_DIRECTIONS", 3)
    for size in (1, 5, 32):
        assert_same_fisher(estimate_fisher(model, batches_of(inputs, labels, size), estimator), expected)


def test_batches_of_different_lengths_count_each_example_equally():
    model, _ = trap(lambda m, x: m.a(x).tanh().mean(1))
    batches = [(torch.randn(n, length, 4), torch.zeros(n)) for n, length in [(3, 2), (0, 2), (1, 5), (2, 2)]]
    parts = [(len(labels), loop_fisher(model, inputs, labels)) for inputs, labels in batches]
    expected = {name: sum(n * part[name] for n, part in parts) / 6 for name in parts[0][1]}
    assert_same_fisher(estimate_fisher(model, batches), expected)


def test_a_loader_may_reuse_its_buffer():
    model, inputs, labels = build("mlp")
    buffer = torch.empty(11, 20)
    batches = ((buffer.copy_(x), y) for x, y in batches_of(inputs, labels, 11))
    assert_same_fisher(estimate_fisher(model, batches), loop_fisher(model, inputs, labels))


@pytest.mark.parametrize("estimator", ["exact", "empirical"])
@pytest.mark.parametrize("outputs", [None, [4, 2, 0, 1]])
def test_outputs_restrict_the_softmax(estimator, outputs):
    model, inputs, labels = build("cnn")
    fisher = estimate_fisher(model, [(inputs, labels)], estimator, outputs=outputs)
    assert_same_fisher(fisher, loop_fisher(model, inputs, labels, estimator, outputs))


def test_masked_logits_are_like_absent_outputs():
    model, inputs, labels = build("mlp")
    expected = loop_fisher(model, inputs, labels, outputs=[1, 2])
    model[-1].bias.data[[0, 3, 4]] = -math.inf
    assert_same_fisher(estimate_fisher(model, [(inputs, labels)]), expected)


def test_sampled_is_seeded_and_tends_to_exact():
    model, inputs, labels = build("mlp")
    model[-1].bias.data += torch.arange(5) / 2
    first, again, other = (
        estimate_fisher(model, [(inputs, labels)] * 300, "sampled", outputs=[4, 0, 2], seed=seed) for seed in (1, 1, 2)
    )
    assert relative_error(again, first) == 0 < relative_error(other, first)
    assert relative_error(first, loop_fisher(model, inputs, labels, outputs=[4, 0, 2])) < 0.05


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_context_changes_nothing(context):
    model, inputs, labels = build("cnn")
    with context():
        fisher = estimate_fisher(model, [(inputs.clone(), labels.clone())])
    assert_same_fisher(fisher, loop_fisher(model, inputs, labels))


def test_a_compiled_model():
    model, inputs, labels = build("mlp")
    expected = loop_fisher(model, inputs, labels)
    fisher = estimate_fisher(torch.compile(model, backend="aot_eager"), [(inputs, labels)])
    assert_same_fisher(dict(zip(expected, fisher.values(), strict=True)), expected)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(fails):
    def body(m, x):
        m.calls += 1
        m.last = m.drop(m.norm(m.a(x)))
        return m.last

    model, inputs = trap(body, norm=nn.BatchNorm1d(4), drop=nn.Dropout(), calls=nn.Buffer(torch.tensor(0)))
    labels = torch.zeros(4, dtype=torch.long)
    expected = loop_fisher(model, inputs, labels)
    model.a.eval().bias.requires_grad_(False)
    model.a.weight.grad = torch.ones(4, 4)

    def state():
        gradients = [None if p.grad is None else values(p.grad) for p in model.parameters()]
        tensors = [(values(tensor), tensor.data_ptr()) for tensor in model.state_dict().values()]
        flags = [m.training for m in model.modules()] + [p.requires_grad for p in model.parameters()]
        return gradients, tensors, flags, list(vars(model)), values(torch.get_rng_state())

    before = state()
    loader = DataLoader(TensorDataset(inputs, labels), batch_size=3, shuffle=True)
    if fails:
        with pytest.raises(ImmError):
            estimate_fisher(model, loader, "empirical", outputs=[1, 2])
    else:
        assert_same_fisher(estimate_fisher(model, loader), expected)
    assert state() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batches": []}, "no batches"),
        ({"batches": [torch.ones(2, 1)]}, "pair"),
        ({"batches": [(["text"], [0])]}, "not list"),
        ({"batches": [(torch.ones(2, 1), torch.zeros(3))]}, "first dimension"),
        ({"batches": [(torch.ones(1, 2, 1), [0])]}, r"shape \[1, 2, 2\]"),
        ({"batches": [(torch.tensor([[math.nan]]), [0])]}, "'weight' is not finite"),
        ({"estimator": "batched"}, "'batched'"),
        ({"precision": "int8"}, "'int8'"),
        ({"outputs": []}, "outputs"),
        ({"outputs": [0, 0]}, "distinct"),
        ({"outputs": [0, 2]}, "0 to 1"),
        ({"estimator": "empirical", "outputs": [1]}, "Label 0"),
        ({"estimator": "empirical", "batches": [(torch.ones(1, 1), [[0, 1]])]}, "one class index"),
        ({"model": nn.ReLU()}, "no parameters"),
        ({"model": nn.Linear(1, 1)}, "one logit"),
        ({"model": nn.Sequential(nn.Linear(1, 4), nn.Flatten(0), nn.Unflatten(0, (2, 2)))}, "one row"),
        ({"model": nn.ModuleDict({"norm": nn.BatchNorm1d(1, track_running_stats=False)})}, "'norm'"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ImmError, match=message):
        estimate_fisher(**{"model": two_classes(), "batches": ONE} | changes)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_equals_backpack(name):
    backpack = pytest.importorskip("backpack")
    model, inputs, labels = build(name)
    extended = backpack.extend(copy.deepcopy(model).eval())
    with backpack.backpack(backpack.extensions.DiagGGNExact()):
        backpack.extend(nn.CrossEntropyLoss())(extended(inputs), labels).backward()
    expected = {name: parameter.diag_ggn_exact for name, parameter in extended.named_parameters()}
    assert_same_fisher(estimate_fisher(model, [(inputs, labels)]), expected)


PEAKS = """
import resource, torch
from torch import nn
from imm.statistics.fisher.estimate import estimate_fisher

def peak(examples, classes):
    model = nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 8), nn.Linear(8, classes))
    estimate_fisher(model, [(torch.randn(examples, 8), torch.zeros(examples))])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

peak(600, 4), peak(60_000, 4), peak(600, 20), peak(600, 120)
"""


def test_peak_memory_does_not_grow_with_examples_or_classes():
    pytest.importorskip("resource")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", PEAKS], env=environment, text=True)
    few_examples, many_examples, few_classes, many_classes = map(int, printed.split())
    assert many_examples < 1.1 * few_examples
    assert many_classes < 1.2 * few_classes
