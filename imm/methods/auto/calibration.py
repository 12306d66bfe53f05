"""Bringing the class moments up to date with a merged trunk, and setting the head from them."""

from dataclasses import replace

import torch
from torch import nn

from imm.data.examples import Examples
from imm.errors import ImmError
from imm.methods.auto.policy import Head, holds_its_own, moment_head, vote, votes_of
from imm.methods.auto.probe import Probe, first_taps, load_weights, moments_before, split_sample
from imm.moments.classes import Moments
from imm.moments.features import feature_batches
from imm.moments.heads import DEEP_ROWS
from imm.moments.linear import linear_rows
from imm.moments.quadratic import QuadraticHead
from imm.moments.taps import taps_of
from imm.posterior import Posterior
from imm.training.losses import Softmaxes


def calibrate(
    model: nn.Module,
    previous: Posterior | None,
    merged: Posterior,
    train: Examples,
    validation: Examples,
    *,
    decay: float = 1.0,
    softmaxes: Softmaxes = (),
    plain_head: bool = False,
) -> Posterior:
    """`merged` with class moments: the previous ones carried to its trunk, and the current task's added.

    Labels index `merged.classes`. The model's weights are overwritten. The result's details name the `head`
    for `set_head`, and give the held-out `carry_error`: 0 if nothing was carried, None if nothing was held out.
    `plain_head` rules out the heads that a state dict cannot hold. The first task chooses the `taps` for all.
    """
    if not len(train):
        raise ImmError("There are no examples to calibrate on.")
    if previous is not None and merged.classes[: len(previous.classes)] != previous.classes:
        raise ImmError("The classes must begin with those of the previous merge, in the same order.")
    training, before, taps = merged.details.get("training"), None, [] if plain_head else taps_of(previous)
    # The anchor held earlier tasks' features still, so how this task's features moved says nothing about them.
    if previous is not None and training != "anchored" and _has_moved(previous, merged):
        load_weights(model, previous)
        before = Probe.run(model, previous.head, taps, train, validation)
    layer = load_weights(model, merged)
    if previous is None and not plain_head:
        taps = first_taps(model, merged.head, train)
    probe = Probe.run(model, merged.head, taps, train, validation)

    moments = moments_before(layer, previous, probe.width).decayed(decay)
    moments, error = (moments, 0.0) if before is None else probe.carry(moments, before)
    moments = moments.add([(probe.features, probe.labels)])
    moments = moments.add(feature_batches(model, merged.head, taps, split_sample(train)[1]))

    def votes_for(logits: torch.Tensor) -> torch.Tensor:
        own, linear = (probe.restricted(one, softmaxes) for one in (logits, probe.linear_logits(moments)))
        return vote(own, linear, probe.held_out_labels)

    votes = votes_of(previous)
    if not plain_head and moment_head(moments, votes_of(None)) == "quadratic":
        votes = votes + votes_for(QuadraticHead(moments)(probe.held_out))
    head: Head = "linear" if plain_head else moment_head(moments, votes)
    if head == "linear" and taps:
        head = "deep"
    if training == "fresh":
        with torch.no_grad():
            trained = layer(probe.held_out[:, : layer.in_features].to(layer.weight)).float().cpu()
        head = "trained" if holds_its_own(votes_for(trained)) else head
    elif training == "anchored":
        head = "trained"
    details = {**merged.details, "head": head, "carry_error": error, "taps": [list(tap) for tap in taps]}
    return replace(merged, moments={**moments.tensors(), "votes": votes}, details=details)


def set_head(calibrated: Posterior) -> Posterior:
    """The posterior with its head's rows set from its class moments, unless it keeps a trained head.

    Under a deep or quadratic head the rows are those of the linear one, so the state dict is a classifier by itself.
    """
    moments = Moments.of(calibrated)
    if calibrated.details["head"] == "trained":
        return calibrated
    plain = moments.first(calibrated.shape("mean", calibrated.head[0])[1])
    rows = zip(calibrated.head, linear_rows(plain, has_bias=len(calibrated.head) == 2), strict=True)
    head = {name: tensor.to(calibrated.mean[name].dtype) for name, tensor in rows}
    deep = dict(zip(DEEP_ROWS, linear_rows(moments), strict=True)) if calibrated.details["head"] == "deep" else {}
    return replace(calibrated, mean={**calibrated.mean, **head}, moments={**calibrated.moments, **deep})


def _has_moved(previous: Posterior, merged: Posterior) -> bool:
    trunk = (name for name in merged.mean if name not in merged.head)
    return not all(torch.equal(previous.mean[name], merged.mean[name]) for name in trunk)
