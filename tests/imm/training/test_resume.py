import copy

import pytest
import torch
from torch import nn

from imm import L2Transfer, Training, estimate_covariances, from_tensors, train
from imm.methods.auto.anchor import CovarianceAnchor
from imm.training import resume
from imm.training.descent import make_optimizer


@pytest.mark.parametrize(
    "recipe",
    [{"optimizer": "sgd"}, {"optimizer": "sgd", "momentum": 0.9}, {"schedule": "cosine"}, {"schedule": "one-cycle"}],
)
def test_an_interrupted_training_goes_on_to_the_same_bits(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(resume, "SECONDS_BETWEEN", 0)
    torch.manual_seed(0)
    examples, settings = from_tensors(torch.randn(20, 2, 4, 4), torch.arange(20) % 2), Training(5, 4, **recipe)
    start = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten(), nn.Linear(27, 2))

    def run(checkpoint, stop_at=None):
        model, steps = copy.deepcopy(start), []
        optimizer = make_optimizer(model, settings)
        covariances = estimate_covariances(model, examples.batches(20))
        anchor = CovarianceAnchor(model, covariances, dict.fromkeys(covariances, 10), optimizer, 25)

        def progress(step, planned, loss):
            steps.append(step)
            if step == stop_at:
                raise KeyboardInterrupt

        penalties = [L2Transfer(model, 0.1), anchor]
        train(
            model,
            examples,
            settings,
            penalties=penalties,
            optimizer=optimizer,
            progress=progress,
            checkpoint=checkpoint,
        )
        return model.state_dict(), steps

    undisturbed, _ = run(None)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "epoch", stop_at=15)
    resumed, steps = run(tmp_path / "epoch")
    assert steps == [15, 20, 25]
    torch.testing.assert_close(resumed, undisturbed, rtol=0, atol=0)

    whole = (tmp_path / "epoch").read_bytes()
    for damaged in (whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1])):
        (tmp_path / "epoch").write_bytes(damaged)
        restarted, steps = run(tmp_path / "epoch")
        assert steps[0] == 5
        torch.testing.assert_close(restarted, undisturbed, rtol=0, atol=0)
    nn.init.zeros_(start[-1].bias)
    assert run(tmp_path / "epoch")[1][0] == 5, "the file of a training from other weights was used"
