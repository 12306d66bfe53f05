"""Gathering what the gate needs to know about a candidate, without changing it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from imm.data.examples import Examples
from imm.data.preprocessing import preprocessing_from_json
from imm.data.tables.encoding import TableEncoding
from imm.evaluation.bounds import Gate
from imm.evaluation.checks import Answers, Check, ClassRecord
from imm.evaluation.estimate import Simulation
from imm.evaluation.gate import Comparison, Estimate, Evidence, check_against_champion
from imm.evaluation.labels import check_names, check_signal
from imm.evaluation.reliability import reliability_of
from imm.hardware import device_of, fast_products
from imm.methods.auto.calibration import Calibration, aligned, fair_part
from imm.methods.auto.head import SetHead
from imm.methods.auto.sample import Reader, Sample
from imm.methods.method import State
from imm.methods.runner import TaskExamples
from imm.models.classifier import NEVER, part_of
from imm.models.novelty import Novelty
from imm.posterior import Posterior
from imm.statistics.discriminant import Discriminant
from imm.statistics.drift import Drift
from imm.statistics.moments import Moments
from imm.symmetric import trace

# A class's record counts as at most this many examples, so that it follows what is measured now.
LONGEST_RECORD = 200
MOST_CONFUSIONS = 20
LEAST_FOR_NOISE = 5


@dataclass(frozen=True)
class Judgement:
    checks: list[Check]
    records: dict[str, ClassRecord]
    """The candidate's: measured for the batch's classes, and for the others their record with the estimated change."""
    before: dict[str, tuple[int, int]] = field(default_factory=dict)
    """How many of each known class's examples the champion got right before learning them, and of how many."""
    confusions: list[tuple[str, str, int]] = field(default_factory=list)
    calibration_error: float | None = None
    drift: float | None = None
    """The share of the batch that the champion finds unlike anything seen."""


class _Model:
    """A state's head, applied to features that have been read."""

    def __init__(self, state: State, recipe: SetHead, reader: Reader) -> None:
        self.state, self.recipe, self.reader = state, recipe, reader
        self.moments = Moments.of(state.statistics["moments"]).to(device_of(reader.model))
        self.calibration = Calibration.of(state.statistics["calibration"])
        self.discriminant = Discriminant(self.moments, self.calibration.ridge, recipe.least_examples)
        self.prior = recipe.offset(self.moments).cpu()
        assert state.head is not None
        self._novelty = part_of(state.head.readout, "novelty.")
        self.served = self.discriminant.served.cpu()
        # The stored rows spare a factorisation.
        self.weight, self.bias = torch.zeros(len(self.served), self.moments.width), torch.full_like(self.prior, NEVER)
        if self._novelty:
            self.weight[self.served], self.bias[self.served] = self._novelty["weight"], self._novelty["bias"]
        else:
            self.weight, self.bias = (one.cpu() for one in self.discriminant.rows(self.calibration.spread))

    def scores(self, sample: Sample) -> Tensor:
        return nn.functional.linear(sample.features.cpu(), self.weight, self.bias)

    def answers(self, sample: Sample, classes: tuple[str, ...], scores: Tensor | None = None) -> Answers:
        """With all classes equally likely."""
        scores = self.calibration.soften(self.scores(sample) if scores is None else scores.cpu())
        own, trust = self.recipe.weights(self.calibration)
        logits = own * scores + trust * aligned(sample.logits.cpu(), self.state.weights.classes, self.moments.classes)
        return Answers(classes, logits.masked_fill(~self.served, NEVER), sample.labels.cpu())

    def records(self, answers: Answers) -> dict[str, ClassRecord]:
        right, ruled_out, records = answers.plus(self.prior).right, answers.ruled_out, {}
        for row in answers.labels.unique().tolist():
            own = answers.labels == row
            records[answers.classes[row]] = ClassRecord(
                float(right[own].mean()), int(own.sum()), float(ruled_out[own].mean())
            )
        return records

    def shift(self, sample: Sample) -> float:
        """The examples' mean offset from their classes' means: squared, less its noise, over the classes' variance."""
        if not len(sample):
            return 0.0
        moments, shares = self.moments, sample.labels.bincount(minlength=len(self.served)) / len(sample)
        offset = sample.features.mean(0) - shares @ moments.means
        uncertainty = 1 / moments.sizes.clamp_min(1)
        variance = trace(moments.scatter, moments.width) / (moments.counts @ (1 - uncertainty))
        noise = 1 / len(sample) + shares.square() @ uncertainty
        return float(offset.square().sum() / variance.clamp_min(1e-20) - noise)

    def is_novel(self, sample: Sample) -> Tensor:
        features = sample.features.cpu()
        return Novelty(self._novelty)(features) > 1 if self._novelty else torch.zeros(len(features), dtype=torch.bool)

    def simulation(self, moments: Moments, scores: Tensor, labels: Tensor, columns: Tensor) -> Simulation:
        """`scores` are the discriminant's, for examples that it has not learnt."""
        if self.recipe.network_only:
            weight, *bias = (self.state.weights.mean[name].float() for name in self.state.weights.head[:2])
            offset = bias[0] if bias and bias[0].ndim == 1 else torch.zeros(len(weight))
            return Simulation(weight.flatten(1), offset, moments, torch.zeros(len(weight)))
        scale, sizes = self.calibration.alone, self.moments.sizes.cpu().clamp_min(1)
        offset = (scale * self.bias).masked_fill(~self.served, NEVER)
        simulation = Simulation(scale * self.weight, offset, moments, scale * self.calibration.spread / sizes)
        if len(labels) >= len(labels.unique()) + LEAST_FOR_NOISE and len(columns) > 1:
            simulation.match_noise(scale * scores.cpu(), labels.cpu(), columns)
        return simulation


