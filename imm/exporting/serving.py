"""Answering small requests through ONNX Runtime, which lays its weights out once where torch does so at each call."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch

from imm.errors import ImmError
from imm.evaluation.predictor import Outputs, Predictor
from imm.exporting.graph import Graph, Runtime, runtime_of, session_of
from imm.exporting.intake import Intake
from imm.models.convolutions import traced_as_products

MOST_ROWS = 8
"""Larger requests go to torch, in batches of bounded size and with texts sorted by length."""


@dataclass(frozen=True)
class OnnxPredictor(Predictor):
    intake: Intake
    runtime: Runtime

    @classmethod
    def of(cls, predictor: Predictor) -> "OnnxPredictor":
        """Takes some seconds. Raises `ImmError` if the model has no graph that answers as it does."""
        graph = Graph(predictor)
        with tempfile.TemporaryDirectory(prefix="imm-") as folder:
            with traced_as_products(predictor.model):
                graph.onnx().save(file := Path(folder, "model.onnx"))
            runtime = runtime_of(session_of(file))
        graph.check(runtime)
        return cls(predictor.model, predictor.preprocessing, predictor.classes, graph.intake, runtime)

    def outputs(self, frame: pd.DataFrame) -> Outputs:
        if 0 < len(frame) <= MOST_ROWS:
            with suppress(ImmError):  # bad input is refused below, with its rows numbered
                found = self.runtime(self.intake.read(frame))
                return found["logits"], found["novelty"] if self.has_novelty else torch.full([len(frame)], torch.nan)
        return super().outputs(frame)
