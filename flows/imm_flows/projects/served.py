"""The loader inside each registered model. MLflow imports a copy of this file, without the pipeline.

In that copy, every import of `imm` below names the model's own copy of the library instead.
"""

import json
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

LIBRARY, SOURCE, SETTINGS = "imm.zip", "source", "settings.json"
TENSORS = BACKBONE, FEATURES, HEAD = ("backbone.safetensors", "features.safetensors", "head.safetensors")
RUNTIMES = ("torch", "onnx")


def _load_pyfunc(path: str, model_config: Mapping[str, Any]) -> Any:
    folder = Path(path)
    sys.path += [str(folder / LIBRARY), str(folder / SOURCE)]
    from imm.data.preprocessing import preprocessing_from_json
    from imm.errors import ImmError
    from imm.evaluation.predictor import Predictor, served_classes
    from imm.exporting.serving import OnnxPredictor
    from imm.hardware import pick_device
    from imm.models.catalogue import build_model
    from imm.models.restore import restore
    from imm.posterior import Posterior

    if model_config["runtime"] not in RUNTIMES:
        raise MlflowException.invalid_parameter_value(f"The runtime is {' or '.join(RUNTIMES)}.")
    settings = json.loads((folder / SETTINGS).read_bytes())
    network, device = settings["network"], pick_device(settings["device"])
    if network["name"].rpartition(":")[0].endswith(".py"):
        network["name"] = f"{folder / SOURCE}/{network['name']}"
    posterior = Posterior.load(*(folder / name for name in TENSORS))
    model = restore(build_model(**network), posterior).to(device).eval()
    predictor = Predictor(model, preprocessing_from_json(posterior.details["preprocessing"]), served_classes(posterior))
    if model_config["runtime"] == "onnx" and device.type == "cpu":
        try:
            predictor = OnnxPredictor.of(predictor)
        except ImmError as error:
            logging.getLogger(__name__).warning("%s It is served by torch, which is slower.", error)
    return _Served(predictor, ImmError)


class _Served:
    def __init__(self, predictor: Any, bad_input: type[Exception]) -> None:
        self.predictor, self._bad_input = predictor, bad_input

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> Any:
        try:
            return self.predictor.predict(self._as_frame(model_input), **params or {})
        except self._bad_input as error:
            # The scoring server tells its client the cause only for MLflow's own errors.
            raise MlflowException.invalid_parameter_value(str(error)) from error

    def _as_frame(self, rows: Any) -> pd.DataFrame:
        """MLflow passes rows on as they came: as a frame, records, columns or one row, or as bare texts."""
        if isinstance(rows, pd.DataFrame):
            return rows
        index = rows.index if isinstance(rows, pd.Series) else None
        rows = _plain(rows)
        is_one_row = not any(isinstance(one, list) for one in (rows.values() if isinstance(rows, dict) else [rows]))
        try:
            frame = pd.DataFrame([rows] if is_one_row else rows, index)
        except ValueError as error:
            raise self._bad_input(f"The input is not a table: {error}.") from error
        columns = self.predictor.preprocessing.signature
        return frame.set_axis([columns[0].name], axis=1) if list(frame) == [0] and len(columns) == 1 else frame


def _plain(value: Any) -> Any:
    """The scoring server wraps columns, and even single cells, in arrays."""
    if isinstance(value, dict):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return value.tolist() if isinstance(value, np.ndarray | pd.Series) else value
