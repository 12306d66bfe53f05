"""The accuracy matrix and its summaries."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean


@dataclass(frozen=True)
class AccuracyMatrix:
    """`rows[i][j]` is the accuracy on task j of the model after task i, for each j up to i."""

    rows: Sequence[Sequence[float]]

    @property
    def average_accuracy(self) -> float:
        """The last model's accuracy, as a mean over tasks."""
        return fmean(self.rows[-1])

    @property
    def forgetting_by_task(self) -> list[float]:
        """For each task but the last, its best earlier accuracy less its final one."""
        *earlier, final = self.rows
        return [max(row[task] for row in earlier[task:]) - final[task] for task in range(len(earlier))]

    @property
    def backward_transfer_by_task(self) -> list[float]:
        """For each task but the last, its final accuracy less that just after it was learnt."""
        *earlier, final = self.rows
        return [final[task] - row[task] for task, row in enumerate(earlier)]

    @property
    def forgetting(self) -> float:
        return fmean(self.forgetting_by_task or [0])

    @property
    def backward_transfer(self) -> float:
        return fmean(self.backward_transfer_by_task or [0])
