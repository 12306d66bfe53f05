"""Small data on disk, and ways to look at examples."""

import numpy as np
import torch
from PIL import Image


def write_folder(root, counts, size=(8, 6)):
    """Class folders of noise, each class's images depending on its name alone."""
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        generator = np.random.default_rng(list(name.encode()))
        for index in range(count):
            pixels = generator.integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


def everything(examples, batch_size=7, **options):
    inputs, labels = zip(*examples.batches(batch_size, **options), strict=True)
    return torch.cat(inputs), torch.cat(labels)


def digests(task):
    return task.train.digest, task.validation.digest, task.test.digest