@torch.no_grad()
@fast_products()
def judge(
    gate: Gate,
    recipe: SetHead,
    network: nn.Module,
    candidate: State,
    champion: State,
    records: Mapping[str, ClassRecord],
    batch: TaskExamples,
    holdout: tuple[tuple[str, ...], Examples] | None = None,
) -> Judgement:
    """`records` are the champion's, which has no tasks before the first batch. The network's weights are overwritten.

    The candidate holds all of the batch. Each example is scored as if it had been left out, which is exact for the
    discriminant; if the network was trained, only examples that it did not see are scored.
    """
    reader = Reader(network, candidate.statistics["features"], batch.classes, batch.train, batch.validation)
    new = _Model(candidate, recipe, reader)
    classes, whole = new.moments.classes, reader.sample(candidate.weights, new.moments.classes)
    reads_network = bool(reader.layout.details["readings"] or recipe.weights(new.calibration)[1])
    fair = fair_part(whole, new.moments, recipe.least_examples, "trained" not in candidate.own or not reads_network)
    scores = new.discriminant.left_out(whole.features[fair], whole.labels[fair], new.calibration.spread)[0]
    answers = new.answers(whole[fair], classes, scores)
    measured = new.records(answers)
    old = _Model(champion, recipe, reader) if champion.tasks else None
    known = len(old.served) if old else 0
    rows, untrained = fair, answers
    if reads_network and "trained" in candidate.own and len(classes) > known:
        rows, untrained = _without_training(new, old, champion.weights)
    checks = list(check_signal(gate, answers, untrained, known))
    if old is None or not old.served.any():
        return Judgement(checks, _blended({}, measured))

    sample = reader.sample(champion.weights, classes)
    before, novel = old.answers(sample, classes), old.is_novel(sample)
    is_served = nn.functional.pad(old.served, (0, len(classes) - len(old.served)))[before.labels]
    served = before[is_served].plus(old.prior)
    moments, columns = old.moments.to(torch.device("cpu")), old.served.nonzero().flatten()
    moved = Drift.of(candidate.own["drift"])(moments) if "drift" in candidate.own else moments
    simulations = (
        old.simulation(moments, old.scores(sample[fair]), answers.labels, columns),
        new.simulation(moved, scores, answers.labels, columns),
    )
    estimates, records, carried = _estimated(old, new, *simulations, records)
    evidence = Evidence(
        before[is_served],
        old.prior,
        new.prior,
        records,
        old.shift(sample[is_served.to(sample.labels.device)]),
        bool(_constant_columns(champion) - _constant_columns(candidate)),
        Comparison(before[fair.cpu()], answers),
        _on_holdout(old, new, *holdout) if holdout else None,
        estimates,
        candidate.own["drift"].details["carry_error"] if "drift" in candidate.own else None,
    )
    checks += [*check_names(before[rows.cpu()], untrained, known), *check_against_champion(gate, evidence)]
    records = _blended(carried, measured, 0.0 if evidence.new_inputs else evidence.shift)
    drift = float(novel.double().mean())
    if not len(served.labels):
        return Judgement(checks, records, drift=drift)
    error = reliability_of(served.logits.softmax(1), served.labels).error
    return Judgement(checks, records, served.tallies(), served.mistakes()[:MOST_CONFUSIONS], error, drift)


