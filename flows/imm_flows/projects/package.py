"""A merge as a standard MLflow model: no pickle, and everything that it needs inside."""

import ast
import json
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import packages_distributions, version
from itertools import islice
from pathlib import Path
from typing import ClassVar, cast
from urllib.parse import urlsplit

import mlflow.pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from imm.data.kind import Preprocessing
from imm.data.preprocessing import preprocessing_from_json
from imm.evaluation.predictor import served_classes
from imm.factories import source_files
from imm.models.catalogue import locate
from imm.posterior import FORMAT_VERSION, Posterior, Tensors
from imm_flows.projects import bundle, served
from imm_flows.projects.versions import MODEL_FOLDER
from imm_flows.steps.network import Network
from imm_flows.steps.step import Step, Values
from imm_flows.steps.work import Work
from imm_flows.store.records import SOURCE_TAG, STEPS_EXPERIMENT, Refs, json_digest
from imm_flows.store.store import DamagedError

LEAST_FOR_ONNX = 1_000_000
"""With fewer weights, ONNX Runtime saves too little to be worth the seconds that tracing adds to loading."""
_DATA = f"{MODEL_FOLDER}/data/imm"


class Package(Step):
    kind: ClassVar[str] = "model"

    network: Network
    weights: Refs
    on_cpu: bool = False
    """Serve on the CPU even where there is a GPU."""

    def code(self) -> tuple[str, ...]:
        return (__name__, bundle.__name__, served.__name__)

    def compute(self, work: Work) -> Values:
        work.link(self.weights)
        posterior = work.load(self.weights)
        preprocessing = preprocessing_from_json(posterior.details["preprocessing"])
        is_large = sum(posterior.shape("mean", name).numel() for name in posterior.mean) >= LEAST_FOR_ONNX
        with tempfile.TemporaryDirectory(prefix="imm-") as scratch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*input example")  # one would be a user's example, kept
            data = Path(scratch) / "imm"
            (data / served.SOURCE).mkdir(parents=True)
            arguments, library = self.network.arguments(), bundle.private_name()
            if self.network.is_users_code:
                arguments["name"] = bundle.write_source(data / served.SOURCE, self.network.name, library)
            settings = {"network": arguments, "device": "cpu" if self.on_cpu else "auto"}
            (data / served.SETTINGS).write_text(json.dumps(settings))
            # Python imports a module once, so the loader too needs a name that no other release has.
            loader = Path(scratch) / f"{library}_loader.py"
            loader.write_bytes(bundle.importing(library, Path(served.__file__)))
            mlflow.pyfunc.save_model(
                work.run.folder / MODEL_FOLDER,
                loader_module=loader.stem,
                data_path=data,
                code_paths=[str(loader)],
                signature=_signature(preprocessing, "novelty.weight" in posterior.readout),
                model_config={"runtime": "onnx" if is_large else "torch"},
                pip_requirements=self._requirements(preprocessing, is_large),
                metadata={"classes": list(served_classes(posterior).values()), "columns": preprocessing.describe()},
            )
        self._add_files(work, posterior, library)
        return {"weights": [ref.digest for ref in self.weights]}

    def _add_files(self, work: Work, posterior: Posterior, library: str) -> None:
        """These go in after MLflow has made the folder, since it would copy them."""
        (backbone, features, head), folder = _parts(posterior), work.run.folder / MODEL_FOLDER
        stored = [(ref.digest, work.load((ref,))) for ref in self.weights]

        def source(part: Posterior, group: str) -> object:
            holders = {name: digest for digest, one in stored for name in getattr(one, group)}
            return [FORMAT_VERSION, part.tied, {name: holders[name] for name in getattr(part, group)}]

        _share(work, served.BACKBONE, source(backbone, "mean"), backbone.save)
        _share(work, served.FEATURES, source(features, "readout"), features.save)
        head.save(work.run.folder / _DATA / served.HEAD)
        _share(work, served.LIBRARY, library, partial(bundle.write_library, name=library))
        described = Model.load(folder)
        described.model_size_bytes = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        described.save(folder / "MLmodel")

    def _requirements(self, preprocessing: Preprocessing, with_onnx: bool) -> list[str]:
        names = ["torch", "torchvision", "safetensors", "pandas", "numpy", "pillow", *preprocessing.requirements]
        if with_onnx:
            names += ["onnx", "onnxscript", "onnxruntime"]
        if locate(self.network.name)[0] == "timm":
            names.append("timm")
        if self.network.is_users_code:
            providers = packages_distributions()
            imported = {name for file in source_files(self.network.name) for name in _imports(file)}
            names += sorted({one for name in imported - {"imm"} for one in providers.get(name, ())})
        return [f"{name}=={version(name).partition('+')[0]}" for name in dict.fromkeys(names)]


def _imports(file: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (one.name.partition(".")[0] for one in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _parts(posterior: Posterior) -> tuple[Posterior, Posterior, Posterior]:
    """Only what answering needs, split by how often it changes, so that versions can share files."""
    tied = {*posterior.tied, *posterior.tied.values()}
    last = {name: posterior.mean[name] for name in posterior.head if name in posterior.mean and name not in tied}
    backbone = cast(Tensors, posterior.mean).where(lambda name: name not in last)
    features = cast(Tensors, posterior.readout).where(lambda name: name.startswith("features."))
    head = {name: posterior.readout[name] for name in posterior.readout if name not in features}
    details = {
        name: posterior.details[name] for name in ("preprocessing", "readings", "unserved") if name in posterior.details
    }
    return (
        Posterior(backbone, tied=posterior.tied),
        Posterior({}, readout=features),
        Posterior(last, readout=head, classes=posterior.classes, head=posterior.head, details=details),
    )


def _share(work: Work, name: str, source: object, write: Callable[[Path], None]) -> None:
    """Make the file a hard link to an earlier version's that has the same source, or else write it."""
    store, artifact = work.store, f"{_DATA}/{name}"
    work.run.tags[SOURCE_TAG + name] = digest = json_digest(source)
    condition = f"tags.`{SOURCE_TAG}{name}` = '{digest}' and attributes.status = 'FINISHED'"
    for earlier in islice(store.search([store.experiment(STEPS_EXPERIMENT)], condition, 1), 1):
        if urlsplit(earlier.info.artifact_uri).scheme in ("file", ""):
            with suppress(DamagedError, OSError):  # some disks have no links
                (work.run.folder / artifact).hardlink_to(store.file(earlier, artifact))
                return
    write(work.run.folder / artifact)


def _signature(preprocessing: Preprocessing, has_novelty: bool) -> ModelSignature:
    # Given named columns, MLflow refuses whole numbers for doubles, and drops a column whose name is in another
    # letter case. So the model checks a table's columns itself, and its metadata names their types.
    images = [ColSpec("binary", column.name) for column in preprocessing.signature if column.type == "image"]
    novelty = [ColSpec("double", "novelty"), ColSpec("boolean", "novel")] if has_novelty else []
    outputs = Schema([ColSpec("string", "prediction"), ColSpec("double", "probability"), *novelty])
    options = ParamSchema([ParamSpec("top", "long", 1), ParamSpec("probabilities", "boolean", False)])
    return ModelSignature(Schema([*images]) if images else None, outputs, options)
