"""The exact diagonal Fisher's speed against the peers, each at its best batch size."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from statistics import median

import torch
from torch import Tensor, nn

import imm
from benchmarks.peers import allow_old_peers
from benchmarks.timing import Work, in_turn, print_table, seconds, speed_up
from benchmarks.workloads import CNN, MLP, RESNET, Workload
from imm.hardware import pick_precision

Batches = Sequence[tuple[Tensor, Tensor]]
# A network with the examples in a round, and the batch sizes that each peer tries.
Case = tuple[Workload, int, Sequence[int]]
SMALL_RESNET = replace(RESNET, shape=(3, 32, 32))  # the peers take minutes on larger images
CASES = ((MLP, 16_384, (128, 512, 2048)), (CNN, 128, (4, 16, 64)), (SMALL_RESNET, 32, (4, 16, 32)))
MORE_ON_A_GPU = 8


def backpack(model: nn.Module, batches: Batches) -> float:
    from backpack import backpack, extend
    from backpack.extensions import DiagGGNExact

    if not hasattr(model, "extended"):
        vars(model)["extended"] = [extend(model, use_converter=not isinstance(model, nn.Sequential))]
    (model,), loss = model.extended, extend(nn.CrossEntropyLoss(reduction="sum"))
    totals = [torch.zeros_like(parameter) for parameter in model.parameters()]
    for inputs, labels in batches:
        with backpack(DiagGGNExact()):
            loss(model(inputs), labels).backward()
        for total, parameter in zip(totals, model.parameters(), strict=True):
            total += parameter.diag_ggn_exact
    return float(sum(total.sum() for total in totals)) / sum(len(labels) for _, labels in batches)


def nngeometry(model: nn.Module, batches: Batches) -> float:
    from nngeometry.metrics import FIM
    from nngeometry.object import PMatDiag

    dataset = torch.utils.data.TensorDataset(*map(torch.cat, zip(*batches, strict=True)))
    loader = torch.utils.data.DataLoader(dataset, len(batches[0][1]))
    return float(FIM(model, loader, PMatDiag, device=batches[0][0].device).trace())


def asdl(model: nn.Module, batches: Batches) -> float:
    allow_old_peers()
    from asdl import FISHER_EXACT, LOSS_CROSS_ENTROPY, SHAPE_DIAG, FisherConfig, get_fisher_maker

    count = sum(len(labels) for _, labels in batches)
    maker = get_fisher_maker(model, FisherConfig(FISHER_EXACT, [SHAPE_DIAG], LOSS_CROSS_ENTROPY, data_size=count))
    for number, (inputs, _) in enumerate(batches):
        maker.setup_model_call(model, inputs)
        maker.forward_and_backward(accumulate=number > 0)
    return float(sum(layer.fisher.diag.trace() for layer in model.modules() if hasattr(layer, "fisher")))


def per_example(model: nn.Module, batches: Batches) -> float:
    """Plain PyTorch: `vmap` over each example's gradient, once for each class."""
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def log_probability(weights: dict[str, Tensor], example: Tensor, label: int) -> Tensor:
        return torch.func.functional_call(model, weights, example[None])[0].log_softmax(0)[label]

    totals = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for inputs, _ in batches:
        for label, chances in enumerate(model(inputs).detach().softmax(1).T):
            gradients = torch.vmap(torch.func.grad(partial(log_probability, label=label)), (None, 0))(weights, inputs)
            for name, gradient in gradients.items():
                totals[name] += torch.tensordot(chances, gradient.square_(), 1)
    return float(sum(total.sum() for total in totals.values())) / sum(len(labels) for _, labels in batches)


def ours(model: nn.Module, batches: Batches, precision: str) -> float:
    return float(sum(tensor.sum() for tensor in imm.estimate_fisher(model, batches, precision=precision).values()))


PEERS = {
    "BackPACK": ("backpack", backpack),
    "NNGeometry": ("nngeometry", nngeometry),
    "ASDL": ("asdl", asdl),
    "vmap": ("torch", per_example),
}


def _cut(inputs: Tensor, labels: Tensor, size: int) -> Batches:
    return list(zip(inputs.split(size), labels.split(size), strict=True))


def _at_its_best(peer: Callable[..., float], model: nn.Module, tries: Sequence[Batches], trace: float) -> Work:
    """The peer at its fastest batch size. Raises unless it finds the same Fisher."""
    if abs((found := peer(model, tries[0])) / trace - 1) > 1e-2:
        raise ValueError(f"its trace is {found:.4g}, not {trace:.4g}")
    return min((partial(peer, model, batches) for batches in tries), key=seconds)


def _rows(device: torch.device, rounds: int, cases: Sequence[Case], peers: Sequence[str]) -> Iterator[list[str]]:
    precisions = (pick_precision("auto", device), "float32")
    for workload, count, sizes in cases:
        if device.type != "cpu":
            count, sizes = MORE_ON_A_GPU * count, [MORE_ON_A_GPU * size for size in sizes]
        counts = dict.fromkeys(precisions, count)
        own = [workload.data(count, device)]
        contestants: dict[str, Work] = {one: partial(ours, workload.model(device), own, one) for one in precisions}
        for name in peers:
            module, peer = PEERS[name]
            # Whole gradients of each example are too slow for more, and this has no cost for each call.
            counts[name] = 16 if peer is per_example else count
            data = [tensor[: counts[name]] for tensor in own[0]]
            tries = [_cut(*data, size) for size in ((4, 16) if peer is per_example else sizes)]
            try:
                if find_spec(module):
                    model = workload.model(device).eval()
                    for layer in model.modules():
                        if isinstance(layer, nn.ReLU):
                            layer.inplace = False  # the peers' hooks cannot take it
                    contestants[name] = _at_its_best(peer, model, tries, ours(model, tries[0], "float32"))
            except Exception as error:
                print(f"{name} does not run {workload.name}: {str(error)[:100]}", file=sys.stderr)
        times = {name: [one / counts[name] for one in all_] for name, all_ in in_turn(contestants, rounds).items()}
        fastest = min(times.keys() & PEERS.keys(), key=lambda name: median(times[name]))
        row = [workload.name, *(f"{1 / median(times[name]):,.1f}" if name in times else "–" for name in peers)]
        yield row + [
            f"{1 / median(times[name]):,.0f}, **{speed_up(times[name], times[fastest]):.1f}×**" for name in precisions
        ]


def fisher(device: torch.device, rounds: int, cases: Sequence[Case] = CASES, peers: Sequence[str] = (*PEERS,)) -> None:
    print_table(
        "The exact Fisher of ten classes, in examples a second. Ours also shows its ratio to the fastest peer.",
        ["network", *peers, "ours, default", "ours, float32"],
        _rows(device, rounds, cases, peers),
    )


def cnn_fisher(device: torch.device, rounds: int) -> None:
    """The closest race by itself."""
    fisher(device, rounds, CASES[1:2], ["BackPACK"])