def _constant_columns(state: State) -> set[str]:
    described = state.weights.details.get("preprocessing")
    if not described or described["kind"] != TableEncoding.kind:
        return set()
    table = preprocessing_from_json(dict(described))
    assert isinstance(table, TableEncoding)
    return {one.name for one in table.columns if one.codes and not any(code.rows for code in one.codes)}


def _without_training(new: _Model, old: _Model | None, weights: Posterior) -> tuple[Tensor, Answers]:
    """The sample's rows that can be left out, and their answers from the features as they were before the batch."""
    classes, discriminant = new.moments.classes, new.discriminant
    sample = new.reader.sample(weights, classes)
    if new.reader.layout.details["readings"]:
        own = Moments.measure(classes, sample.features, sample.labels)
        discriminant = replace(discriminant, moments=old.moments + own if old else own)
    rows = fair_part(sample, discriminant.moments, discriminant.least_examples, unseen=True)
    scores = discriminant.left_out(sample.features[rows], sample.labels[rows])[0]
    return rows, Answers(classes, scores.cpu(), sample.labels[rows].cpu())


def _estimated(
    old: _Model, new: _Model, before: Simulation, after: Simulation, records: Mapping[str, ClassRecord]
) -> tuple[dict[str, Estimate], dict[str, ClassRecord], dict[str, ClassRecord]]:
    """The estimates for each served class, the champion's records for all of them, and those under the candidate."""
    moments, known = old.moments, len(old.served)
    accuracy, examples = torch.tensor([records.get(name, (0.0, 0.0))[:2] for name in moments.classes]).float().T
    inflation = before.inflation_for(accuracy, examples, old.prior) if examples.any() else 1.0
    usual, now = before.accuracy(inflation, old.prior), after.accuracy(inflation, new.prior)
    table = torch.stack([before.accuracy(inflation), after.accuracy(inflation, among=known), after.accuracy(inflation)])
    # Trained features fit their own examples too well, so a gain that their moments promise must first be measured.
    changes = (now - usual).clamp_max(0) if "drift" in new.state.own else now - usual
    if len(new.served) > known:
        # Other classes' examples understate the earlier ones' noise. The gain that this promises would hide crowding.
        changes = torch.minimum(changes, now - after.accuracy(inflation, new.prior, among=known))
    estimates, champions, candidates = {}, {}, {}
    for row in old.served.nonzero().flatten().tolist():
        name, size = moments.classes[row], float(moments.sizes[row])
        champion, among_known, among_all = table[:, row].tolist()
        estimates[name] = Estimate(champion, among_known, among_all, size)
        # A class that was never measured, as after an upgrade, starts from its estimate.
        record = champions[name] = records.get(name) or ClassRecord(float(usual[row]), min(size / 4, 20))
        moved = min(max(record.accuracy + float(changes[row]), 0), 1)
        candidates[name] = record._replace(accuracy=moved)
    return estimates, champions, candidates


def _blended(
    records: Mapping[str, ClassRecord], measured: Mapping[str, ClassRecord], shift: float = 0.0
) -> dict[str, ClassRecord]:
    blended = dict(records)
    for name, now in measured.items():
        earlier = records.get(name, ClassRecord(0.0, 0.0))
        examples = now.examples + min(earlier.examples, max(LONGEST_RECORD - now.examples, now.examples / 2))
        share = now.examples / examples
        accuracy = (1 - share) * earlier.accuracy + share * now.accuracy
        ruled_out = (1 - share) * earlier.ruled_out + share * now.ruled_out
        blended[name] = ClassRecord(accuracy, examples, ruled_out, max(earlier.shift, shift))
    return blended


def _on_holdout(old: _Model, new: _Model, names: tuple[str, ...], examples: Examples) -> Comparison | None:
    served = {name for name, one in zip(old.moments.classes, old.served, strict=True) if one}
    examples = examples.select(torch.tensor([name in served for name in names])[examples.labels].nonzero().flatten())
    if not len(examples):
        return None
    reader = Reader(new.reader.model, new.reader.layout, names, examples, examples.select(torch.arange(0)))
    classes = new.moments.classes
    return Comparison(*(one.answers(reader.sample(one.state.weights, classes), classes) for one in (old, new)))
