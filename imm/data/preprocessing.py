"""The kinds of preprocessing that a model can be stored with."""

from typing import Any

from imm.data.images.pixels import ImagePreprocessing as ImagePreprocessing
from imm.data.kind import Preprocessing as Preprocessing
from imm.data.tables.encoding import TableEncoding as TableEncoding
from imm.data.tables.plain import TablePreprocessing as TablePreprocessing
from imm.data.text.tokens import TextPreprocessing as TextPreprocessing
from imm.errors import ImmError

_KINDS = (Preprocessing, ImagePreprocessing, TablePreprocessing, TableEncoding, TextPreprocessing)


def preprocessing_from_json(stored: dict[str, Any]) -> Preprocessing:
    fields = dict(stored)
    try:
        return {kind.kind: kind for kind in _KINDS}[fields.pop("kind")].from_json(fields)
    except (KeyError, TypeError) as error:
        raise ImmError(f"The stored preprocessing is not one that this version knows: {error}") from error
