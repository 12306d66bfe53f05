"""The diagonal Fisher of any classifier, from each example's own gradient."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map_only

from imm.errors import ImmError
from imm.hardware import fast_products, keep_freed_memory
from imm.models.gradients import guard_batch_of_one
from imm.models.outputs import Inputs
from imm.models.wrappers import stored_name
from imm.statistics.fisher.borrowing import borrowed, is_recurrent
from imm.statistics.fisher.chunks import Minibatch, example_shape, rechunk
from imm.statistics.fisher.directions import Directions
from imm.statistics.fisher.footprint import activation_bytes
from imm.statistics.fisher.tracing import GradientSite, Strategy, Totals, Tracer

# Bytes of activations and gradients held at once. A CPU is fastest with few enough to stay near its cache,
# yet enough to outweigh reading the weights.
MAX_BYTES = 2**30
CPU_BYTES = 2**27
CPU_BYTES_PER_WEIGHT_BYTE = 6
MAX_EXAMPLES = 1024
MAX_DIRECTIONS = 16


def estimate_fisher(
    model: nn.Module,
    batches: Iterable[Minibatch],
    estimator: str = "exact",
    *,
    outputs: Sequence[int] | None = None,
    precision: Literal["float32", "bfloat16"] | None = None,
    seed: int = 0,
) -> dict[str, Tensor]:
    """The mean over examples of E_y[(∂ log p(y|x)/∂θ)²] in evaluation mode, for each named parameter.

    Args:
        model: Any classifier; it is left as it was found. Frozen parameters get their Fisher too.
        batches: Pairs of inputs and labels, of any size, read once.
        estimator: `exact` sums y over the classes, `sampled` draws it, `empirical` takes the label.
        outputs: The logit columns that the softmax covers. Labels still index all the logits.
        precision: That of the products; the model's own by default. Sums are in float32 at least.
        seed: Seeds the draws of `sampled`.
    """
    directions = Directions(estimator, outputs, seed)
    if precision not in (None, "float32", "bfloat16"):
        raise ImmError(f"Unknown precision {precision!r}: use float32 or bfloat16.")
    _check_model(model)
    keep_freed_memory()
    device = next(model.parameters()).device
    dtype = None if precision is None else torch.float32
    # On some CPUs an LSTM fails under autocast.
    bfloat16 = precision == "bfloat16" and not is_recurrent(model)
    with (
        borrowed(model, device, dtype),
        torch.autocast(device.type, enabled=False),
        fast_products(),
    ):
        accumulator = _Accumulator(model, directions, device, dtype, bfloat16)
        for inputs, labels in rechunk(batches, accumulator.chunk_size):
            accumulator.add(inputs, labels)
        return accumulator.mean()


def _check_model(model: nn.Module) -> None:
    if next(model.parameters(), None) is None:
        raise ImmError("The model has no parameters.")
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and module.running_mean is None:
            raise ImmError(
                f"BatchNorm layer {name!r} has no running statistics, so an example has no gradient of its "
                "own. Build it with track_running_stats=True."
            )


@dataclass(frozen=True)
class _Plan:
    """How to run inputs of one shape, and how many examples and directions to hold at once."""

    tracer: Tracer
    examples: int
    directions: int


class _Accumulator:
    def __init__(
        self,
        model: nn.Module,
        directions: Directions,
        device: torch.device,
        dtype: torch.dtype | None,
        bfloat16: bool,
    ) -> None:
        self.model, self.directions, self.device, self.dtype = model, directions, device, dtype
        # The cache would keep every chunk's casts of the weights.
        self.autocast = torch.autocast(device.type, torch.bfloat16, enabled=bfloat16, cache_enabled=False)
        self.plans: dict[Hashable, _Plan] = {}
        self.examples = 0
        self.totals: Totals = {
            p: torch.zeros(p.shape, dtype=torch.promote_types(p.dtype, torch.float32), device=p.device)
            for p in model.parameters()
        }

    def chunk_size(self, example: Inputs) -> int:
        shape = example_shape(example)
        if shape not in self.plans:
            self.plans[shape] = self._plan(self._place(example))
        return self.plans[shape].examples

    def add(self, inputs: Inputs, labels: Tensor) -> None:
        plan = self.plans[example_shape(inputs)]
        with self.autocast:
            logits, sites = plan.tracer(self._place(inputs), len(labels))
        if len(labels) == 1:
            guard_batch_of_one(logits)
        self.examples += len(labels)
        directions = self.directions(logits, labels.to(logits.device))
        while sites and logits.requires_grad and (group := list(islice(directions, plan.directions))):
            self._backpropagate(logits, sites, group)

    def mean(self) -> dict[str, Tensor]:
        if not self.examples:
            raise ImmError("The Fisher needs at least one example, but there were no batches.")
        fisher = {stored_name(name): self.totals[parameter] for name, parameter in self.model.named_parameters()}
        sums = torch.stack([total.div_(self.examples).sum().to(self.device) for total in fisher.values()])
        for (name, total), is_finite in zip(fisher.items(), sums.isfinite().tolist(), strict=True):
            if not is_finite:
                raise ImmError(f"The Fisher of {name!r} is not finite: check the weights and inputs for NaN.")
            total.clamp_min_(0)  # a sum over pairs of positions can round to just below zero
        return fisher

    def _place(self, inputs: Inputs) -> Inputs:
        def place(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

        placed: Inputs = tree_map_only(Tensor, place, inputs)
        return placed

    def _plan(self, example: Inputs) -> _Plan:
        """Measure what one example holds for backward, and fit as many as the budget allows."""
        activations = activation_bytes(self.model, example) + sum(t.nbytes for t in tree_leaves(example))
        tracer = Tracer(self.model)
        # Texts come in many lengths, and a strategy that failed on one would fail on each.
        tracer.strategy = max((plan.tracer.strategy for plan in self.plans.values()), default=tracer.strategy)
        with self.autocast:
            logits, sites = tracer(example, 1)
        gradients = logits.nbytes + sum(site.nbytes for site in sites)
        budget = MAX_BYTES
        if self.device.type == "cpu":
            budget = min(budget, max(CPU_BYTES, CPU_BYTES_PER_WEIGHT_BYTE * sum(p.nbytes for p in self.totals)))
        directions = max(1, min(self.directions.count(logits.shape[1]), MAX_DIRECTIONS, budget // gradients))
        examples = min(MAX_EXAMPLES, budget // (activations + directions * gradients))
        return _Plan(tracer, max(1, examples) if tracer.strategy < Strategy.LOOP else 1, directions)

    def _backpropagate(self, logits: Tensor, sites: Sequence[GradientSite], directions: Sequence[Tensor]) -> None:
        # Only the gradients that the rules read are asked for, so autograd skips the weight gradients of those layers.
        edges = [site.edge for site in sites]
        passes = [
            torch.autograd.grad(logits, edges, direction, retain_graph=True, allow_unused=True)
            for direction in directions
        ]
        with torch.no_grad():
            for site, gradients in zip(sites, zip(*passes, strict=True), strict=True):
                if gradients[0] is not None:
                    site.add(self.totals, gradients)
