"""Applying a stored model to new inputs."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from imm.data.preprocessing import preprocessing_from_json
from imm.data.unlabelled import read_inputs
from imm.errors import ImmError
from imm.evaluation.predictor import Outputs, Predictor, joined, served_classes
from imm.exporting.files import GRAPHS, export_graph, export_weights
from imm.hardware import pick_device
from imm.migration import with_readout
from imm.posterior import Posterior
from imm_flows.display import console, progress_bar
from imm_flows.projects.config import read_project
from imm_flows.projects.update import Update, champion_update
from imm_flows.steps.tensors import open_posterior
from imm_flows.store.store import Store
from imm_flows.studies.result import Result, stored_result


def load_model(model: str | Path, task: int | None = None) -> Predictor:
    """The model of a run id, or the champion of a project file. Its `model` is the `nn.Module`.

    `task`, from 1, picks the head of a model that has one for each task.
    """
    with Store() as store:
        stored, device = _find(store, str(model))
        return _predictor(store, stored, task, device)


def predict(
    model: str | Path, inputs: str | Path, task: int | None = None, top: int = 1, probabilities: bool = False
) -> pd.DataFrame:
    """Name the class of an image, of each image in a folder, or of each row of a table.

    `top` adds the next likeliest classes, and `probabilities` a column for every class.
    """
    predictor = load_model(model, task)
    items, examples = read_inputs(Path(inputs), predictor.preprocessing)

    def outputs() -> Iterator[Outputs]:
        with progress_bar("Predicting") as bar:
            for number, batch in enumerate(predictor.run(examples), 1):
                bar(number * len(batch[0]), len(examples))
                yield batch

    answers = predictor.answers(joined(outputs()), top, probabilities)
    return answers.assign(input=items)[["input", *answers.columns]]


def export(model: str | Path, file: str | Path, task: int | None = None) -> list[Path]:
    """Write a stored model as .onnx, .pt2 or else safetensors. Returns that file, and those that go with it."""
    file = Path(file)
    with Store() as store:
        stored, _ = _find(store, str(model))
        if file.suffix.lower() in GRAPHS:
            predictor = _predictor(store, stored, task, "cpu")
            return export_graph(predictor, file, stored.network.input_shape if stored.network else None)
        if not stored.weights:
            raise ImmError(f"Run {model} holds no model.")
        if task is not None:
            raise ImmError("A state dict holds the heads of all tasks, so it takes no --task.")
        network = stored.network.arguments() if stored.network else None
        return export_weights(with_readout(open_posterior(store, stored.weights)), file, network)


def _predictor(store: Store, stored: Result | Update, task: int | None, device: str) -> Predictor:
    if stored.network is None:
        raise ImmError("This run names no model to run.")
    if stored.network.was_edited:
        console.print(f"The source of {stored.network.name} has changed since training. Using it as it is now.")
    posterior = open_posterior(store, stored.weights)
    classes = _outputs(stored, posterior, task)
    network = stored.network.holding(posterior).to(pick_device(device)).eval()
    return Predictor(network, preprocessing_from_json(posterior.details["preprocessing"]), classes)


def _find(store: Store, model: str) -> tuple[Result | Update, str]:
    """The run that holds the model, and the device that its study or project asks for."""
    if Path(model).is_file() or model.endswith((".yaml", ".yml")):
        project = read_project(model)
        return champion_update(store, project), project.device
    if (record := store.record(model)).ref.kind == Update.kind:
        return Update.model_validate(record.step), "auto"
    return (result := stored_result(store, model)), result.device


def _outputs(stored: Result | Update, posterior: Posterior, task: int | None) -> dict[int, str]:
    """The class name of each output that competes."""
    if isinstance(stored, Update) or not stored.task_identity:
        if task is not None:
            raise ImmError("This model has one shared head, so it takes no --task.")
        return served_classes(posterior)
    if task is None or not 1 <= task <= len(stored.test):
        raise ImmError(f"This model has a head for each task. Choose one with --task, from 1 to {len(stored.test)}.")
    split = stored.test[task - 1]
    if not set(split.classes) <= set(posterior.classes):
        raise ImmError(f"Task {task} is not part of this merge.")
    return {row: posterior.classes[row].partition("/")[2] for row in split.rows_in(posterior.classes)}
