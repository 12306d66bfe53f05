"""A digest of the code that computes a step, blind to comments, docstrings and formatting."""

import ast
from functools import cache
from pathlib import Path

import imm
import imm_flows
from imm_flows.store.records import json_digest

_PACKAGES = {"imm": Path(imm.__file__).parent, "imm_flows": Path(imm_flows.__file__).parent}
# These only list choices. A step names the module that it chose, so changing another leaves its key alone.
_REGISTRIES = {"imm.methods.learners", "imm.merging.methods"}


@cache
def code_digest(modules: tuple[str, ...]) -> str:
    """Cover these modules, and every module of the library that they import, directly or not."""
    digests: dict[str, str] = {}
    pending = list(modules)
    while pending:
        if (module := pending.pop()) not in digests:
            digests[module], imported = _read(module)
            pending += set(imported) - _REGISTRIES
    return json_digest(digests)


@cache
def _read(module: str) -> tuple[str, list[str]]:
    tree = ast.parse(_path(module).with_suffix(".py").read_bytes())
    imported = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("imm."):
            is_package = _path(node.module).is_dir()
            imported += [f"{node.module}.{one.name}" for one in node.names] if is_package else [node.module]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [line for line in node.body if not _is_docstring(line)]
    return json_digest(ast.unparse(tree)), imported


def _path(module: str) -> Path:
    package, *parts = module.split(".")
    return _PACKAGES[package].joinpath(*parts)


def _is_docstring(line: ast.stmt) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
