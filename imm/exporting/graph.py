"""Tracing a predictor into one graph, and checking the graph against it."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from imm.data.preprocessing import ImagePreprocessing, TableEncoding, TablePreprocessing, TextPreprocessing
from imm.data.stores import Inputs
from imm.data.unlabelled import frame_inputs
from imm.errors import ImmError
from imm.evaluation.predictor import Predictor
from imm.exporting.intake import Intake, OwnTensors, Pixels, PlainRows
from imm.exporting.rows import EncodedRows, Tokens

TOLERANCE = 1e-3
"""How far a graph's logits and novelty may be from the model's, as a share of their size."""
_TRIALS = (1, 16)
_INTAKES: dict[type, Callable[[Any], Intake]] = {
    ImagePreprocessing: Pixels,
    TablePreprocessing: PlainRows,
    TableEncoding: EncodedRows,
    TextPreprocessing: Tokens,
}
Runtime = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]


class Graph(nn.Module):
    """From an intake's inputs to `probabilities`, `logits` and any `novelty`. The predictor must be on the CPU."""

    def __init__(self, predictor: Predictor, input_shape: Sequence[int] | None = None) -> None:
        """`input_shape` is for a model without preprocessing."""
        super().__init__()
        self.predictor, self.model, preprocessing = predictor, predictor.model, predictor.preprocessing
        if type(preprocessing) in _INTAKES:
            self.intake = _INTAKES[type(preprocessing)](preprocessing)
        elif input_shape:
            self.intake = OwnTensors(input_shape)
        else:
            raise ImmError("The shapes of this model's inputs are not stored. Export it as .safetensors.")
        self.training = False

    @property
    def output_names(self) -> list[str]:
        return ["probabilities", "logits", *["novelty"] * self.predictor.has_novelty]

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._answer(self.intake(**inputs))

    def program(self) -> torch.export.ExportedProgram:
        """For any number of examples, and any number of tokens."""
        inputs, free = self._trial(3)[0], torch.export.Dim.DYNAMIC
        shapes = {name: {0: free, 1: free} if name in ("input_ids", "attention_mask") else {0: free} for name in inputs}
        with _tracing(), torch.no_grad():
            return torch.export.export(self, (inputs,), dynamic_shapes=(shapes,))

    def onnx(self) -> torch.onnx.ONNXProgram:
        _keep_onnx_runtime_offline()
        program, names = self.program(), list(self._trial(1)[0])
        with _tracing():
            exported = torch.onnx.export(program, input_names=names, output_names=self.output_names, verbose=False)
        assert exported is not None
        graph = exported.model.graph
        for node in graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        return exported

    @torch.no_grad()
    def check(self, runtime: Runtime) -> float:
        """Raise unless the runtime answers made-up examples as the predictor does. Returns the largest error."""
        errors = []
        for count in _TRIALS:
            inputs, prepared = self._trial(count)
            expected = self._answer(prepared)
            with _tracing():
                found = runtime(inputs)
            for name in self.output_names[1:]:
                errors.append((found[name] - expected[name]).abs().max() / expected[name].abs().max().clamp_min(1))
        if not (error := float(torch.stack(errors).max())) <= TOLERANCE:
            raise ImmError(f"The exported graph's outputs differ from the model's by {error:.1e} of their size.")
        return error

    def _answer(self, inputs: Inputs) -> dict[str, Tensor]:
        logits, novelty = self.predictor.outputs_of(inputs)
        return dict(zip(self.output_names, (logits.softmax(1), logits, novelty), strict=False))

    def _trial(self, count: int) -> tuple[dict[str, Tensor], Inputs]:
        """The same made-up examples as the graph takes them, and as the predictor itself prepares them."""
        random = np.random.default_rng(count)
        if isinstance(self.intake, OwnTensors):
            inputs = torch.from_numpy(random.random((count, *self.intake.shape), np.float32))
            return {"inputs": inputs}, inputs
        frame = self.intake.made_up(count, random)
        prepared = frame_inputs(frame, self.predictor.preprocessing)
        return self.intake.read(frame), prepared


def session_of(model: Path | bytes) -> Any:
    """An ONNX Runtime session on the CPU, with as many threads as torch has."""
    _keep_onnx_runtime_offline()
    with _tracing():
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or idle threads keep cores busy
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def runtime_of(session: Any) -> Runtime:
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    return run


def _keep_onnx_runtime_offline() -> None:
    """It sends usage data unless this is set before it is imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@contextmanager
def _tracing() -> Iterator[None]:
    """Keep the exporters quiet. They run the user's own model, and so can fail with an error of any type."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        cause = error.__cause__ or error
        reason = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:200]}"
        raise ImmError(f"This model cannot be made into a graph ({reason}).") from error
    finally:
        logging.disable(disabled)
