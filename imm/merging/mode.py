"""Mode-IMM: the mode of the product of the posteriors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from imm.merging.rule import MergeRule
from imm.merging.terms import Merged, Terms, total

# Tensors are merged in chunks of this many float64 entries, which fit in the processor's cache.
BLOCK = 2**16


@dataclass(frozen=True)
class Mode(MergeRule):
    needs = ("fisher",)
    exact = True

    def merge(self, terms: Terms) -> Merged:
        """μ = Σ αₖ(Fₖ + ε)μₖ / Σ αₖ(Fₖ + ε) (Lee et al. 2017), with the running sum Σ αₖFₖ."""
        # Adding to −0 changes no bit, not even the sign of a zero.
        weighted, fisher = (torch.full(terms.shape, -0.0, dtype=torch.float64) for _ in range(2))
        rows = max(1, BLOCK // max(1, terms.shape[1:].numel()))
        for term in terms:
            tensors = torch.atleast_1d(weighted, fisher, term.stored("mean"), term.stored("fisher"))
            blocks = list(zip(*(tensor.split(rows) for tensor in tensors), strict=True))
            alphas = term.alpha.split(rows) if term.alpha.ndim else [term.alpha.item()] * len(blocks)
            # No fused multiply-add, whose rounding would differ between machines.
            for (weighted_sum, fisher_sum, own_mean, own_fisher), alpha in zip(blocks, alphas, strict=True):
                evidence = own_fisher.to(torch.float64, copy=True).mul_(alpha)
                fisher_sum += evidence
                weighted_sum += evidence.add_(alpha * terms.epsilon).mul_(own_mean)
        return {"mean": weighted.div_(fisher + terms.epsilon), "fisher": fisher}

    def variance(self, terms: Terms, merged: Tensor, prior: float) -> Tensor:
        """1 / Σ αₖ(NₖFₖ + τ)."""
        return 1 / total(term.alpha * (term.posterior.count * term.fisher + prior) for term in terms)
