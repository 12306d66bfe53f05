"""Applying a stored model to new inputs."""

from pathlib import Path

import pandas as pd
import torch

from imm.data.preprocessing import preprocessing_from_json
from imm.data.unlabelled import read_inputs
from imm.errors import ImmError
from imm.evaluation.accuracy import logit_batches
from imm.hardware import pick_device
from imm.posterior import Posterior
from imm_flows.display import progress_bar
from imm_flows.steps.result import Result, stored_result
from imm_flows.steps.work import open_posterior
from imm_flows.store.store import Store


def predict(model: str, inputs: str | Path, task: int | None = None) -> pd.DataFrame:
    """Name the class of an image, of each image in a folder, or of each row of a table.

    `model` is a result's run id. `task`, from 1, picks the head of a model that has one for each task.
    """
    with Store() as store:
        result = stored_result(store, model)
        if result.network is None:
            raise ImmError(f"Run {model} merged saved posteriors, which name no model to run.")
        posterior = open_posterior(store, result.weights)
        outputs = _outputs(result, posterior, task)
        network = result.network.holding(posterior).to(pick_device())
    items, examples = read_inputs(Path(inputs), preprocessing_from_json(posterior.details["preprocessing"]))
    best = []
    with progress_bar("Predicting") as bar:
        for logits, _ in logit_batches(network, examples):
            best.append(logits[:, list(outputs)].float().softmax(1).cpu().max(1))
            bar(len(best) * len(best[0].values), len(examples))
    names = list(outputs.values())
    return pd.DataFrame(
        {
            "input": items,
            "prediction": [names[index] for index in torch.cat([one.indices for one in best]).tolist()],
            "probability": torch.cat([one.values for one in best]).numpy(),
        }
    )


def _outputs(result: Result, posterior: Posterior, task: int | None) -> dict[int, str]:
    """The class name of each output that competes."""
    if not result.task_identity:
        if task is not None:
            raise ImmError("This model has one shared head, so it takes no --task.")
        return dict(enumerate(posterior.classes))
    if task is None or not 1 <= task <= len(result.test):
        raise ImmError(
            f"This model has a head for each task. Choose one with --task, from 1 to {len(result.test)}."
        )
    split = result.test[task - 1]
    if not set(split.classes) <= set(posterior.classes):
        raise ImmError(f"Task {task} is not part of this merge.")
    return {
        row: name.partition("/")[2]
        for row, name in zip(split.rows_in(posterior.classes), split.classes, strict=True)
    }
