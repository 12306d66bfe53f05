"""One stage of `auto` or of its controls: train, measure, merge, calibrate. Studies and updates share it."""

from dataclasses import dataclass
from typing import Any

from imm.errors import ImmError
from imm.methods.auto.trunk import covariance_examples
from imm.training.settings import Training
from imm_flows.config.auto import Auto
from imm_flows.execution.runner import Runner
from imm_flows.steps.auto import AddHeldOut, Calibrate, ChooseAlpha, Fold, SetHead
from imm_flows.steps.data import Split
from imm_flows.steps.network import Network
from imm_flows.steps.statistics import Covariances
from imm_flows.steps.train import Train
from imm_flows.store.records import Refs


@dataclass(frozen=True)
class AutoStage:
    run: Runner
    network: Network
    training: Training
    options: Auto
    task_identity: bool = False

    def __call__(
        self,
        start: Refs,
        previous: Refs,
        train: Split,
        validation: Split,
        *,
        moves: bool,
        pretrained: bool,
        seed: int,
        label: str,
    ) -> Refs:
        """Return the merge after this task. `previous` is the one before, or empty to begin at `start`."""
        run, decay = self.run, self.options.decay
        trained = run(
            Train(
                label=f"train {label}",
                network=self.network,
                start=previous or start,
                train=(train,),
                validation=(validation,),
                learner="auto" if moves else "untrained",
                options={"pretrained": pretrained, **self.options.model_dump()} if moves else {},
                training=self.training,
                own_softmax=self.task_identity,
                seed=seed,
                earlier=(previous,) if previous and moves else (),
            )
        )
        weights: Refs = (trained.ref,)
        moved = trained.values["training"] != "none"
        if moved or not previous:
            covariances = Covariances(
                label=f"covariances {label}",
                network=self.network,
                weights=weights,
                split=train,
                examples=covariance_examples(trained.values["training"]),
                seed=seed,
            )
            weights += (run(covariances).ref,)
        current: dict[str, Any] = {
            "network": self.network,
            "previous": previous,
            "train": train,
            "validation": validation,
            "task_identity": self.task_identity,
            "decay": decay,
        }
        if previous:
            alpha = (
                run(ChooseAlpha(label=f"choose α {label}", weights=weights, **current)).values["alpha"] if moved else 0
            )
            fold = Fold(label=f"merge {label}", previous=previous, weights=weights, alpha=alpha, decay=decay)
            weights = (run(fold).ref,)
        calibrated = run(
            Calibrate(label=f"calibrate {label}", weights=weights, plain_head=self.options.plain_head, **current)
        )
        weights += (calibrated.ref,)
        return (*weights, run(SetHead(label=f"head {label}", calibrated=weights)).ref)

    def complete(self, merged: Refs, held_out: tuple[Split, ...], label: str) -> Refs:
        """The same merge with these examples in its class moments too."""
        added = self.run(AddHeldOut(label=f"complete {label}", network=self.network, weights=merged, splits=held_out))
        weights = (*(ref for ref in merged if ref.kind not in (Calibrate.kind, SetHead.kind)), added.ref)
        return (*weights, self.run(SetHead(label=f"head {label}", calibrated=weights)).ref)


def check_known_classes(known: tuple[str, ...], first: Split) -> None:
    """The head is set from moments, so a class of the checkpoint's that has no examples would be lost."""
    if lost := [name for name in known if name not in first.classes]:
        raise ImmError(
            f"The starting network knows '{lost[0]}', but the first data has no example of it, so auto would "
            "forget it. Include some examples of each of model.classes."
        )
