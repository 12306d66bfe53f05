import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from imm import ImmError
from imm.models.builtin import mlp
from imm.models.checkpoint import load_checkpoint
from imm.models.head import with_head

HEAD = ("head.weight", "head.bias")


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def other(state):
    return {name: tensor + 1 for name, tensor in state.items()}


LAYOUTS = {
    "bare": lambda state: state,
    "stacked wrappers": lambda state: {"state_dict": prefixed("model._orig_mod.module.", state)},
    "one compiled block": lambda state: {name.replace("1.", "1._orig_mod."): one for name, one in state.items()},
    "any key": lambda state: {"net": state, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    "beside a moving average": lambda state: {"ema": other(state), "model": state},
    "beside a loss's weights": lambda state: {"state_dict": prefixed("net.", state) | {"loss.weight": torch.ones(2)}},
    "beside other objects": lambda state: {
        "model": state,
        "extras": [np.float64(0.9), np.ones(2), argparse.Namespace(rate=0.1), Path("x"), defaultdict(list, a=[1])],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_checkpoints_as_scripts_save_them(tmp_path, layout):
    source, model = mlp([3], 5, [4]), mlp([3], 2, [4])
    torch.save(layout(source.state_dict()), tmp_path / "best.pt")
    load_checkpoint(model, HEAD, tmp_path / "best.pt")
    torch.testing.assert_close(model.state_dict(), source.state_dict())


@pytest.mark.parametrize(("suffix", "save"), [("safetensors", save_file), ("bin", torch.save)])
def test_shards_by_their_folder_or_their_index(tmp_path, suffix, save):
    state = mlp([3], 5, [4]).state_dict()
    shards = {name: f"part-{number}.{suffix}" for number, name in enumerate(state)}
    for name, file in shards.items():
        save({name: state[name]}, tmp_path / file)
    (index := tmp_path / f"model.{suffix}.index.json").write_text(json.dumps({"weight_map": shards}))
    for path in (tmp_path, index):
        load_checkpoint(model := mlp([3], 2, [4]), HEAD, path)
        torch.testing.assert_close(model.state_dict(), state)
    (tmp_path / f"part-1.{suffix}").unlink()
    with pytest.raises(ImmError, match=r"part-1.* does not exist"):
        load_checkpoint(model, HEAD, tmp_path)


def test_a_backbones_checkpoint_loads_inside_wrappers_without_batch_counts(tmp_path):
    source, backbone = (nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)) for _ in range(2))
    save_file({k: v for k, v in source.state_dict().items() if "tracked" not in k}, tmp_path / "old.safetensors")
    model = nn.DataParallel(with_head(backbone, torch.ones(2, 3), 2))
    load_checkpoint(model, [f"module.{name}" for name in HEAD], tmp_path / "old.safetensors")
    torch.testing.assert_close(backbone.state_dict(), source.state_dict())


def test_no_code_in_a_checkpoint_runs(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": mlp([3], 2, [4]).state_dict(), "extra": Touches()}, tmp_path / "best.pt")
    load_checkpoint(mlp([3], 2, [4]), HEAD, tmp_path / "best.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (mlp([3], 2, [4]), "not the whole model"),
        ({"model": mlp([3], 2, [4])}, "not the whole model"),
        (mlp([5], 2, [4]).state_dict(), r"'hidden1.weight' has shape \[4, 5\]"),
        (mlp([3], 2, [4, 4]).state_dict(), "holds 'hidden2.bias'"),
        ({"head.weight": torch.ones(2, 4), "head.bias": torch.ones(2)}, "lacks 'hidden1.weight'"),
        ({"gain": torch.ones(2)}, "none of the model's tensors"),
        (dict.fromkeys(["student", "teacher"], mlp([3], 2, [4]).state_dict()), "both 'student.' and 'teacher.'"),
    ],
)
def test_checkpoints_that_do_not_fit(tmp_path, stored, message):
    torch.save(stored, tmp_path / "file.pt")
    with pytest.raises(ImmError, match=message):
        load_checkpoint(mlp([3], 2, [4]), HEAD, tmp_path / "file.pt")
