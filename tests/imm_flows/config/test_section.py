from pathlib import Path
from typing import Annotated

import pytest
from pydantic import AfterValidator, ValidationError

from imm_flows.config.section import RelativePath, Section, resolve_reference


class Example(Section):
    path: RelativePath = Path()
    factory: Annotated[str, AfterValidator(resolve_reference)] = "package:make"
    rate: float = 1.0


def test_paths_start_from_the_file(tmp_path):
    def read(**values):
        return Example.model_validate(values, context={"folder": tmp_path})

    (tmp_path / "near.py").touch()
    assert (read(path="a").path, read(path="~/a").path) == (tmp_path / "a", Path.home() / "a")
    assert read(factory="near.py:make").factory == read(factory="near:make").factory == f"{tmp_path}/near.py:make"
    assert read(factory="far.away:make").factory == "far.away:make"


@pytest.mark.parametrize("values", [{"rate": float("nan")}, {"rat": 1}, {"factory": "own.py"}])
def test_bad_values(values):
    with pytest.raises(ValidationError, match=next(iter(values))):
        Example(**values)
