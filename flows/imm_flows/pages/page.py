"""A page of chapters. Every name on it is plain text, and it loads nothing from anywhere."""

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files

import pandas as pd
from jinja2 import Environment
from matplotlib.figure import Figure

from imm_flows.pages.panels import house_style, png

TEMPLATE = (files(__package__) / "page.html").read_text("utf-8")
MOST_NAMED = 12


@dataclass(frozen=True)
class Chapter:
    title: str
    text: str
    table: pd.DataFrame | None = None
    terms: Mapping[str, object] = field(default_factory=dict)
    """Names with their meanings or values."""
    panels: Mapping[str, Figure] = field(default_factory=dict)
    """Figures by caption. Each is an image of its own, so that they wrap in a narrow window."""
    left_out: Sequence[str] = ()
    """What the chapter does not show, and why. Empty texts are skipped."""


def render(title: str, lead: str, chapters: Iterable[Chapter], downloads: Mapping[str, bytes]) -> str:
    """Pass the chapters as a generator, so that their figures are drawn in the page's style."""
    template = Environment(autoescape=True).from_string(TEMPLATE)
    with house_style():
        return template.render(
            title=title,
            lead=lead,
            chapters=chapters,
            downloads={name: b64encode(content).decode() for name, content in downloads.items()},
            encode=lambda figure: b64encode(png(figure)).decode(),
        )


def omitted(names: Iterable[str], reason: str) -> str:
    """Name what is left out for one reason. The text is empty if nothing is."""
    names = list(names)
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return f"{'; '.join(names[:MOST_NAMED])}{more}, because {reason}" if names else ""
