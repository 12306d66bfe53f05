"""The merge rules by name."""

from typing import Any

from imm.errors import ImmError
from imm.factories import is_reference, load_class
from imm.merging.cov import Cov
from imm.merging.mean import Mean
from imm.merging.mode import Mode
from imm.merging.rule import MergeRule
from imm.merging.task_vectors import MagMax, TaskArithmetic, Ties

MERGES: dict[str, type[MergeRule]] = {
    "mean": Mean,
    "mode": Mode,
    "cov": Cov,
    "task-arithmetic": TaskArithmetic,
    "ties": Ties,
    "magmax": MagMax,
}


def rule_class(name: str) -> type[MergeRule]:
    """The rule of that name, or the user's own for `file.py:name`."""
    if is_reference(name):
        return load_class(name, MergeRule)
    if name not in MERGES:
        raise ImmError(f"Unknown merge method '{name}'. Choose from {', '.join(MERGES)}, or file.py:name.")
    return MERGES[name]


def merge_rule(name: str, **options: Any) -> MergeRule:
    kind = rule_class(name)
    if unknown := options.keys() - kind.__dataclass_fields__.keys():
        raise ImmError(f"The {name} merge has no option '{min(unknown)}'.")
    return kind(**options)
