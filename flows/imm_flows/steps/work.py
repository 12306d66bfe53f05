"""What a step can use while it computes."""

import re
from collections.abc import Sequence

from torch import nn

from imm.errors import ImmError
from imm.posterior import Posterior
from imm_flows.execution.job import Facilities
from imm_flows.steps.network import Network
from imm_flows.steps.tensors import open_posterior as open_posterior
from imm_flows.store.records import STEPS_EXPERIMENT, TENSORS_FILE, Record, Ref, Refs

MOST_LINKS = 35


class Work(Facilities):
    def record(self, ref: Ref) -> Record:
        return self.known.get(ref.run_id) or self.store.follow(ref)

    def link(self, refs: Sequence[Ref]) -> None:
        """Put links to these steps in the run's description."""
        steps = f"#/experiments/{self.store.experiment(STEPS_EXPERIMENT)}/runs"
        names = {ref: re.sub(r"[^\w ·→α+.-]", " ", self.record(ref).name) for ref in refs[-MOST_LINKS:]}
        self.run.tags["mlflow.note.content"] = "\n".join(
            f"- [{name}]({steps}/{ref.run_id})" for ref, name in names.items()
        )

    def load(self, source: Refs) -> Posterior:
        return open_posterior(self.store, source)

    def model(self, network: Network, posterior: Posterior) -> nn.Module:
        if network.was_edited:
            raise ImmError(f"The source of {network.name} has changed since this run recorded it.")
        return network.holding(posterior).to(self.device)

    def save(self, posterior: Posterior) -> None:
        posterior.save(self.run.folder / TENSORS_FILE)
