"""Accuracy estimated from stored moments, for classes whose examples are gone."""

import torch

from imm.moments.classes import Moments, with_ridge
from imm.moments.heads import DeepHead, moment_head_of
from imm.moments.linear import Overfit, overfit_of, ridge_of
from imm.posterior import Posterior
from imm.training.losses import Softmaxes, restrictor

SAMPLES = 500


def estimate_accuracy(posterior: Posterior, softmaxes: Softmaxes = (), seed: int = 0) -> dict[str, float]:
    """Each known class's accuracy under the posterior's head, on Gaussian samples of its features.

    A linear head's fit to the noise in its own moments is taken out. An error in carrying them is not seen.
    """
    moments, head = Moments.of(posterior), moment_head_of(posterior)
    if head is None:
        weight, *bias = (posterior.mean[name].float() for name in posterior.head)
        head, moments = (
            DeepHead(weight, bias[0] if bias else weight.new_zeros(len(weight))),
            moments.first(weight.shape[1]),
        )
    is_discriminant = (kind := posterior.details["head"]) == "deep" or (kind == "linear" and len(posterior.head) == 2)
    overfit = overfit_of(moments) if is_discriminant else Overfit(0, 0)
    restrict, generator = restrictor(softmaxes, torch.device("cpu")), torch.Generator().manual_seed(seed)
    noise = torch.randn(SAMPLES, moments.width, generator=generator)
    ridge = 1e-2 * ridge_of(moments)  # only so that a singular covariance has a factor
    accuracies: dict[str, float] = {}
    for row in moments.counts.nonzero().flatten().tolist():
        if not (moments.is_pooled and accuracies):
            covariance = moments.covariances[0 if moments.is_pooled else row]
            # A class that has decayed counts for less in the head, which is then fitted less to its examples.
            share = 1 if moments.is_pooled else moments.counts[row] / moments.sizes[row] / moments.mean_weight
            spread = (
                (1 + share * overfit.excess) * noise @ torch.linalg.cholesky(with_ridge(covariance, ridge)).float().T
            )
        logits = head(moments.means[row] + spread)
        logits[:, row] -= overfit.noise / moments.sizes[row]
        chosen = restrict(logits, torch.full((SAMPLES,), row)).argmax(1)
        accuracies[posterior.classes[row]] = float((chosen == row).float().mean())
    return accuracies
