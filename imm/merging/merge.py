"""Merge posteriors tensor by tensor."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from imm.errors import ImmError
from imm.merging.alpha import Alpha, mixing_weights
from imm.merging.cov import Cov
from imm.merging.lora import fold_adapters, unfold_adapters
from imm.merging.mean import Mean, running_variance
from imm.merging.rule import MergeRule
from imm.merging.rules import MERGES, merge_rule
from imm.merging.task_vectors import TaskVectors
from imm.merging.terms import Merged, Terms
from imm.posterior import Posterior, Tensors

RELATIVE_EPSILON = 1e-6


def merge(
    posteriors: Sequence[Posterior],
    method: str | MergeRule = "mode",
    alpha: Alpha = None,
    *,
    epsilon: float = RELATIVE_EPSILON,
    variance: bool = False,
    prior: float = 1.0,
    base: Posterior | None = None,
    scale: float | None = None,
) -> Posterior:
    """Merge posteriors into one, summing in float64 and holding one input tensor at a time.

    `method` is a name, or a rule with its options such as `Ties(density=0.5)`.
    Tensors are matched by name and a head's rows by class. `epsilon` is relative to the mean merged Fisher.
    `variance` adds the merged diagonal covariance, under the prior precision `prior`.
    Task-vector methods add `scale` times their merged vector to `base`; each has its own default scale.
    """
    rule = merge_rule(method) if isinstance(method, str) else method
    if scale is not None and isinstance(rule, TaskVectors):
        rule = replace(rule, scale=scale)
    method = next((name for name, kind in MERGES.items() if kind is type(rule)), type(rule).__name__)
    needs = rule.needs
    if isinstance(rule, Cov) and not any(posterior.fisher for posterior in posteriors):
        # The Fisher only serves the parameters that have no covariance, and those can take the mean.
        needs = ("covariances",)
    if not posteriors:
        raise ImmError("There are no posteriors to merge.")
    unfolded = posteriors[-1]
    posteriors, base = [fold_adapters(posterior, needs) for posterior in posteriors], base and fold_adapters(base)
    _check_inputs(posteriors, method, (*needs, *(("fisher", "count") if variance else ())))
    if variance and prior <= 0:
        raise ImmError("A merged variance needs a prior precision above 0.")
    if rule.from_base:
        if base is None:
            raise ImmError(f"The {method} merge needs `base`, the weights that the tasks started from.")
        if odd := base.mean.keys() ^ posteriors[0].mean.keys():
            raise ImmError(f"Only one of `base` and the posteriors has the tensor '{min(odd)}'.")
    if not epsilon > 0:
        raise ImmError(f"epsilon must be above 0, not {epsilon}.")
    weights = mixing_weights(alpha, len(posteriors))
    last = posteriors[-1]
    classes = tuple(dict.fromkeys(name for posterior in posteriors for name in posterior.classes))
    floor = epsilon * _fisher_scale(posteriors, weights) if "fisher" in needs else 0.0
    tied = {
        alias: name
        for alias, name in last.tied.items()
        if all(posterior.tied.get(alias) == name for posterior in posteriors)
    }

    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name in last.mean:
        if name in tied:
            continue
        terms = Terms(name, posteriors, weights, classes, floor, base)
        terms.check_shapes()
        merged = _merge_tensor(terms, rule, needs)
        if variance and name in last.fisher:
            merged["variance"] = rule.variance(terms, merged["mean"], prior)
        # float16 and bfloat16 do not hold each other's values, so together they give float32.
        dtype = reduce(torch.promote_types, (posterior.mean[name].dtype for posterior in posteriors))
        for group, tensor in merged.items():
            groups[group][name] = tensor.to(dtype if group == "mean" else torch.promote_types(dtype, torch.float32))
    groups["mean"] = {name: groups["mean"][tied.get(name, name)] for name in last.mean}

    tensors: dict[str, Any] = {group: Tensors(items) for group, items in groups.items()}
    result = Posterior(
        **tensors,
        classes=classes,
        head=last.head,
        count=sum(posterior.count for posterior in posteriors),
        tied=tied,
        details={**last.details, "merge": {"method": method, "alpha": weights, "epsilon": floor}},
    )
    return unfold_adapters(result, unfolded)


def _merge_tensor(terms: Terms, rule: MergeRule, needs: Sequence[str]) -> Merged:
    name = terms.name
    latest = [posterior for posterior, alpha in zip(terms.posteriors, terms.alpha, strict=True) if alpha][-1]
    if not latest.mean[name].is_floating_point():
        return {"mean": latest.mean[name].clone()}
    if name.endswith("running_var"):
        merged = running_variance(terms)
    elif name.endswith("running_mean") or (
        "fisher" in needs and all(name not in posterior.fisher for posterior in terms.posteriors)
    ):
        merged = Mean().merge(terms)
    elif rule.from_base and terms.is_head and terms.base and set(terms.classes) - set(terms.base.classes):
        # New classes have no row to start from, so a head that grew has no task vector.
        merged = Mean().merge(terms)
    else:
        merged = rule.merge(terms)
        if not isinstance(merged, dict) or getattr(merged.get("mean"), "shape", None) != terms.shape:
            raise ImmError(f"For '{name}', a merge must return {{'mean': a tensor of shape {list(terms.shape)}}}.")
    if not merged["mean"].sum().isfinite():
        # A constant buffer, such as an attention mask, may hold infinities.
        if name not in latest.fisher and all(torch.equal(term.mean, latest.mean[name]) for term in terms):
            return {"mean": latest.mean[name].clone()}
        broken = [str(number) for number, term in enumerate(terms, 1) if not term.mean.isfinite().all()]
        raise ImmError(f"'{name}' holds NaN or infinity in posterior {', '.join(broken) or 'statistics'}.")
    return merged


def _check_inputs(posteriors: Sequence[Posterior], method: str, needs: Sequence[str]) -> None:
    names = {name for posterior in posteriors for name in posterior.mean}
    for number, posterior in enumerate(posteriors, 1):
        if missing := names - set(posterior.mean):
            raise ImmError(f"Posterior {number} has no tensor '{min(missing)}', which another has.")
        if stray := set(posterior.fisher) - names:
            raise ImmError(f"Posterior {number} has a Fisher for '{min(stray)}', which is not in its mean.")
        if bool(posterior.classes) != bool(posteriors[0].classes):
            raise ImmError("Some posteriors name their classes and some do not. Give `classes` to all or none.")
        if not posterior.head and posterior.classes != posteriors[0].classes:
            raise ImmError(f"Posterior {number} has other classes than the first, and no head to align.")
        for need in needs:
            if not getattr(posterior, need):
                raise ImmError(f"Posterior {number} has no {need}, which this {method} merge needs.")
    if "fisher" in needs:
        covered = {name for posterior in posteriors for name in posterior.fisher}
        for number, posterior in enumerate(posteriors, 1):
            if missing := covered - set(posterior.fisher) - set(posterior.tied):
                raise ImmError(f"Posterior {number} has no Fisher for '{min(missing)}', which another has.")


def _fisher_scale(posteriors: Sequence[Posterior], weights: Sequence[float]) -> float:
    """The mean entry of Σ αₖFₖ, or 1 where it is all zeros."""
    scale = 0.0
    for number, (posterior, weight) in enumerate(zip(posteriors, weights, strict=True), 1):
        mass, size = 0.0, 0
        for name in sorted(set(posterior.fisher) - set(posterior.tied)):
            fisher = posterior.fisher[name]
            # NumPy sums in one thread, so the last bit does not depend on the number of cores.
            values = fisher.to(torch.promote_types(fisher.dtype, torch.float32)).numpy()
            part = float(values.sum(dtype="float64"))
            if not (0 <= part < float("inf")) or values.min(initial=0) < 0:
                raise ImmError(f"The Fisher of '{name}' in posterior {number} is negative, NaN or infinite.")
            mass, size = mass + part, size + values.size
        scale += weight * mass / max(size, 1)
    return scale or 1.0
