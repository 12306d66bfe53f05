"""How a row's text, and any columns beside it, become a text model's inputs."""

from collections.abc import Collection, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from imm.data.kind import Preprocessing, ServedColumn
from imm.data.packing import unpacked
from imm.data.tables.encoding import TableEncoding, column_notes, served_columns
from imm.data.text.hub import encoder_tokenizer

_TEXTS_AT_ONCE = 2048
_CHARACTERS_PER_TOKEN = 40  # far more than a token holds; it bounds the work on a huge cell
_PADDING = -1


@dataclass(frozen=True)
class TextPreprocessing(Preprocessing):
    """Join a row's texts by line breaks, and keep their first `max_tokens` tokens.

    The inputs are `input_ids` and `attention_mask`, as long as the batch's longest text, and any `columns`.
    """

    kind: ClassVar[str] = "text"
    takes: ClassVar[str] = "text"
    requirements: ClassVar[tuple[str, ...]] = ("tokenizers", "transformers")
    texts: tuple[str, ...]
    table: TableEncoding
    """Every column, and the encoding of those that are not text. Its width is 0 if the first batch had none."""
    max_tokens: int
    tokenizer: str = field(repr=False)
    """A `tokenizers` file, packed."""

    @classmethod
    def fit(cls, batch: pd.DataFrame, encoder: str, where: object, kinds: Mapping[str, str]) -> Self:
        table = TableEncoding.fit(batch, where, kinds)
        tokenizer, max_tokens = encoder_tokenizer(encoder)
        texts = tuple(column.name for column in table.columns if column.kind == "text")
        return cls(texts, table if table.signature else replace(table, width=0), max_tokens, tokenizer)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return super().from_json(fields | {"table": TableEncoding.from_json(fields["table"])})

    def extended(
        self,
        batch: pd.DataFrame,
        where: object = "The batch",
        kinds: Mapping[str, str] | None = None,
        asked: Collection[str] = (),
    ) -> Self:
        table = self.table.extended(batch, where, kinds, asked)
        return replace(self, table=table, texts=tuple(one.name for one in table.columns if one.kind == "text"))

    @property
    def factory_shape(self) -> tuple[int, ...] | None:
        return self.table.shape if self.table.width else None

    @property
    def roles(self) -> tuple[str, ...]:
        """What each slot of `columns` holds."""
        return self.table.roles

    @property
    def signature(self) -> tuple[ServedColumn, ...]:
        return (*self._text_columns, *self.table.signature)

    def describe(self) -> dict[str, str]:
        return self.table.describe() | dict.fromkeys(self.texts, "text")

    def notes(self, batch: pd.DataFrame, before: Preprocessing | None) -> list[str]:
        notes = column_notes(self, batch, before)
        if cut := sum(bool(text.overflowing) for text in self._tokenised(batch, "The batch")):
            notes.append(f"{cut:,} of {len(batch):,} texts were cut to their first {self.max_tokens} tokens.")
        return notes

    def encode(self, frame: pd.DataFrame, where: object) -> dict[str, Tensor]:
        tokens = self.tokens(frame, where)
        return {"tokens": tokens, **({"columns": self.table.encode(frame, where)} if self.table.width else {})}

    def tokens(self, frame: pd.DataFrame, where: object) -> Tensor:
        # A tokeniser that adds no marks gives an empty text no token, and a mean needs one.
        texts = [np.array(text.ids or [0], np.int32) for text in self._tokenised(frame, where)]
        tokens = np.full((len(texts), max(map(len, texts), default=1)), _PADDING, np.int32)
        for row, ids in zip(tokens, texts, strict=True):
            row[: len(ids)] = ids
        return torch.from_numpy(tokens)

    def lengths(self, encoded: Mapping[str, Tensor]) -> Tensor:
        return (encoded["tokens"] != _PADDING).sum(1)

    def finish(self, encoded: Mapping[str, Tensor]) -> dict[str, Tensor]:
        lengths = encoded["lengths"] if "lengths" in encoded else self.lengths(encoded)
        columns = {"columns": self.table.finish(encoded["columns"])} if self.table.width else {}
        return self.masked(encoded["tokens"][:, : int(lengths.max())]) | columns

    def masked(self, tokens: Tensor) -> dict[str, Tensor]:
        return {"input_ids": tokens.long().clamp(min=0), "attention_mask": (tokens != _PADDING).long()}

    def standard_tokenizer(self) -> str:
        """A `tokenizers` file that cuts and pads a batch of texts as this does."""
        tokenizer = copy(_tokenizer(self.tokenizer, self.max_tokens))
        tokenizer.enable_padding(pad_id=0, pad_token=tokenizer.id_to_token(0))
        return str(tokenizer.to_str())

    @property
    def _text_columns(self) -> tuple[ServedColumn, ...]:
        return tuple(ServedColumn(one.name, "text", one.required) for one in self.table.columns if one.kind == "text")

    def _tokenised(self, frame: pd.DataFrame, where: object) -> Iterator[Any]:
        limit = self.max_tokens * _CHARACTERS_PER_TOKEN
        self.table.refuse_another_table(frame, where)
        found = served_columns(frame, self._text_columns, where)
        columns = [found[one.name].astype("string").tolist() for one in self._text_columns]
        cells = [[cell.strip()[:limit] if isinstance(cell, str) else "" for cell in column] for column in columns]
        texts = ["\n".join(filter(None, row)).replace("\r\n", "\n") for row in zip(*cells, strict=True)]
        tokenizer = _tokenizer(self.tokenizer, self.max_tokens)
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            yield from tokenizer.encode_batch_fast(texts[start : start + _TEXTS_AT_ONCE])


@lru_cache(maxsize=2)
def _tokenizer(stored: str, max_tokens: int) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(unpacked(stored).decode())
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens)
    return tokenizer
