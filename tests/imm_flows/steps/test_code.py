import shutil

import pytest

from imm_flows.steps import code


@pytest.mark.parametrize(
    ("file", "addition", "changes"),
    [
        ("training/loop.py", '# a comment\n"""and a docstring"""\n', False),
        ("training/pathnet.py", "X = 1\n", False),
        ("merging/mode.py", "X = 1\n", False),
        ("training/dropout.py", "X = 1\n", True),
    ],
)
def test_a_training_key_covers_the_code_that_trains_and_no_other(tmp_path, monkeypatch, file, addition, changes):
    def digest():
        code.code_digest.cache_clear()
        code._read.cache_clear()
        return code.code_digest(("imm_flows.steps.train", "imm.methods.paper"))

    before = digest()
    library = shutil.copytree(code._PACKAGES["imm"], tmp_path / "imm")
    (library / file).write_text((library / file).read_text() + addition)
    with monkeypatch.context() as patch:
        patch.setitem(code._PACKAGES, "imm", library)
        assert (digest() != before) == changes
    assert digest() == before
