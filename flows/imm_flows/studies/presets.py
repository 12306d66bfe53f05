"""The study files that ship with the package."""

import difflib
from pathlib import Path

from imm.errors import ImmError

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent.parent / "presets").glob("*.yaml"))}


def preset_path(name: str) -> Path:
    if name in PRESETS:
        return PRESETS[name]
    near = difflib.get_close_matches(name, PRESETS, 1)
    hint = f"Did you mean '{near[0]}'?" if near else f"The presets are {', '.join(PRESETS)}."
    raise ImmError(f"'{name}' is neither a file nor a preset. {hint}")


def study_path(study: str | Path) -> Path:
    """A file of that name wins over a preset."""
    path = Path(study).expanduser()
    return path.absolute() if path.exists() and not path.is_dir() else preset_path(str(study))
