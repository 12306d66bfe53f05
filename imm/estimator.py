"""A project in one object, with no servers, in the manner of scikit-learn."""

import json
from dataclasses import asdict, dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from imm.data.images.pixels import ImagePreprocessing
from imm.data.memory import Prepared, as_frame, read_examples
from imm.data.names import DEFAULT_ENCODER, class_name, is_encoder
from imm.data.options import Options, ReadOptions
from imm.data.preprocessing import preprocessing_from_json
from imm.data.text.hub import encoder_config
from imm.errors import ImmError
from imm.evaluation.bounds import Gate
from imm.evaluation.checks import Check, ClassRecord
from imm.evaluation.predictor import Predictor, served_classes
from imm.exporting.files import export_graph
from imm.hardware import pick_device
from imm.methods.auto.judging import judge
from imm.methods.auto.method import LEAST_SERVED, with_preprocessing
from imm.methods.auto.named import served_method
from imm.methods.method import State
from imm.methods.runner import DirectRunner, TaskExamples
from imm.methods.stage import packed, starting_state, unpacked
from imm.models.catalogue import build_model, own_preprocessing, without_download
from imm.models.defaults import IMAGE_MODEL, TABLE_OPTIONS, image_side
from imm.models.restore import backbone_of, restore
from imm.posterior import Posterior
from imm.seeds import derive_seed, seeded
from imm.training.settings import Training

HELD_OUT = 0.15


class RejectedError(ImmError):
    """The gate turned a batch down, and the classifier is as it was."""


