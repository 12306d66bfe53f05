import subprocess
import sys

IMPORT_EVERYTHING = """
import importlib, pkgutil, sys
for name in "prefect mlflow imm_flows pydantic timm sklearn duckdb scipy rich click".split():
    sys.modules[name] = None
import imm
for module in pkgutil.walk_packages(imm.__path__, "imm."):
    importlib.import_module(module.name)
for name in imm.__all__:
    getattr(imm, name)
"""


def test_the_library_imports_without_the_pipeline():
    done = subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
