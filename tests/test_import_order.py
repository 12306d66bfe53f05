"""A folder imports only folders below it, and no modules import each other in a circle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"imm": ROOT / "imm", "imm_flows": ROOT / "flows/imm_flows"}
# From the top down. Names on one line may not import each other. What is not named is at the bottom.
LAYERS = {
    "imm": ["estimator", "exporting", "methods", "evaluation", "merging", "statistics", "training", "models", "data"],
    "imm_flows": [
        "__main__",
        "cli",
        "flows",
        "prediction verification",
        "studies projects",
        "steps",
        "execution",
        "servers",
        "store",
    ],
}


def imports_of(package):
    """Each module of the package, with the package's modules that it imports anywhere in its text."""
    folder = FOLDERS[package]
    files = {
        ".".join([package, *file.relative_to(folder).with_suffix("").parts]): file for file in folder.rglob("*.py")
    }
    # The package's own list of public names stands above everything.
    del files[f"{package}.__init__"]
    return {module: set(named_in(file)) & files.keys() for module, file in files.items()}


def named_in(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import, which this test cannot follow."
            yield node.module
            yield from (f"{node.module}.{one.name}" for one in node.names)
        elif isinstance(node, ast.Import):
            yield from (one.name for one in node.names)


@pytest.mark.parametrize("package", FOLDERS)
def test_a_folder_imports_only_those_below_it(package):
    depths = {name: depth for depth, layer in enumerate(LAYERS[package]) for name in layer.split()}
    bottom = len(LAYERS[package])

    def allowed(module, imported):
        own, other = module.split(".")[1], imported.split(".")[1]
        return own == other or other not in depths or depths.get(own, bottom) < depths[other]

    pairs = ((module, one) for module, imported in imports_of(package).items() for one in imported)
    assert sorted(f"{module} imports {one}" for module, one in pairs if not allowed(module, one)) == []


@pytest.mark.parametrize("package", FOLDERS)
def test_no_modules_import_each_other_in_a_circle(package):
    modules = imports_of(package)
    assert len(list(TopologicalSorter(modules).static_order())) == len(modules) > 0
