"""Accuracy estimated from stored moments, for classes whose examples are gone."""

import torch
from torch import Tensor

from imm.moments.classes import Moments, with_ridge
from imm.moments.heads import DeepHead, moment_head_of
from imm.moments.linear import ridge_of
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
    is_fitted = posterior.details["head"] in ("linear", "deep") and isinstance(head, DeepHead)
    overfit, examples = _overfit(moments) if is_fitted else 0, moments.counts.sum()
    restrict, generator = restrictor(softmaxes, torch.device("cpu")), torch.Generator().manual_seed(seed)
    noise = (1 + overfit) * torch.randn(SAMPLES, moments.width, generator=generator)
    accuracies: dict[str, float] = {}
    for row in moments.counts.nonzero().flatten().tolist():
        if not (moments.is_pooled and accuracies):
            covariance = moments.covariances[0 if moments.is_pooled else row]
            spread = noise @ _factor(covariance, 1e-3 * ridge_of(moments)).float().T
        logits = head(moments.means[row] + spread)
        logits[:, row] -= overfit * examples / moments.counts[row]
        chosen = restrict(logits, torch.full((SAMPLES,), row)).argmax(1)
        accuracies[posterior.classes[row]] = float((chosen == row).float().mean())
    return accuracies


def _overfit(moments: Moments) -> float:
    """δ of Zollanvari and Dougherty (2015), for ridge discriminant analysis on N examples.

    On new examples the logits spread 1 + δ times as widely, and a class of n examples has its own δN / n lower.
    """
    ridge = ridge_of(moments)
    fitted = moments.width - ridge * float(torch.cholesky_inverse(_factor(moments.pooled(), ridge)).trace())
    return fitted / max(float(moments.counts.sum() - moments.counts.count_nonzero()) - fitted, 1)


def _factor(covariance: Tensor, ridge: float) -> Tensor:
    factor: Tensor = torch.linalg.cholesky(with_ridge(covariance, ridge))
    return factor
