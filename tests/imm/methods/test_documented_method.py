import re
from pathlib import Path

import torch

import imm


def test_the_manuals_learner_and_merge_run():
    manual = (Path(__file__).parents[3] / "docs/library.md").read_text("utf-8").partition("## Adding a method")[2]
    inputs = torch.randn(40, 3)
    examples = imm.from_tensors(inputs, (inputs[:, 0] > 0).long())
    tasks = [(classes, examples, examples) for classes in (["cat", "dog"], ["dog", "owl"])]
    names = {"model": torch.nn.Linear(3, 2), "tasks": tasks, "__name__": __name__}
    for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(code, names)
    weights = names["state"].weights
    assert (weights.classes, names["model"].out_features) == (("cat", "dog", "owl"), 3)
    torch.testing.assert_close(imm.merge([weights], names["Shrunk"](0.5)).mean["bias"], weights.mean["bias"] / 2)
