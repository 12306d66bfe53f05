"""The batches in an inbox, known by their content. Nothing here writes to the inbox."""

import re
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from imm.data.folders import is_note, is_visible, visible_files
from imm.data.names import class_name, natural_order
from imm.errors import ImmError
from imm_flows.projects.ledger import storable
from imm_flows.store.records import file_digest, json_digest

# Documents, logs, checksums and unfinished downloads. An archive or a workbook may hold data, so it is not here.
_NO_BATCH = re.compile(r".*(~|\.(pdf|docx?|odt|log|md5|sha\d+|tmp|part|partial|crdownload|lnk|url))", re.IGNORECASE)


@dataclass(frozen=True)
class Batch:
    path: Path

    @property
    def name(self) -> str:
        return storable(self.path.name)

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

    def beside_class_folders(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of the files that are in no class folder: the notes, and then the others."""
        places = sorted(path.relative_to(self.path) for path in self.files if path != self.path)
        is_split = any(place.parts[0].lower() == "train" and len(place.parts) > 2 for place in places)
        loose = [place for place in places if len(place.parts) <= (2 if is_split else 1)]
        notes = {place for place in loose if is_note(place.name)}
        return (
            tuple(storable(place.as_posix()) for place in loose if place in notes),
            tuple(storable(place.as_posix()) for place in loose if place not in notes),
        )

    @property
    def is_passed_over(self) -> bool:
        """Whether this is a file that people leave in a folder, and no batch at all."""
        return not self.path.is_dir() and (is_note(self.path.name) or bool(_NO_BATCH.fullmatch(self.path.name)))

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
