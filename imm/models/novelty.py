"""How unlike anything seen an input is, from the discriminant's rows and the classes' mean features."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

# The scores' covariance can be singular, so this share of its mean diagonal is added.
RIDGE = 0.01


class Misfit(nn.Module):
    """How badly the discriminant's scores fit every class.

    An example of a new class gets only part of the way from the classes' centre to any one of them, and lies far from
    them all by the Mahalanobis distance within the span of their means.
    """

    lengths: Tensor
    whitening: Tensor
    points: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, means: Tensor, distance_weight: float) -> None:
        super().__init__()
        # Whitened features have a covariance of 1, so that of the scores is the Gram matrix of the whitened means.
        gram = ((means - means.mean(0)) @ weight.T).cpu().double()
        lengths = gram.diagonal().clamp_min(1e-6)
        variances, directions = torch.linalg.eigh(gram)
        variances = variances.clamp_min(0)
        scales = distance_weight * ((variances + RIDGE * lengths.mean()) * lengths.mean()).rsqrt()
        # An ordinary example's distance grows with the number of classes, which must not move the threshold.
        self.usual = float((variances @ scales.square()).sqrt())
        # What all scores have in common says nothing.
        whitening = ((directions - directions.mean(0)) * scales).to(weight.dtype).to(weight.device)
        self.register_buffer("lengths", lengths.to(weight.dtype).to(weight.device), persistent=False)
        self.register_buffer("whitening", whitening, persistent=False)
        self.register_buffer("points", nn.functional.linear(means, weight, bias) @ whitening, persistent=False)

    def forward(self, scores: Tensor) -> Tensor:
        # A score over its class's squared length is −½ at the classes' centre, and ½ at that class's mean.
        progress = (scores / self.lengths).amax(1)
        return _least_root(squared_distances(scores @ self.whitening, self.points)) - self.usual - progress


class Novelty(nn.Module):
    """The larger of the `signs`, each over its threshold. About 5% of ordinary inputs score above 1."""

    weight: Tensor
    bias: Tensor
    means: Tensor
    centre: Tensor
    spread: Tensor
    distance_weight: Tensor | None

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name in ("weight", "bias", "means", "centre", "spread"):
            self.register_buffer(name, tensors[name])
        self.register_buffer("distance_weight", tensors.get("distance_weight"))
        self._derive_misfit()
        self.register_load_state_dict_post_hook(Novelty._derive_misfit)  # type: ignore[no-untyped-call]

    def _derive_misfit(self, *_: object) -> None:
        self.misfit = Misfit(self.weight, self.bias, self.means, float(self.distance_weight or 0))

    def forward(self, features: Tensor) -> Tensor:
        misfit = self.misfit(nn.functional.linear(features, self.weight, self.bias))
        return ((signs(misfit, squared_distances(features, self.means)) - self.centre) / self.spread).amax(1)


def signs(misfit: Tensor, distances: Tensor) -> Tensor:
    """A new class fits none of the known ones, and a new kind of input has features far from all of their means."""
    return torch.stack([misfit, _least_root(distances)], 1)


def squared_distances(rows: Tensor, points: Tensor) -> Tensor:
    """`torch.cdist` has no ONNX form."""
    return (rows.square().sum(1, keepdim=True) - 2 * rows @ points.T) + points.square().sum(1)


def _least_root(squares: Tensor) -> Tensor:
    return squares.amin(1).clamp_min(0).sqrt()
