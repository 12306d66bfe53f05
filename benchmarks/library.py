"""The library's other calls, on small and large inputs."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torchvision.io import write_jpeg

import imm
from benchmarks.timing import print_table, seconds
from benchmarks.workloads import MLP, RESNET
from imm.data.sources import read_task
from imm.data.tasks import Options


def _rates(device: torch.device, folder: Path) -> Iterator[list[str]]:
    for workload, counts in ((MLP, (1000, 50_000)), (RESNET, (100, 1000))):
        model, sets = workload.model(device), [imm.from_tensors(*workload.data(count, device)) for count in counts]
        calls = {
            "`score`": lambda examples, model=model: imm.score(model, examples),
            "`estimate_covariances`": lambda examples, model=model: imm.estimate_covariances(
                model, examples.batches(250)
            ),
        }
        for name, call in calls.items():
            call(sets[0])
            rates = (f"{len(one) / seconds(partial(call, one)):,.0f} ({len(one):,})" for one in sets)
            yield [f"{name}, {workload.name}", *rates]
    photo = torch.nn.functional.interpolate(torch.rand(1, 3, 24, 32), (375, 500), mode="bicubic")[0]
    cells: dict[str, list[str]] = {"listing and hashing": [], "decoding to 224 px": []}
    for count in (100, 2000):
        for number in range(count):
            (path := folder / f"{count}/{number % 2}/{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
            write_jpeg((photo.roll(number).clamp(0, 1) * 255).byte(), str(path))
        read = partial(read_task, folder / str(count), Options(0, 0, image_size=224, mean=(0,), std=(1,)))
        examples = read()[0].train
        hashing = seconds(lambda read=read: read()[0].train.digest)
        for row, taken in zip(
            cells.values(), (hashing, seconds(partial(examples.store.check, examples.rows))), strict=True
        ):
            row.append(f"{count / taken:,.0f} ({count:,})")
    yield from ([f"{name}, 500 × 375 JPEGs", *row] for name, row in cells.items())


def calls(device: torch.device, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print_table("Examples a second (and how many).", ["call", "small", "large"], _rates(device, Path(folder)))
