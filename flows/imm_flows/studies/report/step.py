"""The step that writes a study's page and tables."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import ClassVar

import pandas as pd
from mlflow.entities import Run

from imm_flows.pages import page, panels
from imm_flows.spreadsheets import write_csv
from imm_flows.steps.step import Step, Values
from imm_flows.steps.work import Work
from imm_flows.store.records import Ref, json_digest
from imm_flows.studies import comparison, frames
from imm_flows.studies.report import description, figures, glossary, latex, sections

PAGE, CSV, LATEX = "report.html", "results.csv", "results.tex"


class Report(Step):
    kind: ClassVar[str] = "report"

    study: str
    results: tuple[Ref, ...]
    analyses: dict[str, dict[str, Ref]]
    reasons: dict[str, str]
    """Why a kind of analysis is missing."""

    def code(self) -> tuple[str, ...]:
        modules = (description, figures, glossary, latex, sections, comparison, frames, page, panels)
        return (__name__, *(module.__name__ for module in modules))

    def key(self) -> str:
        return json_digest([super().key(), [ref.run_id for ref in self.results], page.TEMPLATE])

    def params(self) -> dict[str, object]:
        return {"study": self.study}

    def compute(self, work: Work) -> Values:
        run_ids, folder = [ref.run_id for ref in self.results], work.run.folder
        frame = frames.results_frame(work.store, self.study, run_ids)
        runs = sorted(work.store.runs(self.study, run_ids), key=lambda run: run.info.start_time)
        headline = frames.headline(frame)
        write_csv(frame, folder / CSV)
        (folder / LATEX).write_text(latex.latex_table(frames.summary(frame), f"{self.study}: {headline}"), "utf-8")
        models = " and ".join(dict.fromkeys(run.data.params["settings.model"] for run in runs))
        made = datetime.fromtimestamp(runs[-1].info.start_time / 1000, UTC)
        lead = f"This study of the model {models} was computed on {made:%Y-%m-%d at %H:%M} UTC: {headline}."
        downloads = {name: (folder / name).read_bytes() for name in (CSV, LATEX)}
        (folder / PAGE).write_text(page.render(self.study, lead, self._chapters(work, frame, runs), downloads), "utf-8")
        return {}

    def _chapters(self, work: Work, frame: pd.DataFrame, runs: Sequence[Run]) -> Iterator[page.Chapter]:
        results = [work.record(ref) for ref in self.results]
        found = {
            kind: {title: work.record(ref).values for title, ref in refs.items()}
            for kind, refs in self.analyses.items()
        }
        yield sections.results(frame)
        yield from description.methods(frame)
        yield sections.differences(frame)
        yield from sections.curves(work.store, results)
        yield from sections.explanations(frame, found, self.reasons)
        yield description.tasks(results[0].step)
        yield description.settings(runs)
