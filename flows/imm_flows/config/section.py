"""What every section of a study or project file is built on."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo

from imm.factories import is_reference


class Section(BaseModel):
    """Frozen settings that refuse unknown keys. A field's docstring is its help."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


def resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Expand `~`, and start a relative path from the context's `folder`, which holds the file being read."""
    try:
        path = path.expanduser()
    except RuntimeError as error:
        raise ValueError(f"{path} starts with the home folder of an unknown user") from error
    folder = (info.context or {}).get("folder")
    return path if folder is None else Path(folder).absolute() / path


def resolve_reference(reference: str, info: ValidationInfo) -> str:
    """Check a reference to the user's code, and resolve its file if it names one."""
    if not is_reference(reference):
        raise ValueError("expected package.module:name or path/to/file.py:name")
    module, _, name = reference.rpartition(":")
    folder = (info.context or {}).get("folder")
    if folder is not None and Path(folder, f"{module}.py").is_file():  # a module beside the file being read
        module += ".py"
    return f"{resolve_path(Path(module), info)}:{name}" if module.endswith(".py") else reference


RelativePath = Annotated[Path, AfterValidator(resolve_path)]
