"""The code inside a registered model: a copy of the library under a name of its own, and the user's source.

An installed `imm` is never imported, so an upgrade cannot change the model's answers. The name holds a digest of
the code, so models from different releases can be loaded in one process.
"""

import ast
import io
import re
import zipfile
from functools import lru_cache
from pathlib import Path

import imm
from imm.factories import source_files
from imm_flows.projects import served
from imm_flows.store.records import file_digest, json_digest

LIBRARY = "imm"
_ROOT = Path(imm.__file__).parent


def private_name() -> str:
    digests = {file.relative_to(_ROOT).as_posix(): file_digest(file) for file in _ROOT.rglob("*.py")}
    packaging = [file_digest(Path(file)) for file in (served.__file__, __file__)]
    return f"{LIBRARY}_{json_digest([digests, packaging])[:16]}"


def write_library(archive: Path, name: str) -> None:
    archive.write_bytes(_zipped_library(name))


@lru_cache(maxsize=1)
def _zipped_library(name: str) -> bytes:
    """The same library always gives the same bytes: the files are in order and carry no times."""
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as library:
        for file in sorted(_ROOT.rglob("*.py")):
            place = zipfile.ZipInfo(f"{name}/{file.relative_to(_ROOT).as_posix()}")
            library.writestr(place, importing(name, file), zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def write_source(folder: Path, reference: str, name: str) -> str:
    """Copy the user's own files, and return the reference to their model as the loader finds it."""
    module, _, factory = reference.rpartition(":")
    files = source_files(reference)
    is_file = module.endswith(".py")
    places = {file: _place(file, files[0].parent if is_file else None) for file in files}
    for file, place in places.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / place).write_bytes(importing(name, file))
    return f"{places[files[0]].as_posix()}:{factory}" if is_file else reference


def _place(file: Path, beside: Path | None) -> Path:
    root = file.parent
    while (root / "__init__.py").exists():
        root = root.parent
    place = file.relative_to(beside if beside and file.is_relative_to(beside) else root)
    # Each file's name becomes part of an MLflow tag's key. Nothing can import a name that this changes.
    return place.with_stem(re.sub(r"\W", "_", place.stem))


def importing(name: str, file: Path) -> bytes:
    """The file's code, with each import of the library turned into one of the package `name`."""
    source, renamer = file.read_bytes(), _Renamer(name)
    tree = renamer.visit(ast.parse(source))
    return ast.unparse(tree).encode() if renamer.changed else source


class _Renamer(ast.NodeTransformer):
    def __init__(self, name: str) -> None:
        self.name, self.changed = name, False

    def _renamed(self, module: str) -> str:
        if module.partition(".")[0] != LIBRARY:
            return module
        self.changed = True
        return self.name + module.removeprefix(LIBRARY)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module and not node.level:
            node.module = self._renamed(node.module)
        return node

    def visit_Import(self, node: ast.Import) -> ast.AST:
        for alias in list(node.names):
            old, alias.name = alias.name, self._renamed(alias.name)
            if alias.name != old and not alias.asname:  # `import imm.posterior` also binds the name `imm`
                node.names.append(ast.alias(self.name, LIBRARY))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func).endswith("import_module") and node.args:
            start = node.args[0].values[0] if isinstance(node.args[0], ast.JoinedStr) else node.args[0]
            if isinstance(start, ast.Constant) and isinstance(start.value, str):
                start.value = self._renamed(start.value)
        return self.generic_visit(node)
