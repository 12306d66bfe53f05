"""A merge of stored posteriors. It reads no data and runs no model code."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch

from imm.merging.merge import RELATIVE_EPSILON, merge
from imm.merging.methods import METHODS
from imm.posterior import Posterior
from imm_flows.steps.start import File
from imm_flows.steps.step import Step, Values
from imm_flows.steps.work import Work, open_posterior
from imm_flows.store.records import TENSORS_FILE, Refs
from imm_flows.store.store import Store


class Derived(Step):
    """A step that `imm verify` can compute again from stored tensors alone."""

    @property
    def exact(self) -> bool:
        """Whether it gives the same bits on any machine."""
        raise NotImplementedError

    @property
    def is_users_code(self) -> bool:
        return False

    def derive(self, store: Store) -> Posterior:
        raise NotImplementedError

    def compute(self, work: Work) -> Values:
        posterior = self.derive(work.store)
        work.save(posterior)
        return dict(posterior.details.get("merge", {}))


class Merge(Derived):
    kind: ClassVar[str] = "merge"

    inputs: tuple[Refs, ...]
    method: str
    alpha: tuple[float, ...]
    relative_epsilon: float = RELATIVE_EPSILON
    base: Refs = ()
    scale: float | None = None
    keep_sums: bool = False
    """Store the merged statistics too, so that another task can be folded in."""

    @property
    def exact(self) -> bool:
        return METHODS[self.method].exact

    def code(self) -> tuple[str, ...]:
        return (__name__, METHODS[self.method].rule.__module__)

    def derive(self, store: Store) -> Posterior:
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # checking the digests takes as long as merging
            inputs = list(threads.map(partial(open_posterior, store), self.inputs))
        merged = merge(
            inputs,
            self.method,
            self.alpha,
            epsilon=self.relative_epsilon,
            base=open_posterior(store, self.base) if self.base else None,
            scale=self.scale,
        )
        return merged if self.keep_sums else replace(merged, fisher={}, covariances={})


class Import(Step):
    """A posterior that was saved with the library, copied into the store."""

    kind: ClassVar[str] = "import"

    file: File

    def compute(self, work: Work) -> Values:
        posterior = Posterior.load(self.file.path)
        shutil.copyfile(self.file.path, work.run.folder / TENSORS_FILE)
        return {"classes": list(posterior.classes), "examples": posterior.count}
