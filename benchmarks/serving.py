"""One input through a registered model, beside its bare network in ONNX Runtime.

Run `python -m benchmarks.serving`. Each model is a project with `method: frozen` that has learnt one batch. The bare
network has no decoding, preprocessing, head or novelty score, and its graph is fixed to the shape of that one input.
"""

import argparse
import os
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import torch

from benchmarks.streams import batches_of, read_part
from benchmarks.timing import print_table
from imm.data.unlabelled import frame_inputs
from imm.exporting.graph import session_of

CALLS = 20


def registered(data, folder):
    """The project's file, and the address of its registered model."""
    import imm_flows

    (inbox := folder / data).mkdir()
    batches_of(f"{data}/same", count=10)[0].save(inbox / "first")
    (project := folder / f"{data}.yaml").write_text(
        f"name: {data}\ninbox: {data}\nsettle_seconds: 0\nmethod: frozen\ndevice: cpu\n"
    )
    imm_flows.update_project(project)
    return project, f"models:/{data}@champion"


def bare_network(predictor, request, file):
    inputs = frame_inputs(request, predictor.preprocessing)
    named = {"inputs": inputs} if isinstance(inputs, torch.Tensor) else inputs
    network = predictor.model.backbone
    torch.onnx.export(network, tuple(named.values()), file, input_names=list(named), verbose=False)
    session, arrays = session_of(file), {name: tensor.numpy() for name, tensor in named.items()}
    return lambda: session.run(None, arrays)


def sizes(folder):
    """The megabytes of the newest version, and of its files that a later one with the same backbone cannot share."""
    head = max(folder.rglob("head.safetensors"), key=lambda file: file.stat().st_mtime)
    files = {file: file.stat().st_size / 1e6 for file in head.parents[2].rglob("*") if file.is_file()}
    own = sum(size for file, size in files.items() if file.stem not in ("backbone", "features"))
    return f"{sum(files.values()):.1f}", f"{own:.1f}"


def compare(data, folder, rounds, clock):
    import mlflow

    import imm_flows
    from imm_flows.store.store import Store

    project, address = registered(data, folder)
    with Store() as store:
        mlflow.set_tracking_uri(store.uri)
    started = clock()
    model = mlflow.pyfunc.load_model(address)
    loading, in_torch = clock() - started, mlflow.pyfunc.load_model(address, model_config={"runtime": "torch"})
    request = read_part(data, "val").inputs[:1]
    contestants = [
        bare_network(imm_flows.load_model(project), request, folder / "bare.onnx"),
        lambda: model.predict(request),
        lambda: in_torch.predict(request),
    ]

    def milliseconds(call):
        call()
        started = clock()
        for _ in range(CALLS):
            call()
        return 1000 * (clock() - started) / CALLS

    times = [[milliseconds(call) for call in contestants] for _ in range(rounds)]
    bare, ours, slow = (f"{median(one):.2f}" for one in zip(*times, strict=True))
    ratio = median(one[1] / one[0] for one in times)
    return data, model.model_config["runtime"], bare, ours, f"{ratio:.2f}", slow, f"{loading:.1f}", *sizes(folder)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("data", nargs="*", default=["gtsrb", "banking77", "letter", "adult", "churn"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; use with OMP_NUM_THREADS=1")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    clock = time.process_time if given.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"IMM_HOME": f"{folder}/home", "PREFECT_HOME": f"{folder}/prefect", "ORT_DISABLE_TELEMETRY": "1"}
        for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL"):
            os.environ.pop(name, None)
        rows = [compare(data, Path(folder), given.rounds, clock) for data in given.data]
    columns = ["data", "runtime", "bare network, ms", "registered, ms", "ratio", "runtime: torch, ms", "loading, s"]
    columns += ["version, MB", "not shared, MB"]
    print_table(f"One input, on {torch.get_num_threads()} threads, by {clock.__name__}", columns, rows)


if __name__ == "__main__":
    main()
