"""Giving a study's options to the learners and merges that have fields for them."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError


def configured[Configured](kind: type[Configured], options: Mapping[str, Any]) -> Configured:
    """An instance with those of the lower-case options that are its fields, checked against their types."""
    own = {name: options[name.lower()] for name in option_names(kind) if name.lower() in options}
    try:
        made: Configured = _adapter(kind).validate_python([own])[0]  # type: ignore[arg-type]
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].replace("Input should", "must").replace("Field required", "is missing")
        key = ".".join(["transfer", *map(str, problem["loc"][1:])])
        raise ValueError(f"{key}: {message.removeprefix('Value error, ')}") from None
    return made


def option_names(kind: Any) -> list[str]:
    return [one.name for one in fields(kind) if one.init]


def check_known(options: Iterable[str], kinds: Iterable[type]) -> None:
    known = sorted({name.lower() for kind in kinds for name in option_names(kind)})
    if unknown := set(options) - set(known):
        near = difflib.get_close_matches(min(unknown), known, 1, 0.5)
        hint = f"Did you mean 'transfer.{near[0]}'?" if near else f"The keys here are {', '.join(known)}"
        raise ValueError(f"unknown key 'transfer.{min(unknown)}'. {hint}")


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    # pydantic accepts no config for a plain dataclass, but does for a list of them.
    return TypeAdapter(list[kind], config=ConfigDict(allow_inf_nan=False))
