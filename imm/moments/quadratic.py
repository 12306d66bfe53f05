"""The quadratic head of class moments: a heavy-tailed density with its own covariance for each class."""

import torch
from torch import Tensor, nn

from imm.moments.classes import Moments, with_ridge
from imm.moments.linear import NEVER, ridge_of

# Student's t, unlike a Gaussian, forgives an example for being far from every class.
DEGREES_OF_FREEDOM = 3


class QuadraticHead(nn.Module):
    """Maps features to each class's log-density, less the largest. It adds nothing to a state dict."""

    rows: Tensor
    means: Tensor
    scales: Tensor
    log_volumes: Tensor

    def __init__(self, moments: Moments) -> None:
        super().__init__()
        self.outputs = len(moments.counts)
        rows = moments.counts.nonzero().flatten()
        pooled, ridge, identity = moments.pooled(), ridge_of(moments), torch.eye(moments.width)
        scales = torch.empty(len(rows), moments.width, moments.width)
        for number, row in enumerate(rows.tolist()):
            # A class with few examples borrows its shape from the others.
            borrowed = (moments.width / (float(moments.counts[row]) + moments.width)) ** 2
            own = pooled if moments.is_pooled else moments.covariances[row].lerp(pooled, borrowed)
            factor = torch.linalg.cholesky(with_ridge(own, ridge)).float()
            scales[number] = torch.linalg.solve_triangular(factor, identity, upper=False).T
        log_volumes = -scales.diagonal(dim1=1, dim2=2).log().sum(1)
        buffers = {"rows": rows, "means": moments.means[rows], "scales": scales, "log_volumes": log_volumes}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        features = features.to(self.means.dtype)
        with torch.autocast(features.device.type, enabled=False):
            pairs = zip(self.means, self.scales, strict=True)
            distances = torch.stack([((features - mean) @ scale).square().sum(1) for mean, scale in pairs], 1)
        power = (DEGREES_OF_FREEDOM + features.shape[1]) / 2
        scores = -power * (DEGREES_OF_FREEDOM + distances).log() - self.log_volumes
        logits = scores.new_full((len(features), self.outputs), NEVER)
        return logits.index_copy(1, self.rows, scores - scores.amax(1, keepdim=True))
