"""The loader inside each registered model. MLflow imports a copy of this file, without the pipeline.

In that copy, every import of `imm` below names the model's own copy of the library instead.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

LIBRARY, SOURCE, SETTINGS, POSTERIOR = "imm.zip", "source", "settings.json", "posterior.safetensors"


def _load_pyfunc(path: str) -> Any:
    folder = Path(path)
    sys.path += [str(folder / LIBRARY), str(folder / SOURCE)]
    from imm.data.preprocessing import preprocessing_from_json
    from imm.evaluation.predictor import Predictor
    from imm.hardware import pick_device
    from imm.models.catalogue import build_model
    from imm.models.restore import restore
    from imm.posterior import Posterior

    settings = json.loads((folder / SETTINGS).read_bytes())
    network = settings["network"]
    if network["name"].rpartition(":")[0].endswith(".py"):
        network["name"] = f"{folder / SOURCE}/{network['name']}"
    posterior = Posterior.load(folder / POSTERIOR)
    model = restore(build_model(**network), posterior).to(pick_device(settings["device"])).eval()
    preprocessing = preprocessing_from_json(posterior.details["preprocessing"])
    return _Served(Predictor(model, preprocessing, dict(enumerate(posterior.classes))))


class _Served:
    def __init__(self, predictor: Any) -> None:
        self.predictor = predictor

    def predict(self, model_input: Any) -> Any:
        from imm.errors import ImmError

        try:
            return self.predictor.predict(_as_frame(model_input))
        except ImmError as error:
            # The scoring server tells its client the cause only for MLflow's own errors.
            raise MlflowException.invalid_parameter_value(str(error)) from error


def _as_frame(rows: Any) -> pd.DataFrame:
    """MLflow passes a table's rows on as they came: as a frame, as records, as columns, or as one row."""
    if isinstance(rows, dict) and all(np.ndim(value) == 0 for value in rows.values()):
        rows = [rows]
    return pd.DataFrame(rows)
