"""A merge of stored posteriors. It reads no data and runs no model code."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from pydantic import SerializationInfo, SerializerFunctionWrapHandler, WrapSerializer

from imm.merging.merge import RELATIVE_EPSILON, merge
from imm.merging.rule import MergeRule
from imm.merging.rules import MERGES, merge_rule
from imm.methods.method import Derivation
from imm.posterior import Posterior
from imm_flows.steps.recipes import rebuild
from imm_flows.steps.start import File
from imm_flows.steps.step import Step, Values
from imm_flows.steps.work import Work, open_posterior
from imm_flows.store.records import TENSORS_FILE, Refs
from imm_flows.store.store import Store


class Derived(Step):
    """A step that `imm verify` can compute again from stored tensors alone."""

    @property
    def exact(self) -> bool:
        """Whether it gives the same bits on any machine. A linear solver does not."""
        return False

    @property
    def is_users_code(self) -> bool:
        return False

    @property
    def tolerance(self) -> float:
        """If not, the relative error that each tensor may have, in norm."""
        return Derivation.tolerance

    def derive(self, store: Store) -> Posterior:
        raise NotImplementedError

    def compute(self, work: Work) -> Values:
        posterior = self.derive(work.store)
        work.save(posterior)
        return dict(posterior.details.get("merge", {}))


def _without_place(method: str, default: SerializerFunctionWrapHandler, info: SerializationInfo) -> str:
    return method.rpartition(":")[2] if info.context == "key" else method


class Merge(Derived):
    kind: ClassVar[str] = "merge"

    inputs: tuple[Refs, ...]
    method: Annotated[str, WrapSerializer(_without_place)]
    """A rule's name, or the user's own as `file.py:name`."""
    options: dict[str, Any]
    """Every field of the rule."""
    alpha: tuple[float, ...]
    relative_epsilon: float = RELATIVE_EPSILON
    base: Refs = ()
    keep_sums: bool = False
    """Store the merged statistics too, so that another task can be folded in."""

    @property
    def rule(self) -> MergeRule:
        return merge_rule(self.method, **rebuild(self.options))

    @property
    def exact(self) -> bool:
        return self.rule.exact

    @property
    def is_users_code(self) -> bool:
        return self.method not in MERGES

    def code(self) -> tuple[str, ...]:
        return (__name__, self.method) if self.is_users_code else (__name__,)

    def derive(self, store: Store) -> Posterior:
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # checking the digests takes as long as merging
            inputs = list(threads.map(partial(open_posterior, store), self.inputs))
        merged = merge(
            inputs,
            self.rule,
            self.alpha,
            epsilon=self.relative_epsilon,
            base=open_posterior(store, self.base) if self.base else None,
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
