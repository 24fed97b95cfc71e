"""The Evaluate tab's main job: which model, prompt and precision does the user's own task."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr
from pydantic import TypeAdapter

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.studies.evaluate.results import EvalReport
from tokenpace.engine.studies.evaluate.spec import EvalRequest
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.evaluate_document import to_html
from tokenpace.ui.report.evaluate_plot import plot
from tokenpace.ui.report.evaluate_tables import notes, sections
from tokenpace.ui.web.tabs.evaluate import task_form
from tokenpace.ui.web.tabs.evaluate.grid import render_cell, render_grid
from tokenpace.ui.web.tabs.evaluate.part import Part, download_buttons
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, Markup
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.web.widgets.studies import Updates

_DOWNLOADS = {"html": "Download the report", "json": "Results as JSON"}


class TaskPart(Part):
    title, kind, start_label = "Your task", "evaluate", "Evaluate"
    labels = task_form.LABELS
    empty = (
        "Which model does your task?",
        "Type a few cases with their right answers, or bring a file of them. Each model answers them all, and you see "
        "how many it gets right, how fast, and in how much memory. With no cases at hand, try the built-in tasks.",
    )

    def _lay_out_form(self) -> None:
        self._fields = task_form.TaskForm(self._site, self._opened)
        self._form, self._unstored = self._fields.inputs, self._fields.file.inputs

    def _lay_out_result(self) -> list[Any]:
        self._grid = markup.panel(elem_id="tp-grid")
        self._cell = markup.panel(elem_id="tp-cell")
        self._more = markup.panel(elem_id="tp-evaluate-more")
        self._grid.action(self._browse, self.view.current, [self._grid, self._cell], **FOLLOW_UP)
        self._cell.action(None, None, self._cell, js="() => ''", **FOLLOW_UP)
        return [self._grid, self._cell, self._more]

    def _read(self, values: Values, visitor: gr.Request) -> EvalRequest:
        return self._fields.read(values, self.view.study(values, visitor), visitor)

    def _about_form(self, study: Study[Any] | None, visitor: gr.Request) -> Updates:
        return self._fields.file.show(study, visitor)

    def _so_far(self, result: EvalReport) -> str:
        overview = sections(result, self._site.palette)[0]
        return self._table(replace(overview, lines=[]), self._targets(result))

    def _draw(self, study: Study[EvalReport], visitor: gr.Request) -> Updates:
        report, palette = self._latest(study), self._site.palette
        targets = self._targets(report)
        overview, *others = sections(report, palette)
        result = self._verdict(report.reason) + download_buttons(_DOWNLOADS) + plot(report, palette)
        result += self._table(overview, targets) + markup.warnings(notes(report, palette), self.labels)
        cards = "".join(markup.card(self._table(section, targets), section.title) for section in others)
        return {
            self._result: result,
            self._grid: render_grid(study, self._headings(report)),
            self._more: f'<div class="tp-cards">{cards}{_prompts_card(report)}</div>',
        }

    def _browse(self, study_id: str, visitor: gr.Request, event: gr.EventData) -> Updates:
        try:
            study = self.view.study(study_id, visitor)
            headings = self._headings(self._latest(study))
            if study and event.action == "page":
                return {self._grid: render_grid(study, headings, str(event.shown), _number(event.page))}
            item = study.items.get(_number(event.row), _number(event.column)) if study else None
            return {self._cell: render_cell(item, headings[item.column]) if item else ""}
        except TokenpaceError as error:
            return {self._grid: self.view.refusal(error)[self.view.problem]}

    def _write(self, study: Study[EvalReport], what: str, folder: Path) -> Path:
        report = self._latest(study).with_cases(study.items)
        if what == "json":
            (path := folder / "evaluation.json").write_bytes(TypeAdapter(EvalReport).dump_json(report, indent=2))
        else:
            path = folder / "evaluation.html"
            path.write_text(to_html(report, self._site.palette), encoding="utf-8", errors="replace")
        return path

    def _targets(self, report: EvalReport) -> dict[str, str]:
        return dict(zip(report.row_names(self._site.palette), (row.target for row in report.rows), strict=True))

    def _headings(self, report: EvalReport) -> list[Markup]:
        return list(map(self._named, report.row_names(self._site.palette), (row.target for row in report.rows)))


def _number(text: object) -> int:
    return int(text) if isinstance(text, str) and text.isdecimal() and len(text) < 10 else 0


def _prompts_card(report: EvalReport) -> str:
    texts = {"System prompt": report.system} | {
        f"Prompt {row.variant_name}".strip(): row.variant for row in report.rows
    }
    shown = "".join(f"<h3>{name}</h3><pre>{markup.join(text)}</pre>" for name, text in texts.items() if text)
    return markup.card(shown, "Prompts") if shown else ""
