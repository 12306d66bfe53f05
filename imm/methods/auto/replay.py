"""Merging a state again from its history, with tasks left out, classes renamed or other weights."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from imm.data.names import class_name, folded
from imm.errors import ImmError
from imm.merging.alpha import Alpha, mixing_weights
from imm.merging.cov import Cov
from imm.merging.rule import MergeRule
from imm.merging.rules import merge_rule
from imm.methods.auto.calibration import Calibration
from imm.methods.auto.history import Contribution, MergeHistory, Names, Relabel, Reopen, SumHistory, outputs_of
from imm.methods.auto.merging import MergeWeights
from imm.methods.auto.method import Auto, with_preprocessing
from imm.methods.auto.moments import FitDrift
from imm.methods.auto.named import MERGES, Paper
from imm.methods.method import Runner, State
from imm.posterior import Posterior


@dataclass(frozen=True)
class Changes:
    without: tuple[int, ...] = ()
    """Places in the history."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """They apply at once, so two names can be swapped. A new name that is taken joins the two classes."""
    drops: tuple[str, ...] = ()
    decay: float | None = None
    method: str | None = None
    alpha: Alpha = None
    """For the tasks that were trained on and are not left out."""

    @property
    def names(self) -> dict[str, str | None]:
        return {**self.renames, **dict.fromkeys(self.drops)}


def parse_renames(pairs: Sequence[str], known: Collection[str]) -> dict[str, str]:
    """Read each OLD=NEW. A name may hold "=" itself, so the cut is made after a class that is known."""
    renames: dict[str, str] = {}
    for pair in pairs:
        cuts = [(class_name(pair[:at]), class_name(pair[at + 1 :])) for at, sign in enumerate(pair) if sign == "="]
        if not (cuts := [cut for cut in cuts if all(cut)]):
            raise ImmError(f"A renaming is OLD=NEW, not '{pair}'.")
        old, new = next((cut for cut in cuts if cut[0] in known), cuts[0])
        if renames.setdefault(old, new) != new:
            raise ImmError(f"The class '{old}' cannot become both '{renames[old]}' and '{new}'.")
    return renames


@dataclass(frozen=True)
class Replayed:
    state: State
    """Its `own` has the drift, if one was fitted."""
    history: tuple[Contribution, ...]
    notes: tuple[str, ...]
    """Sentences on what remains of the tasks that were left out."""


class Replay:
    """Checks a request and plans it, which runs no step. `has_inputs` says that the runner can fit a drift."""

    def __init__(
        self, method: Auto, state: State, history: Sequence[Contribution], changes: Changes, has_inputs: bool = False
    ) -> None:
        self.method, self.state, self.changes, self.has_inputs = method, state, changes, has_inputs
        self._recorded = tuple(history)
        method.check_suits(state.statistics["features"])
        links = [
            one.without("moments", "calibration") if place in changes.without else one
            for place, one in enumerate(history)
        ]
        if not any("calibration" in one.own for one in links):
            raise ImmError("That would leave out everything that was learnt.")
        # Nothing was measured under the weights that the last tasks left, so those can simply be undone.
        while links[-1].name and not links[-1].counts:
            links.pop()
        if changes.decay is not None:
            replace(method, decay=changes.decay)
            links = [replace(one, decay=changes.decay) for one in links]
        self._check_names({name for one in links if one.counts for name in outputs_of(one.own["moments"], one.names)})
        self._measured = links
        """The history with the merge that the moments were measured under."""
        self._reads_network = bool(state.statistics["features"].details["readings"])
        wanted = self._merged_anew(links)
        self._moves_features = self._reads_network and _merges(wanted) != _merges(links)
        if self._moves_features and not has_inputs and not isinstance(method, Paper):
            if changes.alpha is not None or changes.method:
                raise ImmError(
                    "Other weights give other features, so the class moments must be carried to them. "
                    "Give --inputs: a few hundred unlabelled examples like those that the model serves."
                )
            wanted, self._moves_features = links, False
        self._wanted = [one if one.counts or one.is_merged else one.without("trained") for one in wanted]

    def __call__(self, run: Runner) -> Replayed:
        layout, weights = self.state.statistics["features"], self._weights(self._wanted, run)
        links, own = [one for one in self._wanted if one.own], {}
        if self._moves_features and self.has_inputs:
            own["drift"] = run(FitDrift(), self._weights(self._measured, run), weights, layout)
            links.append(Contribution(own=own))
        names = self.changes.names
        links = [one.renamed(names) for one in links] if names else links
        moments = _summed(links, run)
        kept = {"features": layout, "moments": moments}
        if trained := [one for one in links if one.counts and one.merge]:
            kept["trained"] = _relabelled(trained[-1].own["trained"], trained[-1].names, moments, run)
        # An output that stands for two classes, or a class without one, was never calibrated.
        outputs = [names.get(name, name) for name in weights.classes]
        fits = bool(trained) and all(outputs.count(name) == 1 for name in _served(moments, self.method))
        calibration = [one.own["calibration"] for one in links if "calibration" in one.own][-1]
        kept["calibration"] = calibration | run(Reopen(fits and Calibration.of(calibration).trusted))
        weights = _relabelled(weights, tuple(names.items()), moments, run)
        state = State(weights, None, kept, own, self.state.tasks - len(self.changes.without))
        if preprocessing := self.state.weights.details.get("preprocessing"):
            state = with_preprocessing(state, preprocessing, run)
        head = self.method.head(state.weights, dict(state.statistics), run)
        return Replayed(replace(state, head=head), tuple(links), tuple(self._notes()))

    @property
    def _start_was_served(self) -> bool:
        """Only then are the starting weights known to be more than random ones."""
        return not any(one.is_merged for one in self._recorded[1:2])

    def _check_names(self, known: set[str]) -> None:
        changes = self.changes
        if unknown := changes.names.keys() - known:
            raise ImmError(f"There is no class '{min(unknown)}'{' left' if changes.without else ''}.")
        if both := set(changes.drops) & {*changes.renames, *changes.renames.values()}:
            raise ImmError(f"The class '{min(both)}' is both renamed and dropped. Do one after the other.")
        spellings = {changes.renames.get(name, name) for name in known - set(changes.drops)}
        for new in changes.renames.values():
            if twins := [name for name in spellings - {new} if len(name) > 1 and folded(name) == folded(new)]:
                raise ImmError(f"'{new}' differs from the class '{twins[0]}' only in spelling. Use that, to join them.")
        if known <= set(changes.drops):
            raise ImmError("That would drop every class.")

    def _merged_anew(self, links: list[Contribution]) -> list[Contribution]:
        """The history with the merge that is asked for, which leaves out the weights of tasks that do not count."""
        alpha, places = self.changes.alpha, [place for place, one in enumerate(links) if one.counts and one.merge]
        if not places and (alpha is not None or self.changes.method):
            raise ImmError("No task that is left was trained on, so there are no weights to merge.")
        if not places and self._reads_network and not self._start_was_served:
            return links
        left_out = [place for place, one in enumerate(links) if one.name and not one.counts and one.is_merged]
        merges = {place: links[place].merge or MergeWeights() for place in places}
        if isinstance(alpha, int | float) and alpha != 1 and len(places) == 1:
            if merges[places[0]].alpha == 1:
                raise ImmError("Only one task was trained on, and it has all the weight, so alpha cannot change it.")
            # It is weighed against the pretrained weights, as it was before.
            merges[places[0]] = replace(merges[places[0]], alpha=mixing_weights(alpha, 2)[1])
        elif alpha is not None or (left_out and isinstance(self.method, Paper) and self.method.alpha is None):
            if isinstance(alpha, Sequence) and len(alpha) != len(places):
                listed = ", ".join(links[place].name or "the starting model" for place in places)
                raise ImmError(f"alpha needs a weight for each task that was trained on, in this order: {listed}.")
            weights = mixing_weights(alpha, len(places))
            for place, weight, so_far in zip(places, weights, accumulate(weights), strict=True):
                share = weight and weight / so_far
                merges[place] = replace(merges[place], alpha=share, share=share)
        elif left_out and places and left_out[0] < places[0]:
            # The next task takes the first one's place, and is merged with the starting weights as that was.
            merges[places[0]] = links[left_out[0]].merge or MergeWeights()
        if self.changes.method:
            rule = _rule(self.changes.method, [links[place].own["trained"] for place in places])
            # A task with all the weight is merged with nothing, so its rule is no change.
            merges = {place: replace(one, rule=rule) if 0 < one.alpha < 1 else one for place, one in merges.items()}
        return [
            one.without("trained") if place in left_out else replace(one, merge=merges.get(place, one.merge))
            for place, one in enumerate(links)
        ]

    def _weights(self, links: Sequence[Contribution], run: Runner) -> Posterior:
        if _merges(links) == _merges(self._recorded):
            return self.state.weights
        merged = [one for one in links if one.is_merged]
        recipe = MergeHistory(tuple(one.merge for one in merged[1:] if one.merge), tuple(one.names for one in merged))
        return run(recipe, *(one.own["trained"] for one in merged))

    def _notes(self) -> Iterator[str]:
        for place, one in enumerate(self._recorded):
            is_held = place < len(self._wanted) and self._wanted[place].is_merged
            if place in self.changes.without or (one.name and not one.counts and one.is_merged):
                yield self._what_remains(place, is_held)
        if self._moves_features and not self.has_inputs:
            yield "The class moments, by which the gate estimates earlier classes, were not carried without --inputs."
        elif self.has_inputs and not self._moves_features:
            yield "The features did not move, so the inputs were not used."

    def _what_remains(self, place: int, is_held: bool) -> str:
        one, later = self._recorded[place], [one for one in self._wanted[place + 1 :] if one.counts]
        if is_held:
            has_others = self._start_was_served or any(other.counts and other.merge for other in self._wanted)
            way = "--inputs takes them out too." if has_others else "No other task was trained on."
            return f"{one.name} is out of the class moments, but the weights trained on it stay in the network. {way}"
        if one.merge and any(other.merge for other in later):
            return (
                f"{one.name} is out of the class moments and the merge. Later tasks were trained from the weights "
                "that it left, so the network keeps a trace of it."
            )
        return f"{one.name} is out: the class moments and the network are as if it had never come."


def _merges(links: Sequence[Contribution]) -> dict[int, MergeWeights | None]:
    return {place: one.merge for place, one in enumerate(links) if one.is_merged}


def _rule(name: str, trained: Sequence[Posterior]) -> MergeRule:
    if name not in MERGES:
        raise ImmError(f"Tasks that were merged one by one can be merged again by {', '.join(MERGES)}, not by {name}.")
    rule = merge_rule(name)
    # For cov, the Fisher only serves the parameters that have no covariance.
    for need in ("covariances",) if isinstance(rule, Cov) else rule.needs:
        if not all(getattr(one, need) for one in trained):
            raise ImmError(f"{name} needs each task's {need}, and they were not stored.")
    return rule


def _summed(links: Sequence[Contribution], run: Runner) -> Posterior:
    parts = [(one, part) for one in links for part in ("drift", "moments") if part in one.own]
    decays = tuple(one.decay if part == "moments" else 1.0 for one, part in parts)
    names = tuple(one.names if part == "moments" else () for one, part in parts)
    return run(SumHistory(decays, names), *(one.own[part] for one, part in parts))


def _served(moments: Posterior, method: Auto) -> list[str]:
    sizes = zip(moments.classes, moments.moments["sizes"].tolist(), strict=True)
    return [name for name, size in sizes if size > method.least_examples - 0.5]


def _relabelled(weights: Posterior, names: Names, moments: Posterior, run: Runner) -> Posterior:
    """The network has at least one output, and none for a class that the moments lack."""
    outputs = outputs_of(weights, names)
    classes = tuple(name for name in moments.classes if name in outputs) or tuple(moments.classes[:1])
    if classes == outputs == tuple(weights.classes):
        return weights
    return weights | run(Relabel(names, classes), weights)
