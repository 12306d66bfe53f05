"""Timing several contestants in turn, so that a slow moment of the machine hits them alike."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from statistics import median

import torch

from imm.hardware import fast_products

Work = Callable[[], object]
clock = time.perf_counter


def seconds(work: Work) -> float:
    started = clock()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return clock() - started


def in_turn(contestants: Mapping[str, Work], rounds: int) -> dict[str, list[float]]:
    """Each one's seconds in each round, after a round to warm up."""
    times = [{name: seconds(work) for name, work in contestants.items()} for _ in range(rounds + 1)]
    return {name: [one[name] for one in times[1:]] for name in contestants}


def speed_up(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median over rounds of how many times faster ours was."""
    return median(other / own for own, other in zip(ours, theirs, strict=True))


def product_rate(device: torch.device, precision: str) -> float:
    """The best FLOP/s of a large matrix product. A shared machine drifts, so measure it beside the work."""
    side = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=device).to(getattr(torch, precision))
    with fast_products():
        return 2 * side**3 / min(seconds(partial(torch.mm, matrix, matrix)) for _ in range(20))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, each row as soon as it is measured."""
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
