"""What the store keeps for one step. mlflow/README.md describes the layout."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, SerializationInfo, SerializerFunctionWrapHandler, model_serializer

from imm.errors import ImmError

FORMAT_VERSION = 2
STEPS_EXPERIMENT = "imm-steps"
RECORD_FILE = "record.json"
TENSORS_FILE = "posterior.safetensors"

FORMAT_TAG = "imm.format"
KIND_TAG = "imm.kind"
KEY_TAG = "imm.key"
DIGEST_TAG = "imm.digest"
FILE_TAG = "imm.sha256."
SOURCE_TAG = "imm.source."
WORKSPACE_TAG = "imm.workspace"
FLOW_TAG = "prefect.flow_name"
RECLAIMED_TAG = "imm.reclaimed"
DROPPED_TAG = "imm.dropped"
ERASED_TAG = "imm.erased"
LATEST_TAG = "imm.latest"


class Content(BaseModel):
    """Says where something is, but enters a step's key by its digest alone."""

    model_config = ConfigDict(frozen=True)

    digest: str

    @model_serializer(mode="wrap")
    def _serialize(self, default: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        return self.digest if info.context == "key" else default(self)


class Ref(Content):
    """A finished step. Its digest is that of its tensors, or of its values if it has no tensors."""

    run_id: str
    kind: str


Refs = tuple[Ref, ...]
"""The steps whose tensors make up one posterior, such as weights and their Fisher."""


@dataclass(frozen=True)
class Record:
    ref: Ref
    name: str
    step: Mapping[str, Any]
    """The step's settings and inputs."""
    values: Mapping[str, Any]
    """What it found, apart from tensors."""
    seconds: float
    size: int
    """The bytes of its tensors."""


def refs_in(settings: object) -> Iterator[Ref]:
    """Every step that a step's stored settings refer to."""
    if isinstance(settings, Mapping) and settings.keys() == Ref.model_fields.keys():
        yield Ref(**settings)
    elif isinstance(settings, Mapping | list):
        for part in settings.values() if isinstance(settings, Mapping) else settings:
            yield from refs_in(part)


def check_format(run_id: str, tags: Mapping[str, str]) -> None:
    if (version := int(tags.get(FORMAT_TAG, 0))) > FORMAT_VERSION:
        raise ImmError(f"Run {run_id} has format {version}; this imm reads up to {FORMAT_VERSION}. Upgrade imm.")


def without_credentials(text: str) -> str:
    """Drop each address's user and password, whatever the password holds, and any secret in its query."""
    text = re.sub(r"(?<=://)(?:[^/\s:]*:\S*|[^/\s]*)@", "", text)
    return re.sub(r"(?i)(?<=[?&;])(\w*(?:password|pwd|token|secret))=[^&;\s]*", r"\1=", text)


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
