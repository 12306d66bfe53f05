"""Short hashes of each absorbed example, by which a later batch's repeats are recognised."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from imm.posterior import Posterior
from imm_flows.steps.step import Step, Values
from imm_flows.steps.tensors import open_posterior
from imm_flows.steps.work import Work
from imm_flows.store.records import Ref
from imm_flows.store.store import Store


class Fingerprints(Step):
    kind: ClassVar[str] = "fingerprints"

    content: str
    hashes: Any = Field(exclude=True)

    @classmethod
    def of(cls, hashes: NDArray[np.int64], label: str) -> Fingerprints:
        ordered = np.sort(hashes)
        return cls(label=label, content=sha256(ordered.tobytes()).hexdigest(), hashes=ordered)

    def compute(self, work: Work) -> Values:
        work.save(Posterior({}, moments={"fingerprints": torch.from_numpy(self.hashes)}))
        return {"examples": len(self.hashes)}


def read_fingerprints(store: Store, refs: Mapping[str, Ref]) -> dict[str, NDArray[np.int64]]:
    return {key: open_posterior(store, (ref,)).moments["fingerprints"].numpy() for key, ref in refs.items()}
