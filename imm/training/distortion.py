"""Small random changes of pose and brightness, for a whole batch of images at once."""

import torch
from torch import Tensor, nn

# The most that an image is turned, in radians, zoomed, moved along each side, and brightened, as a logarithm.
LARGEST = (0.17, 0.12, 0.15, 0.15, 0.35)


def distorted(images: Tensor) -> Tensor:
    """Distort [examples, channels, height, width], following torch's global seed. Nothing is mirrored."""
    draws = 2 * torch.rand(len(images), len(LARGEST), device=images.device).to(images) - 1
    angle, zoom, across, down, brightness = (most * one for most, one in zip(LARGEST, draws.T, strict=True))
    cosine, sine = (1 + zoom) * angle.cos(), (1 + zoom) * angle.sin()
    matrices = torch.stack([cosine, -sine, across, sine, cosine, down], 1).view(-1, 2, 3)
    with torch.autocast(images.device.type, enabled=False):
        grid = nn.functional.affine_grid(matrices, list(images.shape), align_corners=False)
        moved = nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    # The images are normalised already, so the darkest and brightest values stand for black and white.
    black, white = images.amin((0, 2, 3), keepdim=True), images.amax((0, 2, 3), keepdim=True)
    return torch.minimum(black + (moved - black) * brightness.exp().view(-1, 1, 1, 1), white)
