"""Training on one task, or for the joint control on several at once."""

from collections.abc import Sequence
from typing import Any, ClassVar

from imm.data.examples import concatenate
from imm.methods.auto.controls import keep_trunk
from imm.methods.auto.learn import learn_auto
from imm.methods.lesson import Lesson
from imm.models.head import add_classes
from imm.models.per_task import PerTaskNetwork
from imm.posterior import Posterior
from imm.seeds import seeded
from imm.training.losses import Softmaxes
from imm.training.settings import Training
from imm_flows.steps.data import DATA_CODE, Split, softmaxes
from imm_flows.steps.network import Network
from imm_flows.steps.step import Step, Values
from imm_flows.steps.work import Work
from imm_flows.store.records import Refs


class Train(Step):
    kind: ClassVar[str] = "train"

    network: Network
    start: Refs
    train: tuple[Split, ...]
    validation: tuple[Split, ...]
    learner: str
    options: dict[str, bool | float]
    training: Training
    own_softmax: bool
    seed: int
    earlier_classes: tuple[tuple[str, ...], ...] = ()
    """The classes of each earlier softmax."""
    earlier: tuple[Refs, ...] = ()
    """Earlier tasks' posteriors, for a learner that reads them."""

    def code(self) -> tuple[str, ...]:
        return (__name__, Network.__module__, *DATA_CODE)

    def compute(self, work: Work) -> Values:
        start = work.load(self.start)
        model = work.model(self.network, start)
        new = [name for split in self.train for name in split.classes]

        def progress(step: int, steps: int, loss: float) -> None:
            work.bar(step, steps)
            work.run.metric("loss", loss, step)

        with seeded(self.seed):
            grows_itself = isinstance(model, PerTaskNetwork)
            classes = (*start.classes, *new) if grows_itself else add_classes(model, start.head, start.classes, new)
            lesson = Lesson(
                model,
                concatenate([split.labelled_for(classes) for split in self.train]),
                concatenate([split.labelled_for(classes) for split in self.validation]),
                self.training,
                seed=self.seed,
                head=start.head,
                known=len(start.classes),
                softmaxes=softmaxes(self.train, classes, self.own_softmax),
                earlier_softmaxes=_rows(self.earlier_classes, classes),
                earlier=[work.load(source) for source in self.earlier],
                device=work.device,
                progress=progress,
                checkpoints=work.run.checkpoints(),
            )
            learner: Any = learn_auto if self.learner == "auto" else keep_trunk
            learner(lesson, **self.options)
        count = len(lesson.examples)
        details = {"preprocessing": start.details["preprocessing"], **lesson.notes}
        work.save(Posterior(model.state_dict(), classes=classes, head=start.head, count=count, details=details))
        work.run.params |= lesson.notes
        return {"examples": count, **lesson.notes}


def _rows(groups: Sequence[Sequence[str]], classes: Sequence[str]) -> Softmaxes:
    rows = {name: row for row, name in enumerate(classes)}
    return [[rows[name] for name in group if name in rows] for group in groups]
