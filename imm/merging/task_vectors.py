"""Merges of task vectors: each task's weights less the weights that training started from."""

from functools import reduce

import torch
from torch import Tensor

from imm.merging.terms import Merged, Terms, total

TIES_DENSITY = 0.2


def task_arithmetic(terms: Terms) -> Merged:
    """θ₀ + λ Σ Kαₖτₖ (Ilharco et al. 2023), which for equal α is the plain sum."""
    vector = len(terms.posteriors) * total(term.alpha * term.change(terms.start) for term in terms)
    return _moved(terms, vector, 0.4)


def ties(terms: Terms) -> Merged:
    """Trim each vector to its largest entries, elect a sign, and average what agrees (Yadav et al. 2023)."""
    sign = total(term.alpha * _trimmed(term.change(terms.start)) for term in terms).sign()
    agreed, weight = torch.zeros_like(sign), torch.zeros_like(sign)
    for term in terms:
        vector = _trimmed(term.change(terms.start))
        share = term.alpha * (vector * sign > 0)
        agreed += share * vector
        weight += share
    return _moved(terms, agreed / weight.clamp_min(1e-300), 1.0)


def magmax(terms: Terms) -> Merged:
    """Keep, for each weight, the change of the largest magnitude (Marczak et al. 2024)."""
    changes = (term.change(terms.start) for term in terms)
    return _moved(terms, reduce(lambda kept, new: new.where(new.abs() > kept.abs(), kept), changes), 0.5)


def _trimmed(vector: Tensor) -> Tensor:
    dropped = int((1 - TIES_DENSITY) * vector.numel())
    return vector * (vector.abs() >= vector.abs().flatten().kthvalue(dropped + 1).values)


def _moved(terms: Terms, vector: Tensor, default_scale: float) -> Merged:
    return {"mean": terms.start + (default_scale if terms.scale is None else terms.scale) * vector}
