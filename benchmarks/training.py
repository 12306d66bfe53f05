"""Training speed: against Avalanche and plain PyTorch loops, and the cost of each transfer technique."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from statistics import median

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

import imm
from benchmarks.peers import allow_old_peers
from benchmarks.timing import Work, in_turn, print_table, product_rate, speed_up
from benchmarks.workloads import CNN, MLP, RESNET, Workload
from imm.hardware import pick_precision

RATE = 0.01
# Each network with its batch size and the examples in a round on a CPU.
CASES = ((MLP, 50, 10_000), (MLP, 256, 15_360), (CNN, 64, 1_280), (RESNET, 64, 512))
MORE_ON_A_GPU = 8


def ours(model: nn.Module, inputs: Tensor, labels: Tensor, batch_size: int, precision: str, transfer: str = "") -> Work:
    examples = imm.from_tensors(inputs, labels)
    settings = imm.Training(1, batch_size, "sgd", RATE, precision=precision, batch_norm="match")

    def work() -> None:
        with imm.drop_transfer(model, 0.5, inputs[:2]) if transfer == "drop" else nullcontext():
            imm.train(model, examples, settings, penalties=[imm.L2Transfer(model, 1e-3)] if transfer == "l2" else [])

    return work


def plain_loop(model: nn.Module, inputs: Tensor, labels: Tensor, batch_size: int, autocast: bool) -> Work:
    optimizer = torch.optim.SGD(model.parameters(), RATE)

    def work() -> None:
        for rows in torch.randperm(len(labels), device=labels.device).split(batch_size):
            with torch.autocast(inputs.device.type, torch.bfloat16, enabled=autocast):
                loss = cross_entropy(model(inputs[rows]), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return work


def avalanche(
    model: nn.Module, inputs: Tensor, labels: Tensor, batch_size: int, penalty: Callable[[], Tensor] | None = None
) -> Work:
    """`Naive` on tensors in memory, with no logger and no metric."""
    allow_old_peers()
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import make_avalanche_dataset
    from avalanche.training import Naive
    from avalanche.training.plugins import EvaluationPlugin

    dataset = torch.utils.data.TensorDataset(inputs.cpu(), labels.cpu(), torch.zeros(len(labels), dtype=torch.long))
    experience = benchmark_from_datasets(train=[make_avalanche_dataset(dataset)]).train_stream[0]
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), RATE),
        criterion=(lambda *given: cross_entropy(*given) + penalty()) if penalty else cross_entropy,
        train_mb_size=batch_size,
        device=inputs.device,
        evaluator=EvaluationPlugin(loggers=[]),
    )
    return partial(strategy.train, experience)


def flops(workload: Workload, device: torch.device) -> int:
    """Of one example's forward and backward products."""
    with FlopCounterMode(display=False) as counter:
        workload.model(device)(workload.data(2, device)[0]).sum().backward()
    return counter.get_total_flops() // 2


def _against_peers(device: torch.device, rounds: int) -> Iterator[list[str]]:
    default = pick_precision("auto", device)
    for workload, batch_size, count in CASES:
        count *= 1 if device.type == "cpu" else MORE_ON_A_GPU
        given = (*workload.data(count, device), batch_size)
        contestants = {
            "default": ours(workload.model(device), *given, "auto"),
            "float32": ours(workload.model(device), *given, "float32"),
            "plain": plain_loop(workload.model(device), *given, autocast=False),
        }
        if default == "bfloat16":  # where it is emulated, this would take many minutes
            contestants["autocast"] = plain_loop(workload.model(device), *given, autocast=True)
        if find_spec("avalanche"):
            contestants["Avalanche"] = avalanche(workload.model(device), *given)
        times = in_turn(contestants, rounds)
        rates = {name: count / median(one) for name, one in times.items()}
        peer = "Avalanche" if "Avalanche" in times else "plain"
        row = [f"{workload.name}, batch {batch_size}", f"{peer} {rates[peer]:,.0f}"]
        row += [f"{rates[name]:,.0f}" if name in rates else "–" for name in ("plain", "autocast")]
        for name, precision in (("default", default), ("float32", "float32")):
            share = rates[name] * flops(workload, device) / product_rate(device, precision)
            row.append(f"{rates[name]:,.0f}, **{speed_up(times[name], times[peer]):.1f}×**, {share:.0%}")
        yield row


def _transfer_costs(device: torch.device, rounds: int) -> Iterator[list[str]]:
    for workload, batch_size, count in CASES:
        given = (*workload.data(count, device), batch_size, "auto")
        times = in_turn({name: ours(workload.model(device), *given, name) for name in ("", "l2", "drop")}, rounds)
        with FlopCounterMode(display=False) as forward:
            workload.model(device)(workload.data(2, device)[0])
        # The anchor's forward pass, and the gradient that flows back through it to the layer's input.
        extra = (flops(workload, device) - forward.get_total_flops() / 2) / flops(workload, device)
        costs = [speed_up(times[""], times[name]) - 1 for name in ("l2", "drop")]
        yield [f"{workload.name}, batch {batch_size}", *(f"{cost:+.0%}" for cost in (*costs, extra))]


def training(device: torch.device, rounds: int) -> None:
    print_table(
        "Training, in examples a second. Ours also shows its ratio to the peer, and its share of the product rate.",
        ["work", "peer", "plain loop", "under autocast", "ours, default", "ours, float32"],
        _against_peers(device, rounds),
    )


def transfer(device: torch.device, rounds: int) -> None:
    print_table(
        "Time over plain training, in the default precision.",
        ["work", "L2 transfer", "drop transfer", "drop transfer's extra products"],
        _transfer_costs(device, rounds),
    )
