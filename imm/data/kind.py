"""What every kind of input can do, so that no other code needs to know which kind it has."""

import json
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

import pandas as pd

from imm.errors import ImmError


class ServedColumn(NamedTuple):
    """One column of a request to a served model."""

    name: str
    type: Literal["number", "category", "date", "text", "image"]
    required: bool = True


@dataclass(frozen=True)
class Preprocessing:
    """No preprocessing: inputs reach the model as they are. Images, tables and text extend it.

    Examples are encoded once into a compact form, and each batch of that form is finished into model inputs.
    """

    kind: ClassVar[str] = "none"
    takes: ClassVar[str] = "the tensors of its own Dataset"
    rows_at_once: ClassVar[int] = 100_000
    """How many rows of a request are encoded together."""
    requirements: ClassVar[tuple[str, ...]] = ()
    """The packages that serving needs, beyond torch, pandas and numpy."""

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **json.loads(json.dumps(asdict(self)))}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**with_tuples(fields))

    @property
    def shape(self) -> tuple[int, ...] | None:
        """One example's shape, where the preprocessing decides it."""
        return None

    @property
    def factory_shape(self) -> tuple[int, ...] | None:
        """What a model's factory is given as `input_shape`."""
        return self.shape

    @property
    def signature(self) -> tuple[ServedColumn, ...]:
        return ()

    def describe(self) -> dict[str, str]:
        """What each column of a table was taken for."""
        return {column.name: column.type for column in self.signature}

    def encode(self, frame: pd.DataFrame, where: object) -> Any:
        """The compact form of a frame that has the signature's columns. Messages name rows by its index."""
        raise ImmError(f"The model takes {self.takes}, which cannot be made from files or rows.")

    def finish(self, encoded: Any) -> Any:
        return encoded

    def lengths(self, encoded: Any) -> Any:
        """Each example's length, where examples differ in it."""
        return None

    def extended(self, batch: pd.DataFrame, where: object = "The batch") -> Self:
        """The preprocessing that also uses what is new in this batch. The inputs keep their shape."""
        return self

    def notes(self, batch: pd.DataFrame, before: "Preprocessing | None") -> list[str]:
        """What a user should know about how this batch was read. `before` is what this was extended from."""
        return []


def expect[Kind: Preprocessing](preprocessing: Preprocessing, kinds: type[Kind], found: str) -> Kind:
    if not isinstance(preprocessing, kinds):
        raise ImmError(f"{found}, but the model takes {preprocessing.takes}.")
    return preprocessing


def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
