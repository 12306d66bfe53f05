"""The step that writes a study's page and tables."""

from base64 import b64encode
from importlib.resources import files
from typing import ClassVar

from jinja2 import Environment

from imm_flows.steps.step import Step, Values
from imm_flows.steps.work import Work
from imm_flows.store.records import Ref, json_digest
from imm_flows.studies import comparison, frames
from imm_flows.studies.report import figures, latex, sections

PAGE, CSV, LATEX = "report.html", "results.csv", "results.tex"
_TEMPLATE = (files("imm_flows.studies.report") / "page.html").read_text("utf-8")


class Report(Step):
    kind: ClassVar[str] = "report"

    study: str
    results: tuple[Ref, ...]
    analyses: dict[str, dict[str, Ref]]
    reasons: dict[str, str]
    """Why a kind of analysis is missing."""

    def code(self) -> tuple[str, ...]:
        return (__name__, *(module.__name__ for module in (figures, latex, sections, comparison, frames)))

    def key(self) -> str:
        return json_digest([super().key(), [ref.run_id for ref in self.results], _TEMPLATE])

    def params(self) -> dict[str, object]:
        return {"study": self.study}

    def compute(self, work: Work) -> Values:
        frame = frames.results_frame(work.store, self.study, [ref.run_id for ref in self.results])
        subtitle = frames.headline(frame)
        folder = work.run.folder
        frames.write_csv(frame, folder / CSV)
        (folder / LATEX).write_text(latex.latex_table(frames.summary(frame), f"{self.study}: {subtitle}"), "utf-8")
        found = {
            kind: {title: work.record(ref).values for title, ref in refs.items()}
            for kind, refs in self.analyses.items()
        }
        with figures.house_style():
            page = (
                Environment(autoescape=True)
                .from_string(_TEMPLATE)
                .render(
                    study=self.study,
                    subtitle=subtitle,
                    downloads={name: b64encode((folder / name).read_bytes()).decode() for name in (CSV, LATEX)},
                    sections=[
                        *sections.tables(frame),
                        *sections.curves(work.store, [work.record(ref) for ref in self.results]),
                        *sections.explanations(found, self.reasons),
                    ],
                    encode=lambda figure: b64encode(figures.png(figure)).decode(),
                )
            )
        (folder / PAGE).write_text(page, "utf-8")
        return {}
