"""Merging a task's trunk into the previous merge, and choosing how far it moves."""

from dataclasses import replace

from torch import nn

from imm.data.examples import Examples
from imm.evaluation.accuracy import batch_size_for, score
from imm.merging.merge import merge
from imm.methods.auto.policy import evidence_share
from imm.methods.auto.probe import Probe, load_weights, moments_before, sample_of
from imm.moments.taps import taps_of
from imm.posterior import Posterior
from imm.statistics.covariance import estimate_covariances
from imm.training.losses import Softmaxes

# The anchor has weighed the earlier tasks already. The merge only undoes moves that this task has no use for.
ANCHORED_ALPHA = 0.9
# A trained head forgets a little where class moments forget nothing, so it has to gain this much accuracy.
LEAST_GAIN = 0.04
MOST_CARRY_ERROR = 0.1


def covariance_examples(training: str) -> int:
    """An anchor protects only the directions that its sample shows. Merging a gentle move needs fewer."""
    return 8192 if training in ("fresh", "anchored") else 1024


def with_covariances(model: nn.Module, trained: Posterior, train: Examples) -> Posterior:
    """`trained`, the weights that the model holds, with the layer covariances that `auto` merges by."""
    sample = sample_of(train, covariance_examples(trained.details["training"]))
    return replace(trained, covariances=estimate_covariances(model, sample.batches(batch_size_for(sample))))


def merge_trunks(previous: Posterior | None, trained: Posterior, alpha: float, decay: float = 1.0) -> Posterior:
    """The `cov` merge with weight `alpha` on the task, from stored tensors alone. It has no class moments.

    Whatever `alpha` is, the covariances' running sum follows the amount of evidence.
    """
    if previous is None:
        return trained
    if alpha:
        merged = merge([previous, trained], "cov", alpha)
    else:
        mean = {name: (trained if name in trained.head else previous).mean[name] for name in trained.mean}
        details = {**trained.details, "training": "none"}
        merged = replace(trained, mean=mean, count=previous.count + trained.count, details=details)
    share = evidence_share(previous, trained.count, decay)
    covariances = {**previous.covariances}
    for name, own in trained.covariances.items():
        covariances[name] = covariances.get(name, own).lerp(own, share)
    return replace(merged, covariances=covariances)


def choose_alpha(
    model: nn.Module,
    previous: Posterior | None,
    trained: Posterior,
    train: Examples,
    validation: Examples,
    *,
    decay: float = 1.0,
    softmaxes: Softmaxes = (),
) -> float:
    """The task's weight in `merge_trunks`: 0, which keeps the trunk, unless held-out examples favour a move.

    The model's weights are overwritten.
    """
    if previous is None:
        return 1.0
    if trained.details["training"] == "none" or not len(validation):
        return 0.0

    def hold(alpha: float) -> nn.Linear:
        return load_weights(model, merge_trunks(previous, trained, alpha, decay))

    layer, taps = hold(0.0), taps_of(previous)
    still = Probe.run(model, trained.head, taps, train, validation)
    earlier = moments_before(layer, previous, still.width).decayed(decay)
    to_beat = still.accuracy(earlier, softmaxes)
    if trained.details["training"] == "anchored":
        hold(ANCHORED_ALPHA)
        gain = score(model, sample_of(validation), softmaxes).accuracy - to_beat
        return ANCHORED_ALPHA if gain >= LEAST_GAIN else 0.0
    share = evidence_share(previous, trained.count, decay)
    for alpha in (share, share / 3):
        hold(alpha)
        moved = Probe.run(model, trained.head, taps, train, validation)
        carried, error = moved.carry(earlier, still)
        if error is not None and error <= MOST_CARRY_ERROR and moved.accuracy(carried, softmaxes) > to_beat:
            return alpha
    return 0.0
