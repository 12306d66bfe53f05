"""Squared per-example gradients of a weight matrix, by the cheapest of a few products.

With a layer's inputs a and output gradients g at positions t, the sum over examples and directions is
    Σ (Σₜ gₜ aₜᵀ)²  =  Σ Σₜ Σₛ (gₜ gₛ)(aₜ aₛ)ᵀ.
The left costs a product for each direction, less if most of g is zero.
The right costs one for all directions, over pairs of positions.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

# Elements in one temporary: about a cache on the CPU, and enough to keep an accelerator busy.
CPU_BLOCK = 2**20
ACCELERATOR_BLOCK = 2**25
# Squaring and adding one element takes about as long as this many multiply-adds inside a matrix product.
ELEMENTWISE_COST = 16
# The same for a multiply-add in a sparse product, and for finding one nonzero element.
SPARSE_COST = 2.5
GATHER_COST = 64
# Fewer features than this make a product that is cheaper than copying its gradients side by side.
NARROW = 64


def add_weight_squares(total: Tensor, inputs: Tensor, gradients: Sequence[Tensor]) -> None:
    """Add to `total`, which is [groups, outputs, features].

    `inputs` is [examples, groups, ...], and may be a strided view that is copied a few examples at a time
    into [examples, groups, positions, features]. Each gradient is [examples, groups, positions, outputs].
    """
    groups, outputs, features = total.shape
    positions = gradients[0].shape[2]
    pairs = positions * (positions + 1) // 2
    pair_cost = pairs * (outputs * features + ELEMENTWISE_COST * (2 * features + len(gradients) * outputs))
    direct_cost = len(gradients) * (positions + ELEMENTWISE_COST) * outputs * features
    if positions == 1 or pair_cost < direct_cost:
        add, step = _add_by_pairs, 4 * _block(total) // (groups * pairs * (outputs + features))
    else:
        add, step = _add_directly, _block(total) // (groups * features * (len(gradients) * outputs + positions))
        if _is_sparse(total, gradients):
            add, step = _add_sparsely, 2 * step
        elif total.is_cpu and features < NARROW:
            add = _add_one_by_one
    dtype = product_type(gradients[0], total)
    step = max(1, step)
    for start in range(0, len(inputs), step):
        rows = slice(start, start + step)
        patches = inputs[rows].reshape(-1, groups, positions, features).to(dtype)
        add(total, patches, [gradient[rows].to(dtype) for gradient in gradients])


def add_row_squares(weight: Tensor, bias: Tensor | None, inputs: Tensor, gradients: Sequence[Tensor]) -> None:
    """The same for a linear layer with one position, (Σ g²)ᵀ a², whose bias has Σ g² for free."""
    dtype = product_type(gradients[0], weight)
    first, *others = (gradient.flatten(1).to(dtype) for gradient in gradients)
    squares = first * first
    for other in others:
        squares.addcmul_(other, other)
    rows = inputs.flatten(1).to(dtype)
    weight += squares.T @ (rows * rows)
    if bias is not None:
        bias += squares.sum(0)


def product_type(gradient: Tensor, total: Tensor) -> torch.dtype:
    """bfloat16 has float32's range; float16 does not, and its products would underflow."""
    return torch.bfloat16 if gradient.dtype == torch.bfloat16 else total.dtype


def _add_directly(total: Tensor, inputs: Tensor, gradients: Sequence[Tensor]) -> None:
    # Directions side by side make one larger, faster product, as long as it stays within a block.
    step = max(1, _block(total) // (len(inputs) * total.numel()))
    for start in range(0, len(gradients), step):
        stacked = torch.cat(list(gradients[start : start + step]), dim=3)
        products = (stacked.mT @ inputs).unflatten(2, (-1, total.shape[1]))
        if products.numel() == total.numel():
            total += products[0, :, 0].square_()
        else:
            total += products.square_().sum((0, 2))  # a bfloat16 sum is float32 inside, and rounds once


def _add_one_by_one(total: Tensor, inputs: Tensor, gradients: Sequence[Tensor]) -> None:
    for gradient in gradients:
        total += (inputs.mT @ gradient).square_().sum(0).mT


def _is_sparse(total: Tensor, gradients: Sequence[Tensor]) -> bool:
    """Whether skipping zeros pays. Max pooling and a ReLU leave about one gradient in eight."""
    groups, _, features = total.shape
    sample = gradients[0][:4]
    if not total.is_cpu or sample.dtype != torch.float32 or groups > 1 or sample[0].numel() * features < CPU_BLOCK:
        return False
    share = int(sample.count_nonzero()) / sample.numel()
    return share * (SPARSE_COST * features + GATHER_COST) + GATHER_COST / len(gradients) < features


def _add_sparsely(total: Tensor, inputs: Tensor, gradients: Sequence[Tensor]) -> None:
    """Each output's row is a weighted sum of the inputs at the few positions where it has a gradient."""
    (_, outputs, features), (examples, _, positions, _) = total.shape, inputs.shape
    sizes = gradients[0].abs()
    for gradient in gradients[1:]:
        sizes.addcmul_(gradient, gradient)
    example, output, position = sizes[:, 0].bool().mT.nonzero().unbind(1)
    sources = example * positions + position
    entries = sources * outputs + output
    starts = torch.searchsorted(example * outputs + output, torch.arange(examples * outputs))
    table, squares = inputs.flatten(0, 2), total.new_zeros(examples * outputs, features)
    for gradient in gradients:
        weights = gradient.flatten().index_select(0, entries)
        products = F.embedding_bag(sources, table, starts, mode="sum", per_sample_weights=weights)
        squares.addcmul_(products, products)
    total += squares.view(examples, outputs, features).sum(0)


def _add_by_pairs(total: Tensor, inputs: Tensor, gradients: Sequence[Tensor]) -> None:
    left = _pair_products([gradient.to(total.dtype) for gradient in gradients])
    left[:, len(inputs) * inputs.shape[2] :] *= 2  # (t, s) stands for (s, t) too
    right = _pair_products([inputs])
    if right.dtype == total.dtype:
        total.baddbmm_(left.mT, right)
    else:
        total += left.to(right.dtype).mT @ right


def _pair_products(tensors: Sequence[Tensor]) -> Tensor:
    """Σ xₜ xₛ over the tensors, for t ≤ s, as [groups, pairs × examples, width] with t = s first."""
    examples, groups, positions, width = tensors[0].shape
    products = tensors[0].new_empty(groups, positions * (positions + 1) // 2, examples, width)
    first, *others = (tensor.permute(1, 2, 0, 3) for tensor in tensors)
    for gap, part in enumerate(products.split(list(range(positions, 0, -1)), dim=1)):
        torch.mul(first[:, gap:], first[:, : positions - gap], out=part)
        for other in others:
            part.addcmul_(other[:, gap:], other[:, : positions - gap])
    return products.flatten(1, 2)


def _block(total: Tensor) -> int:
    return CPU_BLOCK if total.is_cpu else ACCELERATOR_BLOCK
