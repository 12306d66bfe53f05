"""Mean-IMM: the moments of the mixture of the posteriors."""

from dataclasses import dataclass, replace

from torch import Tensor

from imm.merging.rule import MergeRule
from imm.merging.terms import Merged, Terms, total


@dataclass(frozen=True)
class Mean(MergeRule):
    exact = True

    def merge(self, terms: Terms) -> Merged:
        """μ = Σ αₖμₖ (Lee et al. 2017)."""
        return {"mean": total(term.alpha * term.mean for term in terms)}

    def variance(self, terms: Terms, merged: Tensor, prior: float) -> Tensor:
        """Σ αₖ(Σₖ + (μₖ − μ)²), where Σₖ = 1 / (NₖFₖ + τ)."""
        return total(
            term.alpha * (1 / (term.posterior.count * term.fisher + prior) + (term.mean - merged) ** 2)
            for term in terms
        )


def running_variance(terms: Terms) -> Merged:
    """The variance of the mixture of what each task's BatchNorm layer saw."""
    centres = replace(terms, name=terms.name.removesuffix("var") + "mean")
    centre = Mean().merge(centres)["mean"]
    pairs = zip(terms, centres, strict=True)
    return {"mean": total(spread.alpha * (spread.mean + (own.mean - centre) ** 2) for spread, own in pairs)}
