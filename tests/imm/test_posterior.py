import json
import os
import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from imm import ImmError, Posterior


def test_it_is_a_snapshot():
    model = nn.Linear(1, 1)
    nn.init.ones_(model.weight)
    posterior = Posterior(mean=model.state_dict(), fisher={"weight": model.weight})
    nn.init.zeros_(model.weight)
    assert posterior.mean["weight"].item() == posterior.fisher["weight"].item() == 1


def test_round_trip_keeps_everything_and_gives_equal_bytes(tmp_path):
    state = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2)).state_dict()
    posterior = Posterior(state, state, classes=["é", "b"], count=7, details={"x": [1]})
    posterior.save(tmp_path / "first")
    loaded = Posterior.load(tmp_path / "first")
    loaded.save(tmp_path / "second")
    assert (loaded.classes, loaded.count, loaded.details) == (("é", "b"), 7, {"x": [1]})
    assert loaded.head == ("1.weight", "1.bias")
    torch.testing.assert_close(dict(loaded.mean), dict(state))
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_later_files_add_to_the_first(tmp_path):
    Posterior({"w": torch.ones(1)}, count=3).save(tmp_path / "weights")
    Posterior({}, {"w": torch.zeros(1)}).save(tmp_path / "fisher")
    loaded = Posterior.load(tmp_path / "weights", tmp_path / "fisher")
    assert (loaded.mean["w"].item(), loaded.fisher["w"].item(), loaded.count) == (1, 0, 3)


@pytest.mark.parametrize(
    ("metadata", "message"), [(None, "plain tensors"), ({"imm": json.dumps({"format": 3})}, "Upgrade imm")]
)
def test_other_files_are_refused(tmp_path, metadata, message):
    save_file({"w": torch.ones(1)}, tmp_path / "file", metadata)
    with pytest.raises(ImmError, match=message):
        Posterior.load(tmp_path / "file")


def test_a_truncated_file_is_named(tmp_path):
    Posterior({"w": torch.ones(100)}).save(tmp_path / "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:-1])
    with pytest.raises(ImmError, match="Cannot read .*cut"):
        Posterior.load(tmp_path / "cut")


def test_a_loaded_posterior_is_a_snapshot(tmp_path):
    path = tmp_path / "file"
    Posterior({"w": torch.ones(2)}).save(path)
    first = Posterior.load(path)
    first.mean["w"].zero_()
    Posterior({"w": torch.full((2,), 2.0)}).save(path)
    second = Posterior.load(path)
    path.unlink()
    assert (first.mean["w"].tolist(), second.mean["w"].tolist()) == ([1, 1], [2, 2])
    assert pickle.loads(pickle.dumps(first)).mean["w"].tolist() == [1, 1]


def test_files_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        Posterior({"w": torch.ones(2)}).save(tmp_path / "file")
    finally:
        os.umask(before)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("side", [1, 2, 201])
def test_symmetric_covariances_are_stored_as_half_and_come_back_whole(tmp_path, side):
    torch.manual_seed(side)
    lopsided = torch.randn(2, 3, side, side)
    symmetric = lopsided + lopsided.mT
    for name, blocks in {"whole": lopsided, "half": symmetric, "blend": symmetric.lerp(symmetric**2, 0.3)}.items():
        Posterior({}, covariances={"weight": blocks}).save(tmp_path / name)
        loaded = Posterior.load(tmp_path / name)
        assert torch.equal(loaded.covariances["weight"], blocks)
        assert loaded.shape("covariances", "weight") == blocks.shape
        numbers = blocks.numel() if name == "whole" else 6 * side * (side + 1) // 2
        assert 0 < (tmp_path / name).stat().st_size - 4 * numbers < 300
