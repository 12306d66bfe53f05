"""Accuracy estimated from stored moments, for classes whose examples are gone."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from imm.moments.classes import Moments, with_ridge
from imm.moments.linear import ridge_of
from imm.moments.quadratic import QuadraticHead, is_quadratic
from imm.posterior import Posterior
from imm.training.losses import Softmaxes, restrictor

SAMPLES = 500


def estimate_accuracy(posterior: Posterior, softmaxes: Softmaxes = (), seed: int = 0) -> dict[str, float]:
    """Each known class's accuracy under the posterior's head, on Gaussian samples of its features.

    It is optimistic: a head fits its own moments, and an error in carrying them is not seen.
    """
    moments = Moments.of(posterior)
    head: Callable[[Tensor], Tensor]
    if is_quadratic(posterior):
        head = QuadraticHead(moments)
    else:
        weight, *bias = (posterior.mean[name].float() for name in posterior.head)
        head = partial(nn.functional.linear, weight=weight, bias=bias[0] if bias else None)
    restrict, ridge = restrictor(softmaxes, torch.device("cpu")), ridge_of(moments)
    noise = torch.randn(SAMPLES, moments.width, generator=torch.Generator().manual_seed(seed))
    accuracies: dict[str, float] = {}
    for row in moments.counts.nonzero().flatten().tolist():
        if not (moments.is_pooled and accuracies):
            covariance = moments.covariances[0 if moments.is_pooled else row]
            spread = noise @ torch.linalg.cholesky(with_ridge(covariance, ridge)).float().T
        logits = restrict(head(moments.means[row] + spread), torch.full((SAMPLES,), row))
        accuracies[posterior.classes[row]] = float((logits.argmax(1) == row).float().mean())
    return accuracies
