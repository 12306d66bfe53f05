"""Writing a model for use elsewhere. Its files appear only once they have been read back and checked."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from imm.data.kind import Preprocessing
from imm.data.preprocessing import TextPreprocessing, preprocessing_from_json
from imm.errors import ImmError
from imm.evaluation.predictor import NOVEL_ABOVE, Predictor
from imm.exporting.graph import Graph, runtime_of, session_of
from imm.posterior import Posterior

FORMAT_VERSION = 1
GRAPHS = (".onnx", ".pt2")


def export_graph(predictor: Predictor, file: Path, input_shape: Sequence[int] | None = None) -> list[Path]:
    """Write ONNX or a `torch.export` program, by the file's suffix. Returns all the files, that one first."""
    if file.suffix.lower() not in GRAPHS:
        raise ImmError(f"The name {file.name} must end in {' or '.join(GRAPHS)}.")
    if not predictor.classes:
        raise ImmError("No class has enough examples to be served yet.")
    model: Any = deepcopy(predictor.model)
    graph = Graph(replace(predictor, model=model.to("cpu", memory_format=torch.contiguous_format)), input_shape)
    described = {"classes": list(predictor.classes.values()), **graph.intake.describe()}
    described |= {"novel_above": NOVEL_ABOVE} if predictor.has_novelty else {}
    with _staged(file, described, predictor.preprocessing) as (staged, written):
        if file.suffix.lower() == ".onnx":
            graph.onnx().save(staged)
            graph.check(runtime_of(session_of(staged)))
        else:
            torch.export.save(graph.program(), staged)
            graph.check(torch.export.load(staged).module())
    return written


def export_weights(posterior: Posterior, file: Path, network: Mapping[str, Any] | None = None) -> list[Path]:
    """Write the state dict as safetensors. `network` has the arguments of `build_model`."""
    stored = posterior.details.get("preprocessing")
    preprocessing = preprocessing_from_json(stored) if stored else Preprocessing()
    with _staged(file, {"classes": posterior.classes, "network": network}, preprocessing) as (staged, written):
        posterior.export(staged)
        loaded = Posterior.load(staged)
        for ours, theirs in ((posterior.mean, loaded.mean), (posterior.readout, loaded.readout)):
            if ours.keys() != theirs.keys() or not all(_same(ours[name], theirs[name]) for name in ours):
                raise ImmError(f"{file} did not read back as it was written.")
    return written


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


@contextmanager
def _staged(
    file: Path, described: Mapping[str, Any], preprocessing: Preprocessing
) -> Iterator[tuple[Path, list[Path]]]:
    """Give a place to write the file, and a list that is filled once it and those beside it are in place."""
    written: list[Path] = []
    try:
        with tempfile.TemporaryDirectory(prefix=".imm-", dir=file.parent) as folder:
            yield (staged := Path(folder, file.name)), written
            description = json.dumps({"format": FORMAT_VERSION, **described}, indent=1, ensure_ascii=False)
            Path(f"{staged}.json").write_text(description, "utf-8")
            if isinstance(preprocessing, TextPreprocessing):
                Path(f"{staged}.tokenizer.json").write_text(preprocessing.standard_tokenizer(), "utf-8")
            names = sorted(one.name for one in staged.parent.iterdir())
            if taken := [name for name in names if file.with_name(name).is_dir()]:
                raise ImmError(f"Cannot write {file.with_name(taken[0])}: it is a folder.")
            # The model comes last, so that whoever waits for it finds the rest.
            written += reversed([staged.with_name(name).replace(file.with_name(name)) for name in reversed(names)])
    except OSError as error:
        raise ImmError(f"Cannot write {file}: {error.strerror or error}.") from error
