"""The batches in an inbox, known by their content. Nothing here writes to the inbox."""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from imm.data.folders import is_visible, visible_files
from imm.data.names import class_name, natural_order
from imm.errors import ImmError
from imm_flows.store.records import file_digest, json_digest


@dataclass(frozen=True)
class Batch:
    path: Path

    @cached_property
    def files(self) -> dict[Path, tuple[int, float]]:
        """Each file's size and time of modification, when first asked for."""
        paths = map(Path, visible_files(self.path)) if self.path.is_dir() else [self.path]
        return {path: (status.st_size, status.st_mtime) for path in paths for status in [path.stat()]}

    @cached_property
    def digest(self) -> str:
        """Covers each file's bytes and the folder that labels it, but no file's name, nor the batch's."""
        folders = {path: "/".join(path.relative_to(self.path).parts[:-1]) for path in self.files}
        content = sorted((class_name(folder), file_digest(path)) for path, folder in folders.items())
        # The suffix decides how a table is read.
        return json_digest([content, self.path.suffix.lower() if self.path.is_file() else ""])

    def is_settling(self, seconds: float) -> bool:
        now = time.time()
        return any(abs(now - modified) < seconds for _, modified in self.files.values())

    def has_changed(self) -> bool:
        """A copy that keeps its files' old times looks settled while it is still arriving."""
        return not self.path.exists() or Batch(self.path).files != self.files


def batches_in(inbox: Path) -> list[Batch]:
    """In the natural order of their names."""
    if not inbox.is_dir():
        raise ImmError(f"The inbox {inbox} is not a folder.")
    return [Batch(inbox / name) for name in natural_order(path.name for path in inbox.iterdir()) if is_visible(name)]
