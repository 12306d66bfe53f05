"""Random shifts and flips for a whole batch of images at once."""

import torch
from torch import Tensor
from torch.nn import functional

MAX_SHIFT = 1 / 8  # of each side: the usual 4 pixels at CIFAR's 32


def shifted(images: Tensor, draws: Tensor) -> Tensor:
    """Move each of [N, C, H, W] images, filling with zeros. `draws` is uniform, [N, 3]."""
    count, _, height, width = images.shape
    down, across = (max(1, int(side * MAX_SHIFT)) for side in (height, width))
    padded = functional.pad(images, (across, across, down, down))
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    top, left = (draws[:, 0] * (2 * down + 1)).long(), (draws[:, 1] * (2 * across + 1)).long()
    return windows[torch.arange(count, device=images.device), :, top, left].contiguous()


def mirrored(images: Tensor, draws: Tensor) -> Tensor:
    return torch.where(draws[:, 2].view(-1, 1, 1, 1) < 0.5, images.flip(3), images)
