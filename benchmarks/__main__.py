"""Run `python -m benchmarks` from the repository's root. Parts and peers that are not installed are skipped."""

import argparse
import time
import warnings
from importlib.util import find_spec

import torch

from benchmarks import timing
from benchmarks.fisher import cnn_fisher, fisher
from benchmarks.library import calls
from benchmarks.merging import merging
from benchmarks.product import commands, study
from benchmarks.scaling import traffic, workers
from benchmarks.training import training, transfer
from imm.hardware import pick_device, pick_precision

PARTS = {
    part.__name__: part
    for part in (training, transfer, fisher, cnn_fisher, merging, calls, commands, study, workers, traffic)
}
NEEDS = dict.fromkeys(("merging", "commands", "workers", "traffic"), ("prefect", "mlflow"))
NEEDS["study"] = ("prefect", "mlflow", "avalanche")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all by default")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-seconds", action="store_true", help="time one thread's work, for a busy machine")
    arguments = parser.parse_args()
    if arguments.cpu_seconds:
        torch.set_num_threads(1)
        timing.clock = time.process_time
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part '{min(unknown)}'")
    warnings.simplefilter("ignore")
    device = pick_device(arguments.device)
    precisions = dict.fromkeys(["float32", pick_precision("auto", device)])
    rates = ", ".join(f"{timing.product_rate(device, one) / 1e9:,.0f} GFLOP/s in {one}" for one in precisions)
    print(f"torch {torch.__version__} on {device} with {torch.get_num_threads()} threads. Products reach {rates}.")
    for name in arguments.parts or PARTS:
        if missing := [module for module in NEEDS.get(name, ()) if not find_spec(module)]:
            print(f"\nSkipping {name}: {missing[0]} is not installed.")
        else:
            PARTS[name](device, arguments.rounds)


if __name__ == "__main__":
    main()
