"""Setting the head from the class moments and their calibration."""

from dataclasses import dataclass

import torch
from torch import Tensor

from imm.errors import ImmError
from imm.methods.auto.calibration import Calibration, log_prior_of, rows_of
from imm.methods.method import Derivation
from imm.models.classifier import NEVER
from imm.posterior import Posterior
from imm.statistics.discriminant import Discriminant
from imm.statistics.moments import Moments


@dataclass(frozen=True)
class SetHead(Derivation):
    """Inputs: the merged weights, the moments and their calibration."""

    kind = "head"
    # It solves with thousands of features in float32, where a small ridge magnifies rounding.
    tolerance = 5e-3
    equal_priors: bool = False
    least_examples: int = 1
    plain: bool = False
    """Write the head into the network's own last layer."""
    network_only: bool = False
    """Answer with the network's own logits alone, as the paper does."""

    def derive(self, *inputs: Posterior) -> Posterior:
        weights, summed, calibrated = inputs
        moments, calibration = Moments.of(summed), Calibration.of(calibrated)
        discriminant = Discriminant(moments, calibration.ridge, self.least_examples)
        served, (weight, bias) = discriminant.served, discriminant.rows(calibration.spread)
        own, trust = self.weights(calibration)
        offset = self.offset(moments).masked_fill(~served, NEVER)
        head = {
            "weight": own * weight,
            "bias": own * bias * served + offset,
            "rows": rows_of(weights.classes, moments.classes),
            "trust": trust * served,
        }
        details = {"unserved": [name for name, one in zip(moments.classes, served, strict=True) if not one]}
        if self.plain:
            rows = _as_last_layer(head, weights, discriminant)
            return Posterior(rows, classes=moments.classes, head=weights.head, details=details)
        if own * calibration.knee:
            head |= {"bias": own * bias * served, "knee": torch.tensor([own * calibration.knee]), "offset": offset}
        readout = {f"head.{name}": tensor for name, tensor in head.items()}
        if calibration.novelty and served.any():
            centre, spread = torch.tensor(calibration.novelty)
            novelty = {"weight": weight[served], "bias": bias[served], "means": moments.means[served]}
            novelty |= {"centre": centre, "spread": spread}
            if calibration.distance_weight:
                novelty["distance_weight"] = torch.tensor([calibration.distance_weight])
            readout |= {f"novelty.{name}": tensor for name, tensor in novelty.items()}
        return Posterior({}, readout=readout, classes=moments.classes, head=(), details=details)

    def weights(self, calibration: Calibration) -> tuple[float, float]:
        return (0.0, 1.0) if self.network_only else calibration.weights

    def offset(self, moments: Moments) -> Tensor:
        return log_prior_of(moments) * (not self.equal_priors and not self.network_only)


def _as_last_layer(head: dict[str, Tensor], weights: Posterior, discriminant: Discriminant) -> dict[str, Tensor]:
    if len({name.rpartition(".")[0] for name in weights.head}) > 1:
        raise ImmError("plain_head needs a model with one output layer.")
    own, *own_bias = (weights.mean[name] for name in weights.head)
    weight = head["weight"] + head["trust"][:, None] * own.flatten(1)[head["rows"]]
    if own_bias:
        rows = [weight, head["bias"] + head["trust"] * own_bias[0][head["rows"]]]
    else:
        # Without a bias, the combination of features that is closest to a constant 1 carries it.
        means, factor = discriminant.moments.means[discriminant.served], discriminant.factor
        constant = torch.linalg.solve(factor @ factor.T + means.T @ means / len(means), means.mean(0))
        rows = [weight + (head["bias"] - head["bias"][discriminant.served].mean())[:, None] * constant]
    rows[0] = rows[0].view(len(weight), *own.shape[1:])
    return {name: tensor.to(own.dtype) for name, tensor in zip(weights.head, rows, strict=True)}
