"""The user's own code, named as `package.module:function` or `path/file.py:function`."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from imm.errors import ImmError

_loaded_files: dict[Path, tuple[str, ModuleType]] = {}


def is_reference(text: str) -> bool:
    """Whether the text has the form of a reference."""
    module, _, name = text.rpartition(":")
    return _is_dotted(name) and (module.endswith(".py") or _is_dotted(module))


def resolve_file(name: str) -> str:
    """The name with an absolute path, if it is a reference to a file."""
    file, _, attribute = name.rpartition(":")
    return f"{Path(file).expanduser().absolute()}:{attribute}" if file.endswith(".py") else name


def load_factory(reference: str) -> Callable[..., Any]:
    """Import the callable that a reference names. A file may import the modules beside it."""
    module, name = _parse(reference)
    try:
        found: Any = _import_file(Path(module)) if module.endswith(".py") else importlib.import_module(module)
    except ImmError:
        raise
    except (Exception, SystemExit) as error:  # the user's code can raise anything
        raise ImmError(f"Importing {module} failed: {type(error).__name__}: {error}") from error
    for attribute in name.split("."):
        found = getattr(found, attribute, None)
    if not callable(found):
        raise ImmError(f"{module} has no function or class named {name!r}.")
    factory: Callable[..., Any] = found
    return factory


def load_class[Parent](reference: str, parent: type[Parent]) -> type[Parent]:
    """Import a class of the user's that must be a frozen dataclass under `parent`."""
    found = load_factory(reference)
    if not (isinstance(found, type) and issubclass(found, parent)):
        raise ImmError(f"{reference} must be a subclass of imm.{parent.__name__}.")
    if "__dataclass_fields__" not in vars(found) and inspect.get_annotations(found):
        raise ImmError(f"{reference} has options, so it needs @dataclass(frozen=True).")
    return found


def source_files(reference: str) -> list[Path]:
    """The reference's file, then the user's own modules that it imports, however indirectly. Runs nothing."""
    module, _ = _parse(reference)
    if module.endswith(".py"):
        files = [_existing(Path(module))]
        search = [str(files[0].parent), *sys.path]
    else:
        search = sys.path
        if not (files := list(_module_files(module, search))[::-1]):
            raise ImmError(f"There is no module {module!r}. Install it, or name its file: path/to/file.py:name.")
    for file in files:  # the list grows as imports are found
        if not _is_installed(file):
            files += [new for new in dict.fromkeys(_imported(file, search)) if new not in files]
    return files


def source_digest(reference: str) -> str:
    """SHA-256 of the callable's name and its `source_files`, wherever they lie."""
    contents = [hashlib.sha256(file.read_bytes()).hexdigest() for file in source_files(reference)]
    return hashlib.sha256(" ".join([_parse(reference)[1], *contents]).encode()).hexdigest()


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _parse(reference: str) -> tuple[str, str]:
    if not is_reference(reference):
        raise ImmError(f"{reference!r} is neither package.module:name nor path/to/file.py:name.")
    module, _, name = reference.rpartition(":")
    return module, name


def _existing(file: Path) -> Path:
    if not file.expanduser().is_file():
        raise ImmError(f"{file} does not exist.")
    return file.expanduser().resolve()


def _import_file(file: Path) -> ModuleType:
    """Run a file, again only once its code has changed: a digest must never stand for older code."""
    file = _existing(file)
    reference = f"{file}:module"
    digest = source_digest(reference)
    if file in _loaded_files and _loaded_files[file][0] == digest:
        return _loaded_files[file][1]
    _forget_siblings(file.parent, source_files(reference))
    if str(file.parent) in sys.path:
        sys.path.remove(str(file.parent))
    sys.path.insert(0, str(file.parent))  # it stays, for imports inside functions and in worker processes
    importlib.invalidate_caches()
    name = file.stem if file.stem not in sys.modules else f"{file.stem}_{digest[:12]}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    # Python's bytecode cache misses an edit that keeps the file's size within the same second.
    cached, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(file.read_bytes(), file, "exec"), module.__dict__)
    finally:
        sys.dont_write_bytecode = cached
    _loaded_files[file] = digest, module
    return module


def _forget_siblings(folder: Path, files: list[Path]) -> None:
    """Drop older versions of the folder's modules, and another folder's modules of the same names."""
    tops = {file.relative_to(folder).parts[0].removesuffix(".py") for file in files if file.is_relative_to(folder)}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in tops and name.partition(".")[0] not in sys.builtin_module_names:
            file = getattr(module, "__file__", None)
            if file is None or not _is_installed(Path(file).resolve()):
                del sys.modules[name]


def _imported(file: Path, search: list[str]) -> Iterator[Path]:
    for level, name in _imports_in(file.read_bytes(), file):
        folders = [str(folder) for folder in file.parents[level - 1 : level]] or search
        yield from (path for path in _module_files(name, folders) if path.suffix == ".py" and not _is_installed(path))


@cache
def _imports_in(source: bytes, file: Path) -> list[tuple[int, str]]:
    """Each imported name, after the number of dots before it. Every step's key asks for them again."""
    try:
        tree = ast.parse(source, file)
    except (SyntaxError, ValueError) as error:
        raise ImmError(f"{file} is not valid Python: {error}") from error
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            names += [(node.level, prefix + alias.name) for alias in node.names]
    return names


def _module_files(name: str, search: list[str]) -> Iterator[Path]:
    """The files of a dotted name's packages and module, as far as it names modules."""
    parts = name.split(".")
    for depth, part in enumerate(parts):
        spec = PathFinder.find_spec(part, search)
        if spec is None and depth == 0 and search[-len(sys.path) :] == sys.path and part not in sys.stdlib_module_names:
            spec = importlib.util.find_spec(part) if part != "__main__" else None  # an editable install
        if spec is None:
            return
        if spec.has_location and spec.origin:
            yield Path(spec.origin).resolve()
        # A namespace package's own list of folders is recomputed from sys.path, so it cannot be used here.
        folders = [str(Path(folder, part)) for folder in search]
        search = list(spec.submodule_search_locations or []) if spec.origin else folders


@cache
def _is_installed(file: Path) -> bool:
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    folders = [Path(__file__).parent, *map(Path, libraries)]
    return "site-packages" in file.parts or any(file.is_relative_to(folder.resolve()) for folder in folders)
