"""Holding each layer's outputs on earlier tasks' inputs still, while a new task trains."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from imm.statistics.covariance import bias_name, layer_matrix, layer_tensors

# The pull costs about as much as a training step, so it is made only this often, and that many times as strong.
EVERY = 8


class CovarianceAnchor:
    """The penalty ½λ·tr(ΔW A ΔWᵀ) on each layer, with its own λ and A scaled to a mean diagonal of 1.

    It is applied to the weights as a proximal step, which is stable at any strength and any step size.
    """

    def __init__(
        self,
        model: nn.Module,
        covariances: Mapping[str, Tensor],
        strengths: Mapping[str, float],
        optimizer: torch.optim.Optimizer,
        steps: int,
    ) -> None:
        """`steps` is how many the training has. The last one always pulls, however few there are."""
        self._steps = steps
        self._group, self._rate = optimizer.param_groups[0], optimizer.defaults["lr"]
        self._layers = []
        parameters = dict(model.named_parameters())
        for name in strengths:
            tensors = [parameters[own] for own in (name, bias_name(name)) if own in parameters]
            if tensors[0].requires_grad:
                stiffness = covariances[name].to(tensors[0].device, copy=True)
                diagonal = stiffness.diagonal(dim1=-2, dim2=-1)
                stiffness *= strengths[name] * EVERY * self._rate / max(float(diagonal.mean()), 1e-30)
                diagonal += 1
                kept = torch.linalg.inv(stiffness).to(tensors[0].dtype)
                self._layers.append((tensors, layer_matrix(tensors, kept).detach(), kept))

    @torch.no_grad()
    def add_gradient(self) -> None:
        # Counted in the optimiser, so that an epoch checkpoint holds it.
        self._group["anchor_steps"] = self._group.get("anchor_steps", 0) + 1
        since = self._group["anchor_steps"] % EVERY
        if since and self._group["anchor_steps"] != self._steps:
            return
        # A training that is shorter than one period has had no other pull, so this one is made in full.
        share = 1.0 if self._steps < EVERY else self._group["lr"] / self._rate
        for tensors, start, kept in self._layers:
            now = layer_matrix(tensors, kept)
            pulled = now.lerp(start + (now - start) @ kept, share)
            values = layer_tensors(pulled, tensors[0].shape, has_bias=len(tensors) == 2)
            for tensor, value in zip(tensors, values, strict=False):
                if value is not None and tensor.requires_grad:
                    tensor.copy_(value)
