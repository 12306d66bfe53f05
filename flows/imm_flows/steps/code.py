"""A digest of the code that computes a step, blind to comments, docstrings, error messages and formatting."""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import imm
import imm_flows
from imm.factories import source_files
from imm_flows.steps.recipes import is_users
from imm_flows.store.records import json_digest

_PACKAGES = {"imm": Path(imm.__file__).parent, "imm_flows": Path(imm_flows.__file__).parent}
# This only lists choices. A step names the class that it chose, so changing another leaves its key alone.
_REGISTRIES = {"imm.methods.learners"}
# Data enters a key by its content. Of the code in imm.data, only what turns that content into batches counts.
_SERVING_DATA = {"examples", "augmentation", "stores", "passes", "kind", "pixels", "encoding", "tokens"}


def code_digest(places: tuple[str, ...]) -> str:
    """Cover these modules or references to classes, and each module of the library that they import."""
    users = [place for place in places if ":" in place and is_users(place)]
    # The user's files are read each time, since they can change while a notebook stays open.
    sources = [_parse(file.read_bytes()) for place in users for file in source_files(place)]
    modules = {place.partition(":")[0] for place in places if place not in users}
    modules.update(module for _, imported in sources for module in imported)
    return json_digest([_library_digest(frozenset(modules)), [digest for digest, _ in sources]])


@cache
def _library_digest(modules: frozenset[str]) -> str:
    digests: dict[str, str] = {}
    pending = list(modules)
    while pending:
        module = pending.pop()
        reads_files = module.startswith("imm.data.") and module.rpartition(".")[2] not in _SERVING_DATA
        if module not in digests and module not in _REGISTRIES and not reads_files:
            digests[module], imported = _parse(_path(module).with_suffix(".py").read_bytes())
            pending += imported
    return json_digest(digests)


@cache
def _parse(source: bytes) -> tuple[str, list[str]]:
    """The digest of a file, and the library's modules that it imports."""
    tree = ast.parse(source)
    imported = [module for node in ast.walk(tree) for module in _imports(node)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [line for line in node.body if not _is_docstring(line)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Error"):
            node.args = []
    return json_digest(ast.unparse(tree)), imported


def _imports(node: ast.AST) -> Iterator[str]:
    names: list[str] = []
    if isinstance(node, ast.ImportFrom) and node.module:
        names = [node.module, *(f"{node.module}.{one.name}" for one in node.names)]
    elif isinstance(node, ast.Import):
        names = [one.name for one in node.names]
    elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        names = [f"{node.value.id}.{node.attr}"]
    for name in names:
        if name.startswith("imm."):
            public = imm._MODULES.get(name.removeprefix("imm."))
            module = f"imm.{public}" if public else name
            if _path(module).with_suffix(".py").is_file():
                yield module


def _path(module: str) -> Path:
    package, *parts = module.split(".")
    return _PACKAGES[package].joinpath(*parts)


def _is_docstring(line: ast.stmt) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
