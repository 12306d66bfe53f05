"""What an update saw in one batch. It holds names and figures, and never an example."""

from statistics import fmean
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict


class Tally(NamedTuple):
    right: int
    total: int

    @property
    def accuracy(self) -> float:
        return self.right / self.total


class Confusion(NamedTuple):
    label: str
    prediction: str
    examples: int


class Observation(BaseModel):
    """A figure that was not measured is None or empty."""

    model_config = ConfigDict(frozen=True)

    files_read: int = 0
    passed_over: tuple[str, ...] = ()
    """Files that hold no examples, such as a README."""
    unread: tuple[str, ...] = ()
    """Files that may hold examples and were not learnt. While there is one, the batch is not safe to delete."""
    new_classes: dict[str, int] = {}
    """The number of examples of each class that the champion did not know."""
    known_classes: dict[str, int] = {}
    unserved_classes: dict[str, int] = {}
    """Classes that are remembered but have too few examples to be served, with their examples so far."""
    repeated: int = 0
    """Examples that were seen before, in this batch or an earlier one."""
    notes: tuple[str, ...] = ()
    """Sentences from the reader, such as a column that it left out."""
    before: dict[str, Tally] = {}
    """How the champion did on each known class of the batch, before learning it."""
    calibration_error: float | None = None
    """The champion's expected calibration error on those examples."""
    confusions: tuple[Confusion, ...] = ()
    """The champion's mistakes on those examples, the most common first."""
    drift: float | None = None
    """The share of the batch that the champion finds unlike anything that it has seen."""
    class_accuracy: dict[str, float] = {}
    """The candidate's accuracy for each class."""

    @property
    def examples(self) -> int:
        return sum(self.new_classes.values()) + sum(self.known_classes.values())

    @property
    def accuracy_before(self) -> float | None:
        """The champion's accuracy on data that it had not seen, which is the honest measure of service."""
        total = sum(tally.total for tally in self.before.values())
        return sum(tally.right for tally in self.before.values()) / total if total else None

    @property
    def accuracy(self) -> float | None:
        """The candidate's accuracy, with each class counting equally."""
        return fmean(self.class_accuracy.values()) if self.class_accuracy else None

    def metrics(self) -> dict[str, float]:
        figures = {
            "accuracy": self.accuracy,
            "accuracy before": self.accuracy_before,
            "weakest class accuracy": min(self.class_accuracy.values(), default=None),
            "calibration error": self.calibration_error,
            "drift": self.drift,
            "examples": self.examples,
            "repeated examples": self.repeated,
            "files read": self.files_read,
            "files unread": len(self.unread),
        }
        return {name: value for name, value in figures.items() if value is not None}

    def params(self) -> dict[str, str]:
        """Class and file names go into values, because MLflow refuses many characters in a key."""
        lists = {
            "passed over": list(self.passed_over),
            "unread": list(self.unread),
            "new classes": counted(self.new_classes),
            "known classes": counted(self.known_classes),
            "classes not yet served": counted(self.unserved_classes),
            "accuracy before by class": [f"{name} ({one.right}/{one.total})" for name, one in self.before.items()],
            "accuracy by class": [f"{name} ({percent(share)})" for name, share in self.class_accuracy.items()],
            "confusions": [f"{one.label} as {one.prediction} ({one.examples})" for one in self.confusions],
            "notes": list(self.notes),
        }
        return {name: ", ".join(items) for name, items in lists.items() if items}


def counted(classes: dict[str, int]) -> list[str]:
    return [f"{name} ({count:,})" for name, count in classes.items()]


def percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}%"
