"""Low-rank adapters, which merge as the updates BA that they stand for, since (A, B) and (−A, −B) are the same."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from imm.errors import ImmError
from imm.models.adapters import adapter_pairs
from imm.posterior import Posterior

# These updates are other functions of their factors, or have a scale that changes with their rank.
_REFUSED = {
    "DoRA": "lora_magnitude_vector",
    "AdaLoRA": "lora_E",
    "LoRA embedding": "lora_embedding_A",
    "biased LoRA": r"lora_B(\.[^.]+)?\.bias",
    "Kohya LoRA": "lora_down",
    "LoHa": "hada_w1_a",
    "LoKr": "lokr_w[12](_a)?",
    "VeRA": "vera_lambda_b",
}
_FOLDED = ("mean", "fisher", "covariances")
# A singular value below this share of the largest is rounding in the float32 factors.
RANK_TOLERANCE = 1e-7


def fold_adapters(posterior: Posterior, needs: Collection[str] = ()) -> Posterior:
    """Replace each adapter's factors by its update, under B's name.

    An update has the Fisher of the weight that it is added to, and the input covariance of A.
    """
    for kind, pattern in _REFUSED.items():
        if name := next((name for name in posterior.mean if re.search(rf"(^|\.){pattern}(\.|$)", name)), None):
            raise ImmError(
                f"'{name}' belongs to a {kind} adapter, whose factors cannot be merged. "
                "Add it to the weights first, with PEFT's merge_and_unload()."
            )
    if not (pairs := adapter_pairs(posterior.mean)):
        return posterior
    mean, fisher, covariances = (_without(getattr(posterior, group), pairs) for group in _FOLDED)
    for down, up in pairs.items():
        a, b = posterior.mean[down].double(), posterior.mean[up].double()
        if b.flatten(1).shape[1] != len(a):
            raise ImmError(f"'{up}' has shape {list(b.shape)}, which does not fit '{down}' of {list(a.shape)}.")
        mean[up] = torch.tensordot(b.flatten(1), a, 1)
        if down in posterior.covariances:
            covariances[up] = posterior.covariances[down]
        layer = down.rpartition("lora_A")[0]
        weight = next(
            (fisher[name] for name in (f"{layer}base_layer.weight", f"{layer}weight") if name in fisher), None
        )
        if weight is not None and weight.shape == mean[up].shape:
            fisher[up] = weight
        elif "fisher" in needs and posterior.fisher and not ("covariances" in needs and up in covariances):
            raise ImmError(
                f"The update of '{up}' has no Fisher, because its layer's weight has none of that shape. Merge by "
                "mean, or measure the model after PEFT's merge_and_unload()."
            )
    return replace(posterior, mean=mean, fisher=fisher, covariances=covariances)


def unfold_adapters(merged: Posterior, like: Posterior) -> Posterior:
    """Write each merged update as factors again, exactly: the rank is that of `like`, or as much more as it takes."""
    if not (pairs := adapter_pairs(like.mean)):
        return merged
    groups = {group: _without(getattr(merged, group), pairs) for group in (*_FOLDED, "variance")}
    for down, up in pairs.items():
        update, old = merged.mean[up], like.mean[down]
        a, b = _factors(update.flatten(1), len(old))
        groups["mean"][down] = a.reshape(-1, *old.shape[1:]).to(old.dtype)
        groups["mean"][up] = b.reshape(*b.shape, *like.shape("mean", up)[2:]).to(old.dtype)
        if up in merged.covariances:
            groups["covariances"][down] = merged.covariances[up].to(torch.promote_types(old.dtype, torch.float32))
    mean = {name: groups["mean"][name] for name in like.mean}
    return replace(
        merged, mean=mean, fisher=groups["fisher"], covariances=groups["covariances"], variance=groups["variance"]
    )


def _without(tensors: Mapping[str, Tensor], pairs: Mapping[str, str]) -> dict[str, Tensor]:
    factors = {*pairs, *pairs.values()}
    return {name: tensors[name] for name in tensors if name not in factors}


def _factors(update: Tensor, least_rank: int) -> tuple[Tensor, Tensor]:
    """A has rows of length 1, so that an update of zero can still be trained."""
    left, values, right = torch.linalg.svd(update, full_matrices=False)
    rank = max(least_rank, int((values > RANK_TOLERANCE * values[0]).sum()))
    # Solvers differ in the signs that they choose.
    signs = right.gather(1, right.abs().argmax(1, keepdim=True)).sign()
    spare = rank - len(values)
    pad = torch.nn.functional.pad
    return pad(right * signs, (0, 0, 0, spare)), pad(left * values * signs.T, (0, spare))
