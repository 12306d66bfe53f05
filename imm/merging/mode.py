"""Mode-IMM: the mode of the product of the posteriors."""

from torch import Tensor

from imm.merging.terms import Merged, Terms, total


def mode(terms: Terms) -> Merged:
    """μ = Σ αₖ(Fₖ + ε)μₖ / Σ αₖ(Fₖ + ε) (Lee et al. 2017), with the running sum Σ αₖFₖ."""
    weighted: Tensor | None = None
    for term in terms:
        evidence = term.alpha * term.fisher
        part = (evidence + term.alpha * terms.epsilon).mul_(term.mean)
        if weighted is None:
            weighted, fisher = part, evidence
        else:
            weighted += part
            fisher += evidence
    assert weighted is not None
    return {"mean": weighted.div_(fisher + terms.epsilon), "fisher": fisher}


def mode_variance(terms: Terms, merged: Tensor, prior: float) -> Tensor:
    """1 / Σ αₖ(NₖFₖ + τ)."""
    return 1 / total(term.alpha * (term.posterior.count * term.fisher + prior) for term in terms)
