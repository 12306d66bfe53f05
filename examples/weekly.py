"""Twelve weeks of CIFAR-10 through `imm update`, beside fine-tuning and joint training on the same batches.

    python examples/weekly.py CIFAR_FOLDER NEW_WORK_FOLDER

CIFAR_FOLDER has train/CLASS/*.png and test/CLASS/*.png. It prints a row for each week.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import torch

import imm_flows
from imm.data.unlabelled import read_inputs
from imm.evaluation.accuracy import logit_batches
from imm_flows.flows.update import TurnedDownError

ALL = "airplane automobile bird cat deer dog frog horse ship truck"
# What arrives, its classes, and how many images of each.
WEEKS = [
    ("new", "airplane automobile", 150),
    ("new", "bird cat", 150),
    ("returning", "airplane bird", 100),
    ("empty", "", 0),
    ("new", "deer dog", 150),
    ("duplicate", "", 0),
    ("new", "frog", 150),
    ("shuffled", "horse ship", 150),
    ("new", "horse ship", 150),
    ("returning", "cat deer dog", 100),
    ("new", "truck", 40),
    ("returning", ALL, 40),
]
TEST_IMAGES = 100
TRAINING = {"epochs": 2, "batch_size": 32}


def write_batch(folder, images, classes, count, shuffled=False):
    files = [(name, images[name].pop()) for name in classes for _ in range(count)]
    labels = [name for name, _ in files]
    for (name, file), label in zip(files, random.sample(labels, len(labels)) if shuffled else labels, strict=True):
        (folder / label).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / label / f"{name}-{file.name}")


def held_back_logits(model, folder):
    """The logits and labels of the test images of the classes that the model knows."""
    predictor = imm_flows.load_model(model)
    rows = {name: row for row, name in predictor.classes.items()}
    items, examples = read_inputs(folder, predictor.preprocessing)
    labels = torch.tensor([rows.get(item.partition("/")[0], -1) for item in items])
    known = (labels >= 0).nonzero().flatten()
    return torch.cat([logits for logits, _ in logit_batches(predictor.model, examples.select(known))]), labels[known]


def percent(logits, labels):
    """Every class has as many test images, so each counts equally."""
    return f"{100 * (logits.argmax(1) == labels).double().mean():.1f}"


def main(cifar, work):
    random.seed(0)
    train, test = (
        {name: sorted((cifar / part / name).iterdir()) for name in ALL.split()} for part in ("train", "test")
    )
    write_batch(work / "test", test, ALL.split(), TEST_IMAGES)
    project, inbox = work / "project.yaml", work / "inbox"
    project.write_text(json.dumps({"name": "weekly", "inbox": "inbox", "settle_seconds": 0, "training": TRAINING}))
    absorbed, known = [], 0
    print("| week | batch | verdict | accuracy | earlier, among themselves: estimate / true | among all |")
    for week, (kind, classes, count) in enumerate(WEEKS, 1):
        # The project sees only the inbox. The copies are for the two baselines.
        copy = work / "copies" / f"week{week:02}"
        write_batch(copy, train, classes.split(), count, kind == "shuffled")
        inbox.mkdir()
        if kind != "empty":
            shutil.copytree(absorbed[-1] if kind == "duplicate" else copy, inbox / copy.name)
        try:
            outcomes = imm_flows.update_project(str(project))
        except TurnedDownError as error:
            outcomes = error.outcomes
        shutil.rmtree(inbox)
        cells = [
            week,
            f"{kind}: {count} × {classes}" if count else kind,
            outcomes[0].standing.state if outcomes else "-",
        ]
        if cells[-1] == "absorbed":
            absorbed.append(str(copy))
            logits, labels = held_back_logits(project, work / "test")
            cells.append(percent(logits, labels))
            estimates = [check.value for check in outcomes[0].checks if "estimate" in check.name]
            for estimate, outputs in zip(estimates, (known, logits.shape[1]), strict=False):
                cells.append(
                    f"{100 * estimate:.1f} / {percent(logits[labels < known, :outputs], labels[labels < known])}"
                )
            known = logits.shape[1]
        elif cells[-1] in ("rejected", "held"):
            cells.append(outcomes[0].standing.note)
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    baselines = {
        "tasks": {"sources": absorbed, "image_size": 64, "test": 0.01},
        "model": {"name": "resnet18.a1_in1k", "pretrained": True},
        "training": TRAINING | {"learning_rate": 3e-4},
        "learners": ["weight", "joint"],
        "merges": ["none"],
        "matrix": False,
    }
    (work / "baselines.yaml").write_text(json.dumps(baselines))
    for learner, run_id in (
        imm_flows.run_study(str(work / "baselines.yaml")).groupby("learner")["run_id"].first().items()
    ):
        print(learner, percent(*held_back_logits(run_id, work / "test")))


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
