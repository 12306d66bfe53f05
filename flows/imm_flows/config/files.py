"""Reading a YAML file into validated settings, with one short message for whatever is wrong."""

import dataclasses
import difflib
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from imm.errors import ImmError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 12
MAX_VALUES = 100_000


def read_settings(schema: type, path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Parse a file, then apply `KEY=VALUE` overrides, whose keys are dotted paths and values YAML."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ImmError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise ImmError(f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB for a settings file.")
    parsed = _parse(content, str(path))
    if not isinstance(parsed, dict):
        raise ImmError(f"{path} must hold `key: value` lines. `imm init digits` prints an example.")
    settings: dict[str, Any] = _in_lower_case(schema, parsed)
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key:
            raise ImmError(f"--set takes KEY=VALUE, such as training.epochs=3, not '{override}'.")
        settings = _in_lower_case(schema, with_value(settings, key.strip(), _parse(value, f"--set {key}")))
    return settings


def with_value(settings: Mapping[str, Any], key: str, value: object) -> dict[str, Any]:
    """A copy of the settings with the value at a dotted key replaced."""
    first, _, rest = key.partition(".")
    if not rest:
        return {**settings, first: value}
    inner = settings.get(first) or {}
    if first == "model" and isinstance(inner, str):
        inner = {"name": inner}
    if not isinstance(inner, Mapping):
        raise ImmError(f"Cannot set '{key}': '{first}' is not a section.")
    return {**settings, first: with_value(inner, rest, value)}


def validated[Settings: BaseModel](schema: type[Settings], settings: Mapping[str, Any], path: Path) -> Settings:
    """Check the settings of the file at `path`, which relative paths start from."""
    try:
        return schema.model_validate(settings, context={"folder": path.absolute().parent})
    except ValidationError as error:
        # A misspelt key is often the cause of a missing one.
        problem = min(error.errors(), key=lambda problem: not _is_unknown_key(problem))
        raise ImmError(f"{path.name}: {_explain(schema, problem)}") from error


def _parse(content: bytes | str, name: str) -> Any:
    try:
        parsed = YAML(typ="safe", pure=True).load(content)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        has_no_break_space = "\xa0".encode() in (content if isinstance(content, bytes) else content.encode())
        hint = " It has a no-break space, as text from a web page may: type a plain one." * has_no_break_space
        raise ImmError(f"{name}{line} is not valid YAML: {str(error.problem)[:200]}.{hint}") from error
    except RecursionError as error:
        raise ImmError(f"{name} nests deeper than the limit of {MAX_DEPTH} levels.") from error
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise ImmError(f"{name} is not valid UTF-8 YAML: {str(error).partition(chr(10))[0]}.") from error
    # Aliases let a short file stand for a huge or endless one.
    level, count = [parsed], 0
    for _ in range(MAX_DEPTH):
        containers = [part for part in level if isinstance(part, dict | list)]
        if (count := count + sum(map(len, containers))) > MAX_VALUES:
            raise ImmError(f"{name} expands to more than the limit of {MAX_VALUES:,} values.")
        level = [item for part in containers for item in (part.values() if isinstance(part, dict) else part)]
    if level:
        raise ImmError(f"{name} nests deeper than the limit of {MAX_DEPTH} levels.")
    return parsed


def _in_lower_case(schema: Any, value: Any) -> Any:
    """Lower the case of the schema's own keys and choices. The user's names and paths stay as they are."""
    parts = _parts(schema)
    if isinstance(value, list):
        return [_in_lower_case(schema, item) for item in value]
    if not isinstance(value, dict):
        return value.lower() if isinstance(value, str) and value.lower() in parts else value
    fields = {name: field for part in parts for name, field in fields_of(part).items()}
    names = [lower if (lower := str(key).lower()) in fields and lower not in value else key for key in value]
    return {name: _in_lower_case(fields.get(name), item) for name, item in zip(names, value.values(), strict=True)}


def _parts(annotation: Any) -> list[Any]:
    return [annotation, *(part for argument in typing.get_args(annotation) for part in _parts(argument))]


def _is_unknown_key(problem: Mapping[str, Any]) -> bool:
    return problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")


def _explain(schema: type, problem: Mapping[str, Any]) -> str:
    keys = _keys(schema)
    location = ".".join(part for part in problem["loc"] if isinstance(part, str))
    if _is_unknown_key(problem):
        section, _, key = location.rpartition(".")
        beside = [known for known in keys if known.rpartition(".")[0] == section]
        elsewhere = [known for known in keys if known.rpartition(".")[2] == key.lower()]
        names = {known.rpartition(".")[2]: known for known in beside}
        near = elsewhere or [names[name] for name in difflib.get_close_matches(key.lower(), names, 1, 0.5)]
        hint = f"Did you mean '{near[0]}'?" if near else f"The keys here are {', '.join(names)}."
        return f"unknown key '{location}'. {hint}"
    if problem["type"] == "missing":
        return f"'{location}' is missing."
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    elif problem["type"] in ("model_type", "dataclass_type", "dict_type"):
        message = f"expected a section of `key: value` lines, not {problem['input']!r:.60}"
    else:
        message = f"{problem['msg'].replace('Input should', 'must')}, not {problem['input']!r:.60}"
    return f"{location}: {message}".removeprefix(": ").rstrip(".") + ("" if message.endswith("?") else ".")


def fields_of(schema: Any) -> dict[str, Any]:
    """The type of each field, if this is a section."""
    if dataclasses.is_dataclass(schema):
        return typing.get_type_hints(schema)
    return {name: field.annotation for name, field in getattr(schema, "model_fields", {}).items()}


def _keys(schema: Any) -> list[str]:
    return [
        key
        for name, section in fields_of(schema).items()
        for key in (name, *(f"{name}.{inner}" for inner in _keys(section)))
    ]
