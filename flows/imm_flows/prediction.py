"""Applying a stored model to new inputs."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from imm.data.preprocessing import preprocessing_from_json
from imm.data.unlabelled import read_inputs
from imm.errors import ImmError
from imm.evaluation.predictor import Outputs, Predictor
from imm.hardware import pick_device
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
        if stored.network is None:
            raise ImmError(f"Run {model} names no model to run.")
        if stored.network.was_edited:
            console.print(f"The source of {stored.network.name} has changed since training. Using it as it is now.")
        posterior = open_posterior(store, stored.weights)
        network = stored.network.holding(posterior).to(pick_device(device)).eval()
    preprocessing = preprocessing_from_json(posterior.details["preprocessing"])
    return Predictor(network, preprocessing, _outputs(stored, posterior, task))


def predict(
    model: str | Path, inputs: str | Path, task: int | None = None, top: int = 1, probabilities: bool = False
) -> pd.DataFrame:
    """Name the class of an image, of each image in a folder, or of each row of a table."""
    predictor = load_model(model, task)
    items, examples = read_inputs(Path(inputs), predictor.preprocessing)

    def outputs() -> Iterator[Outputs]:
        with progress_bar("Predicting") as bar:
            for number, batch in enumerate(predictor.run(examples), 1):
                bar(number * len(batch[0]), len(examples))
                yield batch

    answers = predictor.answers(outputs(), top, probabilities)
    return answers.assign(input=items)[["input", *answers.columns]]


def export(model: str | Path, file: str | Path) -> Posterior:
    """Write a stored model's state dict, and return the posterior that it is the mean of."""
    with Store() as store:
        stored, _ = _find(store, str(model))
        if not stored.weights:
            raise ImmError(f"Run {model} holds no model.")
        posterior = open_posterior(store, stored.weights)
        posterior.export(file)
    return posterior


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
        return dict(enumerate(posterior.classes))
    if task is None or not 1 <= task <= len(stored.test):
        raise ImmError(f"This model has a head for each task. Choose one with --task, from 1 to {len(stored.test)}.")
    split = stored.test[task - 1]
    if not set(split.classes) <= set(posterior.classes):
        raise ImmError(f"Task {task} is not part of this merge.")
    return {row: posterior.classes[row].partition("/")[2] for row in split.rows_in(posterior.classes)}
