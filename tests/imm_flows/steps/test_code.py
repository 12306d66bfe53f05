import shutil

import pytest

from imm_flows.steps import code


def appended(text):
    return lambda source: source + text


@pytest.mark.parametrize(
    ("files", "edit", "changes"),
    [
        ("training/loop.py", appended('# a comment\n"""and a docstring"""\n'), False),
        ("**/*.py", lambda source: source.replace('ImmError(f"', 'ImmError(f"Sorry. '), False),
        ("data/tables/delimited.py", appended("X = 1\n"), False),
        ("methods/pathnet.py", appended("X = 1\n"), False),
        ("merging/mode.py", appended("X = 1\n"), False),
        ("methods/paper.py", appended("X = 1\n"), True),
        ("data/**/augmentation.py", appended("X = 1\n"), True),
        ("training/dropout.py", appended("X = 1\n"), True),
    ],
)
def test_a_training_key_covers_the_code_that_trains_and_no_other(tmp_path, monkeypatch, files, edit, changes):
    def digest():
        code._library_digest.cache_clear()
        return code.code_digest(("imm_flows.steps.method", "imm_flows.steps.network", "imm.methods.paper:WithL2"))

    before = digest()
    library = shutil.copytree(code._PACKAGES["imm"], tmp_path / "imm")
    assert (chosen := list(library.glob(files)))
    for file in chosen:
        file.write_text(edit(file.read_text("utf-8")), "utf-8")
    with monkeypatch.context() as patch:
        patch.setitem(code._PACKAGES, "imm", library)
        assert (digest() != before) == changes
    assert digest() == before
