import pytest
import torch
from torch import nn

from imm import ImmError, Training, from_tensors, train


@pytest.mark.parametrize(
    ("schedule", "wanted"),
    [
        ("constant", {0: 1, 9: 1}),
        ("cosine", {0: 1, 5: 0.5, 9: 0.0244717}),
        ("one-cycle", {0: 0.04, 1: 0.52, 2: 1, 9: 4e-6}),
    ],
)
def test_each_training_runs_its_schedule_from_the_start(schedule, wanted):
    model, examples = nn.Linear(2, 2), from_tensors(torch.randn(10, 2), torch.arange(10) % 2)
    optimizer, rates = torch.optim.SGD(model.parameters(), 1.0), []
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    for _ in range(2):
        train(model, examples, Training(2, 2, schedule=schedule), optimizer=optimizer)
    assert {step: rates[step] for step in wanted} == pytest.approx(wanted, rel=1e-5)
    assert rates[10:] == rates[:10]


@pytest.mark.parametrize("setting", ["optimizer", "schedule", "precision", "batch_norm"])
def test_an_unknown_choice_is_refused(setting):
    with pytest.raises(ImmError, match=f"{setting} must be .* or .*, not cosin"):
        Training(**{setting: "cosin"})
