"""Merging large stored posteriors: checking their digests, merging, and writing the result."""

import multiprocessing
import resource
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
import torchvision

from benchmarks.timing import print_table, seconds
from benchmarks.workspaces import new_workspace
from imm.hardware import keep_freed_memory
from imm.posterior import Posterior

POSTERIORS = 10


def _store_posteriors() -> tuple[list[object], int]:
    from imm_flows.store.records import STEPS_EXPERIMENT, TENSORS_FILE
    from imm_flows.store.store import Store
    from imm_flows.store.writer import RunWriter

    with torch.device("meta"):
        shapes = torchvision.models.vit_b_16().state_dict()
    state, sources = {name: torch.rand(one.shape) for name, one in shapes.items()}, []
    with Store() as store:
        for number in range(POSTERIORS):
            with RunWriter(store, STEPS_EXPERIMENT, "ViT-B", "import", str(number)) as run:
                Posterior({name: one.add_(0.01) for name, one in state.items()}, state).save(run.folder / TENSORS_FILE)
                sources.append((run.finish({}, {}).ref,))
    return sources, sum(one.nbytes for one in state.values())


def _measure(sources: list[object], method: str) -> tuple[float, float, int]:
    """The seconds to merge, those to only read and hash, and the bytes by which the peak memory rose."""
    from imm_flows.steps.merge import Merge
    from imm_flows.store.store import Store

    keep_freed_memory()
    step = Merge(inputs=sources, method=method, alpha=[1 / POSTERIORS] * POSTERIORS)
    for _ in range(2):  # the first reading fills the page cache
        with Store() as store:
            reading = seconds(lambda store=store: [store.tensors(ref) for (ref,) in sources])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with Store() as store:
        taken = seconds(lambda: step.derive(store).save(store.workspace.home / "merged"))
    return taken, reading, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def _rows() -> Iterator[list[str]]:
    # A new process for each part, so that the peak memory is its own. A spawned one would inherit this one's.
    context = multiprocessing.get_context("forkserver")
    with new_workspace(), ProcessPoolExecutor(1, context, max_tasks_per_child=1) as apart:
        sources, size = apart.submit(_store_posteriors).result()
        for method in ("mean", "mode"):
            taken, reading, memory = apart.submit(_measure, sources, method).result()
            yield [method, f"{taken:.1f}", f"{reading:.1f}", f"**{taken / reading:.2f}×**", f"{memory / size:.1f}"]


def merging(device: torch.device, rounds: int) -> None:
    print_table(
        f"Merging {POSTERIORS} stored ViT-B posteriors.",
        ["merge", "seconds", "reading and hashing alone", "ratio", "peak memory, in models"],
        _rows(),
    )
