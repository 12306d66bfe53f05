"""The steps behind a report's explanations: Fisher overlap, the loss plane and calibration."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from imm.data.examples import Examples
from imm.errors import ImmError
from imm.evaluation.accuracy import batch_size_for, logit_batches, score
from imm.evaluation.geometry import Plane, fisher_overlap
from imm.evaluation.reliability import Reliability, draws, reliability_of
from imm.merging.merge import merge
from imm.merging.rules import merge_rule
from imm.posterior import Posterior
from imm.training.losses import restrictor
from imm_flows.steps.data import Split, softmaxes
from imm_flows.steps.evaluate import Scoring
from imm_flows.steps.step import Step, Values
from imm_flows.steps.work import Work
from imm_flows.store.records import Refs

GRID = 15
DRAWS = 8
PRIORS = (1e1, 1e2, 1e3, 1e4, 1e5, 1e6)


class Overlap(Step):
    kind: ClassVar[str] = "overlap"

    inputs: tuple[Refs, ...]

    def compute(self, work: Work) -> Values:
        fishers = [work.load(source).fisher for source in self.inputs]
        # A file sorts its tensors by name, and the Fisher's record has them in the model's order.
        ordered = [name for ref in self.inputs[0] for name in work.record(ref).values.get("mass", ())]
        layers = [name.rpartition(".")[0] or name for name in ordered]
        mass = [dict.fromkeys(layers, 0.0) for _ in fishers]
        for by_layer, fisher in zip(mass, fishers, strict=True):
            for layer, name in zip(layers, ordered, strict=True):
                by_layer[layer] += fisher[name].sum().item()
        overlap = [[fisher_overlap(one, other) for other in fishers[: row + 1]] for row, one in enumerate(fishers)]
        return {"mass": mass, "overlap": overlap}


class LossPlane(Scoring):
    """The two tasks' mean loss over the plane through the starting weights and theirs."""

    kind: ClassVar[str] = "plane"

    start: Refs
    inputs: tuple[Refs, Refs]
    methods: dict[str, dict[str, Any]]
    """The options of each merge."""
    scale: float | None

    def code(self) -> tuple[str, ...]:
        return (*super().code(), __name__)

    def compute(self, work: Work) -> Values:
        start, first, second = map(work.load, (self.start, *self.inputs))
        merges = {
            method: merge([first, second], merge_rule(method, **options), base=start, scale=self.scale)
            for method, options in {"mean": {}, **self.methods}.items()
        }
        # Buffers keep the values of the mean merge. Extrapolating them could make a BatchNorm variance negative.
        model, classes = work.model(self.network, merges["mean"]), merges["mean"].classes
        shapes = {name: merges["mean"].mean[name] for name, _ in model.named_parameters()}
        points = [_with_all_rows(one, merges["mean"]) for one in (start, first, second)]
        plane = Plane(points, shapes)
        tasks = [(_sample(split, classes, 1), softmaxes([split], classes, self.task_identity)) for split in self.splits]

        def loss(state: Mapping[str, Tensor]) -> float:
            model.load_state_dict(state, strict=False)
            return fmean(score(model, examples, groups).loss for examples, groups in tasks)

        corners = np.array([plane.coordinates(point) for point in points])
        low, span = corners.min(0), np.ptp(corners, axis=0)
        xs, ys = np.linspace(low - 0.25 * span, low + 1.25 * span, GRID).T.tolist()
        losses = []
        for row, y in enumerate(ys):
            work.bar(row, GRID)
            losses.append([loss(plane.at(x, y)) for x in xs])
        marks = {name: [*plane.coordinates(one.mean), loss(one.mean)] for name, one in merges.items()}
        return {"x": xs, "y": ys, "loss": losses, "corners": corners.tolist(), "merges": marks}


class MergeReliability(Scoring):
    """Test calibration of a merge's mean and of draws from it, with the prior chosen on validation data."""

    kind: ClassVar[str] = "reliability"

    validation: tuple[Split, ...]
    inputs: tuple[Refs, ...]
    method: str
    alpha: tuple[float, ...]

    def code(self) -> tuple[str, ...]:
        return (*super().code(), __name__)

    def compute(self, work: Work) -> Values:
        posteriors = [work.load(source) for source in self.inputs]
        merged = merge(posteriors, self.method, self.alpha)
        model = work.model(self.network, merged)

        def sampled(prior: float, splits: Sequence[Split], batches: int) -> Reliability:
            work.bar(PRIORS.index(prior), len(PRIORS))
            wide = merge(posteriors, self.method, self.alpha, variance=True, prior=prior)
            return self._ensemble(model, draws(wide, DRAWS), merged.classes, splits, batches)

        prior = min(PRIORS, key=lambda prior: sampled(prior, self.validation, 1).loss)
        mean = self._ensemble(model, [merged.mean], merged.classes, self.splits, 4)
        return {"prior": prior, "mean": mean._asdict(), "sampled": sampled(prior, self.splits, 4)._asdict()}

    def _ensemble(
        self,
        model: nn.Module,
        states: Iterable[Mapping[str, Tensor]],
        classes: Sequence[str],
        splits: Sequence[Split],
        batches: int,
    ) -> Reliability:
        samples = [_sample(split, classes, batches) for split in splits]
        labels = torch.cat([examples.labels for examples in samples])
        restrict = restrictor(softmaxes(splits, classes, self.task_identity), labels.device)
        members = []
        for state in states:
            model.load_state_dict(state)
            logits = torch.cat([one.float().cpu() for examples in samples for one, _ in logit_batches(model, examples)])
            members.append(restrict(logits, labels).softmax(1))
        return reliability_of(torch.stack(members).mean(0), labels)


def _with_all_rows(posterior: Posterior, merged: Posterior) -> Mapping[str, Tensor]:
    """Its state, with the merge's rows for the classes that it lacks."""
    rows = merge([merged, posterior], "mean", 1.0) if posterior.classes else merged
    return {**posterior.mean, **{name: rows.mean[name] for name in merged.head}}


def _sample(split: Split, classes: Sequence[str], batches: int) -> Examples:
    """A seeded subset that is smaller for larger inputs, since these steps pass over it many times."""
    examples = split.labelled_for(classes)
    if not len(examples):
        raise ImmError("it needs validation data")
    size = batches * max(32, min(500, batch_size_for(examples)))
    return examples.select(torch.randperm(len(examples), generator=torch.Generator().manual_seed(0))[:size])