@dataclass(eq=False)
class IncrementalClassifier:
    """Learns batch after batch of table rows, texts or images, and keeps none of them."""

    model: str | None = None
    """mlp, cnn, or the name of a pretrained timm, torchvision or Hugging Face model. By default it suits the input."""
    method: str = "auto"
    decay: float = 1.0
    priors: Literal["seen", "equal"] = "seen"
    alpha: float | None = None
    training: Training = Training()
    gate: Gate = Gate()
    image_size: int | None = None
    seed: int = 0
    device: str = "auto"

    def partial_fit(self, X: Any, y: Any, classes: Any = None, *, accept: bool = False) -> Self:
        """Learn one batch. New classes may come at any time, so `classes` is not needed.

        Raises `RejectedError` if the gate turns the batch down, unless `accept` overrules it.
        """
        fitted, given = hasattr(self, "state_"), np.asarray(y).ravel()
        if given.dtype.kind == "f" and (given % 1 > 0).any():
            raise ImmError("The labels are continuous numbers, not classes. If they are names, give them as text.")
        if fitted:
            options = Options(validation=HELD_OUT, seed=self.seed, preprocessing=self._predictor.preprocessing)
            prepared = read_examples(X, y, options, ReadOptions(classes=tuple(self._labels)))
            described, network, champion = self._described, backbone_of(self._predictor.model), self.state_
        else:
            prepared, described = self._first(X, y)
            with seeded(derive_seed(self.seed, "start")):
                network = self._built(described)
            champion = starting_state(network, prepared.task.classes, prepared.task.train, self.seed)
        task, seed = prepared.task, derive_seed(self.seed, champion.tasks)
        chosen: dict[str, Any] = {"decay": self.decay, "priors": self.priors, "alpha": self.alpha}
        method = served_method(self.method, pretrained=described["pretrained"], **chosen)
        try:
            run = DirectRunner(network, task.classes, task.train, task.validation, self.training, seed)
            candidate = method.learn(with_preprocessing(champion, prepared.preprocessing.to_json(), run), run.task, run)
            batch, records = TaskExamples(task.classes, task.train, task.validation), self.records_ if fitted else {}
            judgement = judge(self.gate, method.set_head(), network, candidate, champion, records, batch)
            if (failed := [str(check) for check in judgement.checks if not check.passed]) and not accept:
                raise RejectedError(f"{'; '.join(failed)}. If the batch is right as it is, pass accept=True.")
        except BaseException:
            if fitted:
                restore(self._predictor.model, _model_of(champion))
            raise
        self.checks_: list[Check] = judgement.checks
        labels = {class_name(label): label for label in dict.fromkeys(given.tolist())}
        labels |= self._labels if fitted else {}
        self._adopt(candidate, judgement.records, network, described, prepared.preprocessing.to_json(), labels)
        return self

    def fit(self, X: Any, y: Any) -> Self:
        """Forget everything, and learn this one batch. With no model to protect, the gate only fills `checks_`."""
        vars(self).update(vars(type(self)(**self.get_params()).partial_fit(X, y, accept=True)))
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """A column for each of `classes_`."""
        return self._answers(X)[0].double().softmax(1)[:, self._order].numpy()

    def predict(self, X: Any) -> NDArray[Any]:
        chosen = self.predict_proba(X).argmax(1)
        predicted: NDArray[Any] = self.classes_[chosen]
        return predicted

    def novelty(self, X: Any) -> NDArray[np.float64]:
        """How unlike anything seen each input is. About 5% of ordinary inputs score above 1."""
        return self._answers(X)[1].double().numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        return float(np.average(self.predict(X) == np.asarray(y).ravel(), weights=sample_weight))

    @property
    def module_(self) -> nn.Module:
        """The model in torch, which takes preprocessed inputs."""
        return self._fitted().model

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        """Every column so far, in the order in which an array must have them."""
        return np.array(list(self._fitted().preprocessing.describe()), object)

    @property
    def n_features_in_(self) -> int:
        return len(self.feature_names_in_)

    def export(self, path: str | PathLike[str]) -> list[Path]:
        """Write .onnx or .pt2, as `imm export` does. Returns that file, and those that go with it."""
        return export_graph(self._fitted(), Path(path))

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, with all that later batches need and no pickle."""
        preprocessing = self._fitted().preprocessing.to_json()
        settings = json.loads(json.dumps(self.get_params(), default=_as_json))
        own = {"settings": settings, "network": self._described, "labels": self._labels, "records": self.records_}
        posterior = packed(self.state_)
        replace(posterior, details={**posterior.details, "preprocessing": preprocessing, "estimator": own}).save(path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        posterior = Posterior.load(path)
        if (own := posterior.details.get("estimator")) is None:
            raise ImmError(f"{path} was not written by IncrementalClassifier.save.")
        settings, described = own["settings"], own["network"]
        if ":" in described["name"]:
            raise ImmError(f"{path} names Python code, which loading never runs.")
        loaded = cls(**settings | {"training": Training(**settings["training"]), "gate": Gate(**settings["gate"])})
        state = replace(unpacked(posterior), head=replace(posterior, mean={}, covariances={}, moments={}, head=()))
        records = {name: ClassRecord(*record) for name, record in own["records"].items()}
        with seeded(0):
            network = loaded._built(without_download(**described))
        loaded._adopt(state, records, network, described, posterior.details["preprocessing"], own["labels"])
        return loaded

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)}

    def set_params(self, **parameters: Any) -> Self:
        if unknown := parameters.keys() - self.get_params().keys():
            raise ImmError(f"There is no parameter '{min(unknown)}'.")
        vars(self).update(parameters)
        return self

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, Tags, TargetTags

        return Tags("classifier", TargetTags(required=True), classifier_tags=ClassifierTags())

    def _first(self, X: Any, y: Any) -> tuple[Prepared, dict[str, Any]]:
        """The first batch, and the arguments of `build_model` for the network that suits it."""
        name = self.model
        if name and ":" in name:
            raise ImmError("IncrementalClassifier takes a model's name. For a network of your own, use learn_task.")
        encoder = name if name and is_encoder(name) else None if name else DEFAULT_ENCODER
        options = Options(HELD_OUT, seed=self.seed, plain_tables=False, encoder=encoder, centred=name == "cnn")
        prepared, size = read_examples(X, y, options), self.image_size
        if isinstance(images := prepared.preprocessing, ImagePreprocessing):
            name, size = name or IMAGE_MODEL, size or (None if name else image_side(images.size))
            prepared = read_examples(X, y, replace(options, images=own_preprocessing(name), image_size=size))
        name = name or (DEFAULT_ENCODER if prepared.preprocessing.kind == "text" else "mlp")
        own: dict[str, Any] = {"config": encoder_config(name)} if is_encoder(name) else {}
        described = {"name": name, "input_shape": prepared.preprocessing.factory_shape, "num_classes": 2}
        return prepared, described | {
            "options": own if self.model or name != "mlp" else TABLE_OPTIONS,
            "pretrained": name not in ("mlp", "cnn"),
        }

    def _built(self, described: dict[str, Any]) -> nn.Module:
        network: Any = build_model(**described).to(pick_device(self.device))
        laid_out: nn.Module = network.to(memory_format=torch.channels_last)
        return laid_out

    def _adopt(
        self,
        state: State,
        records: dict[str, ClassRecord],
        network: nn.Module,
        described: dict[str, Any],
        preprocessing: dict[str, Any],
        labels: dict[str, Any],
    ) -> None:
        model = _model_of(state)
        classifier, served = restore(network, model).eval(), served_classes(model)
        self._predictor = Predictor(classifier, preprocessing_from_json(preprocessing), served)
        self.state_, self.records_, self._described = state, records, described
        self._labels: dict[str, Any] = {name: labels.get(name, name) for name in model.classes}
        values = np.array([self._labels[name] for name in served.values()])
        self.classes_: NDArray[Any] = np.sort(values)
        self._order = values.argsort().tolist()

    def _answers(self, X: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if not (predictor := self._fitted()).classes:
            raise ImmError(f"No class has {LEAST_SERVED} examples yet.")
        return predictor.outputs(as_frame(X, predictor.preprocessing))

    def _fitted(self) -> Predictor:
        if not hasattr(self, "state_"):
            from sklearn.exceptions import NotFittedError

            raise NotFittedError("This classifier has learnt nothing yet. Call partial_fit first.")
        return self._predictor


def _as_json(setting: Any) -> Any:
    return setting.item() if isinstance(setting, np.generic) else asdict(setting)


def _model_of(state: State) -> Posterior:
    assert state.head is not None
    return state.weights | state.head
