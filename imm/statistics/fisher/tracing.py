"""A forward pass that keeps the examples apart, so that one backward pass gives each its own gradients.

Two facts keep the layer-wise rules from firing where they would be wrong:
- The model only ever sees a batch of one. `vmap` runs many at once along a dimension that the model cannot
  fold, move or mix, and refuses a forward pass that branches on its data.
- A rule runs its layer on stand-ins for the parameters, once. So a parameter that is still in the autograd
  graph has some other use, and the pass is repeated with that parameter on the general path.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, disable_saved_tensors_hooks, get_gradient_edge
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from imm.errors import ImmError
from imm.models.gradients import graph_nodes
from imm.models.outputs import Inputs, logits_of
from imm.statistics.fisher.rules import RULES, Arguments, Function, add_position_sums

Totals = Mapping[Tensor, Tensor]  # parameter -> its sum of squared gradients


class Strategy(IntEnum):
    """Ways to run a model, fastest first. A model that fails on one gets the next."""

    VMAP_CHANNELS_LAST = 0  # faster convolutions, but a model may `view` their output
    VMAP = 1
    LOOP = 2  # one example at a time, still with the rules
    PLAIN_LOOP = 3  # autograd alone


@dataclass(frozen=True)
class GradientSite:
    """A place in the graph, its size, and how gradients there add to the totals."""

    edge: GradientEdge
    nbytes: int
    add: Callable[[Totals, Sequence[Tensor]], None]


def logits_of_one(model: nn.Module, inputs: Inputs) -> Tensor:
    """The [1, classes] logits of a batch of one."""

    def unsqueezed(*args: Any, **kwargs: Any) -> Any:
        output = model(*args, **kwargs)  # a bare `squeeze()` in the model drops a batch of one
        return output[None] if isinstance(output, Tensor) and output.ndim == 1 else output

    logits = logits_of(unsqueezed, inputs)
    if len(logits) != 1:
        raise ImmError(f"The model must return one row of logits an example, but returned {len(logits)}.")
    return logits


class Tracer:
    """Runs a model on inputs of one shape, and remembers what it needed."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.parameters: set[Tensor] = {p for p in model.parameters() if p.requires_grad}
        self.buffers = set(model.buffers())
        self.general: set[Tensor] = set()  # the parameters that no rule covers
        self.strategy = Strategy.VMAP_CHANNELS_LAST

    def __call__(self, inputs: Inputs, examples: int) -> tuple[Tensor, list[GradientSite]]:
        """The logits and the sites. Several examples at once need a `vmap` strategy."""
        while self.strategy < Strategy.PLAIN_LOOP:
            try:
                # Activation checkpointing would run layers again during backward, without their stand-ins.
                with disable_saved_tensors_hooks("needs the plain loop"):
                    return self._trace(inputs, examples)
            except RuntimeError as error:
                # This is how torch refuses what a strategy cannot run.
                if examples > 1 or isinstance(error, torch.OutOfMemoryError):
                    raise
                # The plain loop comes last, and raises any error that is the model's own.
                self.strategy = Strategy(self.strategy + 1)
        return logits_of_one(self.model, inputs), [_general_site(p, p) for p in self.parameters]

    def _trace(self, inputs: Inputs, examples: int) -> tuple[Tensor, list[GradientSite]]:
        while True:
            sites: list[GradientSite] = []
            if self.strategy == Strategy.LOOP:
                with _Interceptor(self, sites, {}, None):
                    logits = logits_of_one(self.model, inputs)
                sites += [_general_site(p, p) for p in self.general]
            else:
                logits = self._vmap(inputs, examples, sites)
            used = _leaves(logits) & self.parameters
            if not used <= self.general:
                self.general |= used
            elif used and self.strategy != Strategy.LOOP:
                raise RuntimeError("A parameter is used where its per-example copy cannot replace it.")
            else:
                return logits, sites

    def _vmap(self, inputs: Inputs, examples: int, sites: list[GradientSite]) -> Tensor:
        # The general path: each example gets its own copy of a parameter, and so its own gradient.
        copies = {p: p.detach().expand(examples, *p.shape).requires_grad_() for p in self.general}
        sites += [_general_site(p, copy) for p, copy in copies.items()]

        def forward(example: Inputs, own: list[Tensor], marker: Tensor) -> Tensor:
            with _Interceptor(self, sites, dict(zip(copies, own, strict=True)), marker):
                return logits_of_one(self.model, example)[0]

        singles = tree_map_only(Tensor, lambda tensor: tensor[:, None], inputs)
        with warnings.catch_warnings(), sdpa_kernel(SDPBackend.MATH):  # fused attention has no vmap backward
            warnings.filterwarnings("ignore", "There is a performance drop")
            logits: Tensor = torch.vmap(forward)(singles, list(copies.values()), torch.empty(examples))
        return logits


