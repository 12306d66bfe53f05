import copy
import pickle
import re
from pathlib import Path

import torch
from torch import nn

import imm

PAGE = Path(__file__).parents[2] / "docs" / "library.md"


def examples_under(heading):
    section = PAGE.read_text("utf-8").partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def test_the_documented_loop_keeps_both_tasks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    labels = torch.arange(400) % 2
    signal = (2.0 * labels[:, None] - 1) + 0.3 * torch.randn(400, 2)
    inputs = [torch.cat([signal, torch.zeros(400, 2)], 1), torch.cat([torch.zeros(400, 2), -signal], 1)]
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    names = {
        "model": model,
        "tasks": [list(zip(one.split(10), labels.split(10), strict=True)) for one in inputs],
        "optimizer": torch.optim.SGD(model.parameters(), 0.3),
        "cross_entropy": nn.functional.cross_entropy,
    }
    exec(examples_under("In your own training loop")[0], names)
    assert all(imm.score(model, imm.from_tensors(one, labels)).accuracy > 0.95 for one in inputs)
    assert not torch.equal(model[0].weight, names["posteriors"][1].mean["0.weight"])


def test_the_documented_estimator_learns_a_class_after_it_is_loaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples_under("IncrementalClassifier")[0], names := {})
    assert (names["probabilities"].argmax(1) == names["y"]).mean() > 0.95 and len(names["unusual"]) < 20


def test_learn_task_leaves_an_ordinary_module(tmp_path, monkeypatch):
    def network():
        return nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 2)
        )

    def examples(first):
        labels = torch.arange(60) % 2
        return imm.from_tensors(patterns[first + labels] + 0.1 * torch.randn(60, 1, 6, 6), labels)

    monkeypatch.chdir(tmp_path)
    patterns, model = torch.randn(4, 1, 6, 6), network()
    tasks = [(classes, examples(first), examples(first)) for first, classes in ((0, ["a", "b"]), (2, ["c", "d"]))]
    names = {"model": model, "new_network": network(), "tasks": tasks, "inputs": patterns, "torch": torch}
    for code in examples_under("learn_task"):
        exec(code, names)
    logits = model(patterns)
    assert logits.argmax(1).tolist() == [0, 1, 2, 3] and names["novelty"].shape == (4,)
    blank = copy.deepcopy(model)
    blank.load_state_dict({name: tensor * (name == "head.knee") for name, tensor in model.state_dict().items()})
    assert not blank(patterns).any() and not blank.novelty.misfit.points.any()
    blank.load_state_dict(model.state_dict())
    torch.testing.assert_close(blank.with_novelty(patterns)[1], names["novelty"])
    twins = [
        blank,
        names["new_network"].eval(),
        pickle.loads(pickle.dumps(model)),
        names["program"].module(),
        torch.export.export(model, (patterns,), strict=True).module(),
        torch.compile(model, backend="eager", fullgraph=True),
    ]
    for twin in twins:
        torch.testing.assert_close(twin(patterns), logits, rtol=1e-4, atol=1e-3)
    logits.sum().backward()
    assert model.head.weight.grad.any() and model.backbone[0].weight.grad.any()
