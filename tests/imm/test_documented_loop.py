import re
from pathlib import Path

import torch
from torch import nn

import imm

PAGE = Path(__file__).parents[2] / "docs" / "library.md"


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
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], names)
    assert all(imm.score(model, imm.from_tensors(one, labels)).accuracy > 0.95 for one in inputs)
    assert not torch.equal(model[0].weight, names["posteriors"][1].mean["0.weight"])