class _Interceptor(TorchFunctionMode):
    """Sees each torch call of one forward pass: watches layers, and swaps in the per-example copies."""

    def __init__(
        self, tracer: Tracer, sites: list[GradientSite], copies: Mapping[Tensor, Tensor], marker: Tensor | None
    ) -> None:
        super().__init__()
        self.tracer, self.sites, self.copies, self.marker = tracer, sites, copies, marker
        self.unclaimed = tracer.parameters - tracer.general

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.copies:
            args, kwargs = tree_map_only(nn.Parameter, lambda p: self.copies.get(p, p), (args, kwargs))
        if func not in RULES or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        arguments = dict(zip(RULES[func].names.split(), args, strict=False)) | kwargs
        if not self._claim(func, arguments):
            return _embed(arguments) if func is F.embedding else func(*args, **kwargs)

        def layer(inputs: Tensor) -> Tensor:
            return self._watch(func, arguments | {"input": inputs})

        if self.marker is None:
            return layer(arguments["input"][None])[0]
        return _AcrossExamples.apply(layer, arguments["input"], self.marker)

    def _claim(self, function: Function, arguments: Arguments) -> bool:
        """Take the call's weight and bias for its rule, if that is all there is to the layer."""
        own = [arguments[name] for name in ("weight", "bias") if arguments.get(name) is not None]
        others = {v for k, v in arguments.items() if isinstance(v, Tensor) and k not in ("input", "weight", "bias")}
        claimable = (
            arguments.get("weight") is not None
            and len(self.unclaimed.intersection(own)) == len(own)
            and others <= self.tracer.buffers
            and arguments["input"].numel() > 0
            and RULES[function].applies(arguments)
        )
        if claimable:
            self.unclaimed.difference_update(own)
        return claimable

    def _watch(self, function: Function, arguments: Arguments) -> Tensor:
        rule, weight, bias = RULES[function], arguments["weight"], arguments.get("bias")
        stand_in = weight.detach()
        if function is F.conv2d and self.tracer.strategy == Strategy.VMAP_CHANNELS_LAST:
            stand_in = stand_in.to(memory_format=torch.channels_last)
        # The output has to be in the graph, but the weight's own gradient is never asked for.
        stand_in.requires_grad_(not arguments["input"].requires_grad)
        stand_ins = {"weight": stand_in} | ({} if bias is None else {"bias": bias.detach()})
        output = rule.run(function, arguments | stand_ins)
        version = arguments["input"]._version

        def add(totals: Totals, gradients: Sequence[Tensor]) -> None:
            if arguments["input"]._version != version:
                raise ImmError("The model overwrites a layer's input in place, so it has no gradient.")
            rule.add_all(totals[weight], None if bias is None else totals[bias], function, arguments, gradients)

        self.sites.append(GradientSite(get_gradient_edge(output), output.nbytes, add))
        return output


class _AcrossExamples(torch.autograd.Function):
    """Steps out of `vmap` to call a layer on all examples. `marker` is batched even if the input is not."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Required by `vmap`. Autograd records the layer's own operations, so there is nothing to save."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int]:
        layer, inputs, _marker = args
        if in_dims[1] is None:
            return layer(inputs.expand(info.batch_size, *inputs.shape)), 0
        return layer(inputs.movedim(in_dims[1], 0)), 0


def _embed(arguments: Arguments) -> Tensor:
    """An embedding on the general path, where `vmap` would apply `padding_idx` to the first example only."""
    plain: Arguments = arguments | {"padding_idx": None, "sparse": False}
    output = F.embedding(**plain)
    if arguments.get("padding_idx") is None:
        return output
    padded = arguments["input"] == arguments["padding_idx"] % len(arguments["weight"])
    return torch.where(padded[..., None], output.detach(), output)


def _general_site(parameter: Tensor, leaf: Tensor) -> GradientSite:
    def add(totals: Totals, gradients: Sequence[Tensor]) -> None:
        for gradient in gradients:
            add_position_sums(totals[parameter], gradient.to_dense().reshape(-1, 1, parameter.numel()))

    return GradientSite(get_gradient_edge(leaf), leaf.nbytes, add)


def _leaves(output: Tensor) -> set[Tensor]:
    return {node.variable for node in graph_nodes(output) if hasattr(node, "variable")}
