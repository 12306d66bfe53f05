"""The second moment of each linear and convolution layer's inputs."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from imm.errors import ImmError
from imm.hardware import device_of, fast_products
from imm.models.head import WEIGHT_LAYERS
from imm.models.outputs import Inputs, evaluating, logits_of, to_device
from imm.models.wrappers import eagerly, stored_name

# The default block is the largest in this range that keeps all layers within about MOST_NUMBERS.
SMALLEST_BLOCK, LARGEST_BLOCK = 64, 1024
MOST_NUMBERS = 2**24
POSITIONS = 16


@torch.no_grad()
def estimate_covariances(
    model: nn.Module,
    batches: Iterable[tuple[Inputs, Tensor]],
    *,
    block: int | None = None,
    positions: int | None = POSITIONS,
    seed: int = 0,
) -> dict[str, Tensor]:
    """A = E[aaᵀ] in evaluation mode for each layer that is called, by the name of its weight.

    a is a row, a token or a convolution's patch, with a 1 appended if the layer has a bias. Each result has
    shape [groups, blocks, size, size]: the diagonal blocks of A, the last one padded with zeros.
    A weight that several modules share has no single kind of input, and is left out.

    Args:
        model: Any classifier; it is left as it was found.
        batches: Pairs of inputs and labels, of any size, read once.
        block: The most inputs in a block, so a layer with d inputs takes about d × `block` numbers.
        positions: The patches that a convolution draws from each example, or None for all of them.
        seed: Seeds those draws.
    """
    layers = _layers(model)
    if block is None:
        width = sum(layer.get_parameter("weight")[0].numel() for layer in layers.values())
        block = min(max(MOST_NUMBERS // max(width, 1), SMALLEST_BLOCK), LARGEST_BLOCK)
    if block < 1 or (positions is not None and positions < 1):
        raise ImmError(f"block and positions must be at least 1, not {block} and {positions}.")
    generator = torch.Generator().manual_seed(seed)
    sums: dict[str, Tensor] = {}
    counts: dict[str, int] = {}
    mask: Tensor | None = None

    def record(name: str, layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        seen = args[0] if args else kwargs["input"]
        if seen.is_nested:  # nn.TransformerEncoder has taken out the padding
            seen = torch.cat(seen.unbind())
        if isinstance(layer, _ConvNd):
            rows = _patches(layer, seen, positions, generator)
        else:
            padded = mask is not None and seen.shape[:-1] == mask.shape
            rows = (seen[cast(Tensor, mask).bool()] if padded else seen).reshape(-1, 1, seen.shape[-1])
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        if layer.bias is not None:
            rows = nn.functional.pad(rows, (0, 1), value=1.0)
        parts = in_blocks(rows.transpose(0, 1), math.ceil(rows.shape[-1] / block))
        product = parts.mT @ parts
        sums[name] = sums[name].add_(product) if name in sums else product
        counts[name] = counts.get(name, 0) + len(rows)

    examples = 0
    with ExitStack() as stack:
        stack.enter_context(evaluating(model))
        stack.enter_context(eagerly(model))
        stack.enter_context(fast_products())
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(partial(record, name), with_kwargs=True))
        for inputs, labels in batches:
            inputs = to_device(inputs, device_of(model))
            mask = None if isinstance(inputs, Tensor) else inputs.get("attention_mask")
            logits_of(model, inputs)
            examples += len(labels)
    if not examples:
        raise ImmError("There are no examples to estimate covariances from.")
    for name, total in sums.items():
        if not total.div_(max(counts[name], 1)).isfinite().all():
            raise ImmError(f"The inputs of '{name}' hold NaN or infinity.")
    # Exactly symmetric matrices are stored in half the space.
    return {name: ((total + total.mT) / 2).cpu() for name, total in sums.items()}


def in_blocks(rows: Tensor, blocks: int) -> Tensor:
    """Cut [groups, rows, columns] into [groups, blocks, rows, size], padding the last block with zeros."""
    spare = -rows.shape[-1] % blocks
    padded = nn.functional.pad(rows, (0, spare)) if spare else rows
    cut: Tensor = padded.unflatten(-1, (blocks, -1)).transpose(1, 2)
    return cut


def layer_matrix(tensors: Sequence[Tensor], covariance: Tensor) -> Tensor:
    """A layer's weight with any bias as a last column, in the blocks of its covariance."""
    matrix = torch.cat([tensor.reshape(len(tensor), -1) for tensor in tensors], 1)
    return in_blocks(matrix.unflatten(0, (len(covariance), -1)), covariance.shape[1])


def layer_tensors(matrix: Tensor, shape: torch.Size, has_bias: bool) -> tuple[Tensor, Tensor | None]:
    """Undo `layer_matrix` for a weight of this shape."""
    flat, width = matrix.transpose(1, 2).reshape(shape[0], -1), math.prod(shape[1:])
    return flat[:, :width].reshape(shape), flat[:, width] if has_bias else None


def bias_name(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    owners = [id(own) for module in model.modules() for own in module.parameters(recurse=False)]
    return {
        stored_name(f"{name}.weight").lstrip("."): layer
        for name, layer in model.named_modules()
        if isinstance(layer, WEIGHT_LAYERS)
        and isinstance(layer.weight, nn.Parameter)
        and all(owners.count(id(own)) == 1 for own in layer.parameters(recurse=False))
    }


def _patches(layer: _ConvNd, images: Tensor, positions: int | None, generator: torch.Generator) -> Tensor:
    """[patches, groups, the inputs of one filter]. Only the patches that are drawn get copied."""
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    windows = nn.functional.pad(images, layer._reversed_padding_repeated_twice, mode)
    for axis, (size, stride, gap) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)):
        windows = windows.unfold(2 + axis, gap * (size - 1) + 1, stride)[..., ::gap]
    grid = windows.shape[2 : images.ndim]
    windows = windows.movedim(1, images.ndim - 1)
    if positions is not None and positions < math.prod(grid):
        draws = torch.randint(math.prod(grid), (len(images), positions), generator=generator)
        windows = windows[(torch.arange(len(images))[:, None], *torch.unravel_index(draws, grid))]
    return windows.reshape(-1, layer.groups, layer.weight[0].numel())
