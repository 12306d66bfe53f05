"""Images that a table lists by their paths."""

import unicodedata
from collections import Counter
from pathlib import Path, PurePosixPath

import pandas as pd

from imm.data.folders import File, Tree, Zipped
from imm.data.images.opening import is_image
from imm.data.names import folded
from imm.data.options import ReadOptions
from imm.errors import ImmError


def listed_images(frame: pd.DataFrame, table: File, beside: Tree, reading: ReadOptions) -> list[File] | None:
    """Each row's image, if a column names image files. `beside` has the images in or below the table's folder."""
    asked = set(map(folded, [*reading.ignore, *reading.columns]))
    columns = [
        cells
        for name, cells in frame.items()
        if folded(name) not in asked and all(is_image(str(cell).strip()) for cell in cells.dropna().head(20))
        if cells.notna().any() and not str(cells.dropna().iloc[0]).startswith(("http:", "https:"))
    ]
    if not columns:
        return None
    if len(columns) > 1:
        raise ImmError(
            f"{table} has two columns of images. List {columns[0].name!r} or {columns[1].name!r} under `ignore`."
        )
    # A bare file name will do where only one image has it.
    counts = Counter(parts[-1] for parts in beside)
    known = {parts[-1:]: file for parts, file in beside.items() if counts[parts[-1]] == 1} | beside
    by_path = {unicodedata.normalize("NFC", "/".join(parts)): file for parts, file in known.items()}
    images = []
    for row, cell in columns[0].items():
        path = str(PurePosixPath(str(cell).strip().replace("\\", "/")))
        found = by_path.get(unicodedata.normalize("NFC", path))
        if found is None and not isinstance(table, Zipped) and (Path(table).parent / path).is_file():
            found = str(Path(table).parent / path)
        if found is None:
            raise ImmError(
                f"{table}, row {row}, column {columns[0].name!r}: there is no such image. "
                "Paths start at the table's folder. To learn from the other columns, list this one under `ignore`."
            )
        images.append(found)
    return images
