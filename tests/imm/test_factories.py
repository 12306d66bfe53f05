import shutil
import sys

import pytest

from imm.errors import ImmError
from imm.factories import load_class, load_factory, source_digest, source_files
from imm.merging.rule import MergeRule


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def project(folder, width=1):
    (folder / "parts").mkdir(parents=True, exist_ok=True)
    (folder / "net.py").write_text("import json, pytest, imm.errors\nfrom parts import block\nmake = block.make\n")
    (folder / "parts/block.py").write_text("from .sizes import WIDTH\ndef make(): return WIDTH\n")
    (folder / "parts/sizes.py").write_text(f"WIDTH = {width}\n")
    return f"{folder}/net.py:make"


def test_the_digest_covers_the_users_own_imports_and_nothing_else(tmp_path):
    reference = project(tmp_path / "a")
    before = source_digest(reference)
    assert [file.name for file in source_files(reference)] == ["net.py", "block.py", "sizes.py"]
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/unused.py").write_text("x = 1")
    assert source_digest(f"{tmp_path}/b/net.py:make") == before != source_digest(project(tmp_path / "a", 2))


def test_a_file_runs_with_its_own_siblings_as_they_are_now(tmp_path):
    widths = [load_factory(project(tmp_path / folder, width))() for folder, width in [("a", 1), ("b", 2), ("b", 3)]]
    assert widths == [1, 2, 3]


def test_modules(tmp_path):
    assert load_factory("collections:OrderedDict.fromkeys")("a") == {"a": None}
    assert len(source_files("json:loads")) == 1
    project(tmp_path)
    sys.path.insert(0, str(tmp_path))
    assert [file.name for file in source_files("parts.block:make")] == ["block.py", "sizes.py"]


@pytest.mark.parametrize(
    ("code", "reference", "message"),
    [
        ("", "{}/own.py", "neither package.module:name"),
        ("", "{}/gone.py:make", "gone.py does not exist"),
        ("", "no_such_module:make", "no_such_module"),
        ("make = 1", "{}/own.py:make", "no function or class named 'make'"),
        ("def make(:", "{}/own.py:make", "not valid Python.*line 1"),
        ("import no_such_module", "{}/own.py:make", "own.py failed: ModuleNotFoundError"),
    ],
)
def test_clear_errors(tmp_path, code, reference, message):
    (tmp_path / "own.py").write_text(code)
    with pytest.raises(ImmError, match=message):
        load_factory(reference.format(tmp_path))


def test_a_class_whose_options_are_no_fields_is_refused(tmp_path):
    (tmp_path / "rule.py").write_text("import imm\nclass Rule(imm.MergeRule):\n    share: float = 1.0")
    with pytest.raises(ImmError, match="needs @dataclass"):
        load_class(f"{tmp_path}/rule.py:Rule", MergeRule)
