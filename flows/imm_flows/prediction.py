"""Applying a stored model to new inputs."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from torch import Tensor

from imm.data.preprocessing import preprocessing_from_json
from imm.data.unlabelled import read_inputs
from imm.errors import ImmError
from imm.evaluation.accuracy import logit_batches
from imm.evaluation.predictor import Predictor
from imm.hardware import pick_device
from imm.posterior import Posterior
from imm_flows.display import console, progress_bar
from imm_flows.projects.config import read_project
from imm_flows.projects.ledger import Ledger
from imm_flows.projects.update import Update
from imm_flows.steps.work import open_posterior
from imm_flows.store.store import Store
from imm_flows.studies.result import Result, stored_result


def load_model(model: str | Path, task: int | None = None) -> Predictor:
    """The model of a run id, or the champion of a project file. Its `model` is the `nn.Module`.

    `task`, from 1, picks the head of a model that has one for each task.
    """
    with Store() as store:
        stored = _find(store, str(model))
        if stored.network is None:
            raise ImmError(f"Run {model} names no model to run.")
        if stored.network.was_edited:
            console.print(f"The source of {stored.network.name} has changed since training. Using it as it is now.")
        posterior = open_posterior(store, stored.weights)
        network = stored.network.holding(posterior).to(pick_device()).eval()
    preprocessing = preprocessing_from_json(posterior.details["preprocessing"])
    return Predictor(network, preprocessing, _outputs(stored, posterior, task))


def predict(model: str | Path, inputs: str | Path, task: int | None = None) -> pd.DataFrame:
    """Name the class of an image, of each image in a folder, or of each row of a table."""
    predictor = load_model(model, task)
    items, examples = read_inputs(Path(inputs), predictor.preprocessing)

    def logits() -> Iterator[Tensor]:
        with progress_bar("Predicting") as bar:
            for number, (batch, _) in enumerate(logit_batches(predictor.model, examples), 1):
                bar(number * len(batch), len(examples))
                yield batch

    return predictor.name(logits()).assign(input=items)[["input", "prediction", "probability"]]


def export(model: str | Path, file: str | Path) -> Posterior:
    """Write a stored model's state dict, and return the posterior that it is the mean of."""
    with Store() as store:
        stored = _find(store, str(model))
        if not stored.weights:
            raise ImmError(f"Run {model} holds no model.")
        posterior = open_posterior(store, stored.weights)
        posterior.export(file)
    return posterior


def _find(store: Store, model: str) -> Result | Update:
    if not (Path(model).is_file() or model.endswith((".yaml", ".yml"))):
        record = store.record(model)
        return Update.model_validate(record.step) if record.ref.kind == Update.kind else stored_result(store, model)
    project = read_project(model)
    if (champion := Ledger(store, project.name).champion) is None:
        raise ImmError(f"{project.name} has no champion yet. Run `imm update {model}`.")
    update = Update.model_validate(store.record(champion.run_id).step)
    return update.model_copy(update={"network": update.network_in(project)})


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
