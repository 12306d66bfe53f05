"""A head with a heavy-tailed density for each class. Models that were stored in format 1 can have one."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from imm.models.classifier import NEVER

DEGREES_OF_FREEDOM = 3


class QuadraticHead(nn.Module):
    """Maps features to the log-density of each class's Student's t distribution, less the largest."""

    served: Tensor
    means: Tensor
    scales: Tensor

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name in ("served", "means", "scales"):
            self.register_buffer(name, tensors[name])

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            pairs = zip(self.means, self.scales, strict=True)
            distances = torch.stack([((features - mean) @ scale).square().sum(1) for mean, scale in pairs], 1)
        power = (DEGREES_OF_FREEDOM + features.shape[1]) / 2
        scores = self.scales.diagonal(dim1=1, dim2=2).log().sum(1) - power * (DEGREES_OF_FREEDOM + distances).log()
        scores = scores.masked_fill(~self.served, -torch.inf)
        return (scores - scores.amax(1, keepdim=True)).masked_fill(~self.served, NEVER)
