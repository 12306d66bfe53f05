"""The library's other calls, on small and large inputs."""

import multiprocessing
import resource
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from hashlib import file_digest
from pathlib import Path

import torch
import torchvision
from torchvision.io import write_jpeg

import imm
from benchmarks.timing import print_table, seconds
from benchmarks.workloads import MLP, RESNET
from imm.data.sources import read_task
from imm.data.tasks import Options
from imm.hardware import keep_freed_memory

POSTERIORS = 10


def _merge_files(paths: list[Path], method: str) -> tuple[float, float]:
    """In a new process: the seconds, and the bytes by which its peak memory rose."""
    merge, load = imm.merge, imm.Posterior.load
    keep_freed_memory()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    taken = seconds(lambda: merge([load(path) for path in paths], method))
    return taken, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def _write_posteriors(paths: list[Path]) -> int:
    state = {name: tensor.uniform_() for name, tensor in _vit_state().items()}
    for path in paths:
        imm.Posterior({name: tensor.add_(0.01) for name, tensor in state.items()}, state).save(path)
    return sum(tensor.nbytes for tensor in state.values())


def _vit_state() -> dict[str, torch.Tensor]:
    with torch.device("meta"):
        return {
            name: torch.empty(one.shape, device="cpu")
            for name, one in torchvision.models.vit_b_16().state_dict().items()
        }


def _read_and_hash(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            file_digest(file, "sha256")


def merging(device: torch.device, rounds: int) -> None:
    def rows(paths: list[Path]) -> Iterator[list[str]]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as apart:
            size = apart.submit(_write_posteriors, paths).result()
            for method in ("mean", "mode"):
                reading = seconds(partial(_read_and_hash, paths))
                taken, memory = apart.submit(_merge_files, paths, method).result()
                yield [method, f"{taken:.1f}", f"{reading:.1f}", f"**{taken / reading:.2f}×**", f"{memory / size:.1f}"]

    with tempfile.TemporaryDirectory() as folder:
        print_table(
            f"Merging {POSTERIORS} stored ViT-B posteriors.",
            ["merge", "seconds", "reading and hashing them", "ratio", "peak memory, in models"],
            rows([Path(folder, str(number)) for number in range(POSTERIORS)]),
        )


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
