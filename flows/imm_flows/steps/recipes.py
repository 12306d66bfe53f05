"""A frozen dataclass as a record holds it: the name of its class, and every field."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from imm.errors import ImmError
from imm.factories import load_factory

Described = dict[str, Any]
"""`{"class": reference, "fields": {...}}`, and likewise for each dataclass among the fields."""


def describe(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return {"class": _reference(type(value)), "fields": options_of(value)}
    if isinstance(value, tuple | list):
        return [describe(part) for part in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: describe(part) for key, part in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise ImmError(f"A recipe's fields must be plain JSON values or dataclasses, not a {type(value).__name__}.")


def options_of(config: Any) -> dict[str, Any]:
    return {one.name: describe(getattr(config, one.name)) for one in fields(config) if one.init}


def rebuild(value: Any) -> Any:
    """The inverse of `describe`, with tuples for lists. It imports the classes that are named."""
    if isinstance(value, list):
        return tuple(map(rebuild, value))
    if not _is_described(value):
        return {key: rebuild(part) for key, part in value.items()} if isinstance(value, dict) else value
    kind = load_factory(value["class"])
    if not is_dataclass(kind) or not value["fields"].keys() <= {one.name for one in fields(kind)}:
        raise ImmError(f"{value['class']} no longer has the fields that were recorded for it.")
    return kind(**rebuild(value["fields"]))


def classes_in(value: Any) -> Iterator[str]:
    if _is_described(value):
        yield value["class"]
    if isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from classes_in(part)


def is_users(reference: str) -> bool:
    """Whether a reference names code outside the library."""
    module = reference.rpartition(":")[0]
    return module.endswith(".py") or not module.startswith("imm.")


def without_places(value: Any) -> Any:
    """The description without where each class lies, so that moving a file changes no key."""
    if _is_described(value):
        return [value["class"].rpartition(":")[2], without_places(value["fields"])]
    if isinstance(value, dict):
        return {key: without_places(part) for key, part in value.items()}
    return [without_places(part) for part in value] if isinstance(value, list) else value


def _is_described(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"class", "fields"}


def _reference(kind: type) -> str:
    module = kind.__module__
    if module == "__main__" or "<locals>" in kind.__qualname__:
        raise ImmError(f"Define {kind.__name__} at the top level of a file that can be imported.")
    # A lone file is named by its path, since another process does not have its folder on the search path.
    place = module if sys.modules[module].__package__ else sys.modules[module].__file__
    return f"{place}:{kind.__qualname__}"
