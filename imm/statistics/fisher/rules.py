"""Layer-wise rules: a layer's Fisher from its input and the gradients of its output.

Rules belong to torch's functions, not to module classes, so a subclass or a hook cannot change their meaning.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from imm.models.convolutions import conv2d
from imm.statistics.fisher.products import add_row_squares, add_weight_squares, product_type

Arguments = dict[str, Any]
Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Rule:
    """`add(total, function, arguments, gradients)` adds the weight's squared gradients to `total`.

    There is one gradient for each direction. They and `arguments["input"]` have the examples as an extra
    first dimension, ahead of whatever shape the model gives one example.
    """

    names: str  # the function's positional arguments
    add: Callable[[Tensor, Function, Arguments, Sequence[Tensor]], None]
    channels_first: bool = False
    applies: Callable[[Arguments], bool] = lambda arguments: True

    def run(self, function: Function, arguments: Arguments) -> Tensor:
        """The layer's output for all the examples."""
        inputs = arguments["input"]
        if self.channels_first:
            output = (conv2d if function is F.conv2d else function)(**arguments | {"input": inputs.flatten(0, 1)})
            shape = (*inputs.shape[:2], *output.shape[1:])
        else:
            output = function(**arguments)
            shape = output.shape
        # Autograd drops the node of an ordinary view when an in-place activation follows it.
        unaliased: Tensor = torch.ops.aten._unsafe_view(output, shape)
        return unaliased

    def add_all(
        self, weight: Tensor, bias: Tensor | None, function: Function, arguments: Arguments, gradients: Sequence[Tensor]
    ) -> None:
        """Add to the totals of the weight and of any bias."""
        if function is F.linear and gradients[0][0].numel() == len(weight):
            add_row_squares(weight, bias, arguments["input"], gradients)
            return
        self.add(weight, function, arguments, gradients)
        if bias is not None:
            for gradient in gradients:
                add_position_sums(bias, self.by_position(gradient, bias.numel()))

    def by_position(self, tensor: Tensor, width: int) -> Tensor:
        """An output or its gradient as [examples, positions, width]."""
        return (tensor.movedim(2, -1) if self.channels_first else tensor).reshape(len(tensor), -1, width)


def add_position_sums(total: Tensor, terms: Tensor) -> None:
    """Add the squares of gradients that are sums over the positions of [examples, positions, width]."""
    sums = (terms[:, 0] if terms.shape[1] == 1 else terms.sum(1, dtype=product_type(terms, total))).to(total.dtype)
    total += sums.square().sum(0).view_as(total)


def _linear(total: Tensor, function: Function, arguments: Arguments, gradients: Sequence[Tensor]) -> None:
    matrices = [gradient.reshape(len(gradient), 1, -1, len(total)) for gradient in gradients]
    add_weight_squares(total[None], arguments["input"], matrices)


def _convolution(total: Tensor, function: Function, arguments: Arguments, gradients: Sequence[Tensor]) -> None:
    outputs, channels, *kernel = total.shape
    groups = arguments.get("groups", 1)
    squares = total.new_zeros(groups, outputs // groups, total[0].numel())
    matrices = [
        gradient.movedim(2, -1).reshape(len(gradient), -1, groups, outputs // groups).transpose(1, 2)
        for gradient in gradients
    ]
    add_weight_squares(squares, _patches(arguments, kernel, groups), matrices)
    total += squares.view(outputs, *kernel, channels).movedim(-1, 1)


def _patches(arguments: Arguments, kernel: Sequence[int], groups: int) -> Tensor:
    """A view of what each position sees: [examples, groups, images, *positions, *kernel, channels]."""

    def per_axis(value: int | Sequence[int]) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (len(kernel) // len(values))

    dilations = per_axis(arguments.get("dilation", 1))
    spans = [dilation * (size - 1) for dilation, size in zip(dilations, kernel, strict=True)]
    padding = arguments.get("padding", 0)
    if padding == "same":
        margins = [(span // 2, span - span // 2) for span in spans]
    else:
        margins = [(margin, margin) for margin in per_axis(0 if padding == "valid" else padding)]
    sides = [side for margin in reversed(margins) for side in margin]
    patches = F.pad(arguments["input"].movedim(2, -1), [0, 0, *sides])
    for axis, stride in enumerate(per_axis(arguments.get("stride", 1))):
        patches = patches.unfold(2 + axis, spans[axis] + 1, stride)[..., :: dilations[axis]]
    grouped = torch.unflatten(patches.movedim(2 + len(kernel), -1), -1, (groups, -1))
    return grouped.movedim(-2, 1)


def _normalisation(total: Tensor, function: Function, arguments: Arguments, gradients: Sequence[Tensor]) -> None:
    rule = RULES[function]
    plain = {
        name: value.to(total.dtype) if isinstance(value, Tensor) else value
        for name, value in arguments.items()
        if name not in ("weight", "bias")
    }
    if function is F.rms_norm and plain.get("eps") is None:
        plain["input"] = arguments["input"]  # its default epsilon depends on the input's type
    normalised = rule.by_position(rule.run(function, plain), total.numel()).to(total.dtype)
    for gradient in gradients:
        add_position_sums(total, rule.by_position(gradient, total.numel()) * normalised)


def _embedding(total: Tensor, function: Function, arguments: Arguments, gradients: Sequence[Tensor]) -> None:
    vocabulary, width = total.shape
    tokens = arguments["input"].reshape(len(gradients[0]), -1)
    # A token that an example repeats has one gradient, summed before it is squared.
    offsets = vocabulary * torch.arange(len(tokens), device=tokens.device)[:, None]
    keys, slots = (tokens + offsets).flatten().unique(return_inverse=True)
    rows = keys % vocabulary
    squares = total.new_zeros(len(keys), width)
    for gradient in gradients:
        sums = torch.zeros_like(squares).index_add_(0, slots, gradient.reshape(-1, width).to(total.dtype))
        squares.addcmul_(sums, sums)
    if arguments.get("padding_idx") is not None:
        squares[rows == arguments["padding_idx"] % vocabulary] = 0
    total.index_add_(0, rows, squares)


_CONVOLUTION = Rule(
    "input weight bias stride padding dilation groups",
    _convolution,
    channels_first=True,
    applies=lambda arguments: arguments["input"].ndim == arguments["weight"].ndim,
)
RULES: dict[Function, Rule] = {
    F.linear: Rule("input weight bias", _linear, applies=lambda arguments: arguments["weight"].ndim == 2),
    F.conv1d: _CONVOLUTION,
    F.conv2d: _CONVOLUTION,
    F.conv3d: _CONVOLUTION,
    F.batch_norm: Rule(
        "input running_mean running_var weight bias training momentum eps",
        _normalisation,
        channels_first=True,
        applies=lambda arguments: not arguments.get("training"),
    ),
    F.group_norm: Rule("input num_groups weight bias eps", _normalisation, channels_first=True),
    F.layer_norm: Rule("input normalized_shape weight bias eps", _normalisation),
    F.rms_norm: Rule("input normalized_shape weight eps", _normalisation),
    F.embedding: Rule(
        "input weight padding_idx max_norm norm_type scale_grad_by_freq sparse",
        _embedding,
        applies=lambda arguments: not (arguments.get("max_norm") or arguments.get("scale_grad_by_freq")),
    ),
}
