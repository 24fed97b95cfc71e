"""The Batch tab."""

from collections.abc import Mapping
from typing import Any, ClassVar

import gradio as gr
import htpy as h

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.units import format_seconds, format_size
from tokenpace.engine.history.studies import StudyStatus
from tokenpace.engine.history.study_items import StudyItem
from tokenpace.engine.studies.batch.records import DEFAULT_BATCH_SIZE, UNCONDITIONAL_SAMPLES, Batch
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.batch import STATES
from tokenpace.ui.report.draw import rows_html
from tokenpace.ui.report.model import Report
from tokenpace.ui.web.downloads import BATCH_OUTPUT
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import EVERY, Call, Updates, on
from tokenpace.ui.web.widgets.studies import Pager, StudyPage, download, study_link
from tokenpace.ui.web.widgets.study_form import Fields, StudyForm
from tokenpace.ui.wording.common import ENDINGS
from tokenpace.ui.wording.problems import in_page_words

OTHER_BATCHES = 5
REDRAW_EVERY_S = 3
_CHAT = {"Automatic": "auto", "On": True, "Off": False}
_FORMATS = {"Excel": "xlsx", "CSV": "csv", "CSV with every detail": "csv", "JSONL": "jsonl"}
_UNPROMPTED = "Sample from no prompt"


class BatchTab(StudyPage):
    kind, title, question, start_label = "batch", "Batch", "Run one model over many prompts", "Run batch"
    explanation = (
        "Type prompts, one on each line, or choose a file. The replies appear here, and come back as a spreadsheet "
        "with your own columns."
    )
    downloads: ClassVar[Mapping[str, str]] = {}

    def _lay_out_form(self, form: StudyForm) -> None:
        site, limits = self._site, self._site.hosting.limits
        form.target("target", "Model")
        limit = f". Up to {limits.batch_replies:,} results, and a file of {format_size(limits.upload_bytes)}"
        form.prompts("Prompts", "One on each line" + limit * site.public)
        about, example = "Optional. {{text}} is the line, or name a column of the file", "Label this ticket: {{text}}"
        form.add("prompt_template", gr.Textbox(label="Ask each as", info=about, placeholder=example, lines=2))
        form.add("output", gr.Dropdown(list(_FORMATS), value="Excel", label="Results as", filterable=False))
        with gr.Accordion("Options", open=False):
            about = "Automatic asks a chat model, and lets any other continue the text"
            form.add("chat", gr.Radio(list(_CHAT), value="Automatic", label="Apply the chat template", info=about))
            form.labels["raw"] = form.labels["chat"]
            has_endpoints = not site.public and site.engine.endpoints
            form.boxes(
                samples=("Replies to each prompt", f"1, or {UNCONDITIONAL_SAMPLES} with no prompt"),
                batch_size=("Batch size", str(DEFAULT_BATCH_SIZE)),
                concurrency=("Requests at once", "if remote, such as 1, 2, 4" if has_endpoints else None),
            )
            form.add("unprompted", gr.Checkbox(label=_UNPROMPTED, info="The model starts from nothing"))
        with gr.Accordion("System prompt and template", open=False):
            form.system_prompt_and_template()
        with gr.Accordion("Sampling", open=False):
            form.sampling()

    def _request(self, fields: Fields, call: Call) -> Batch:
        prompted, unprompted = "prompts" in fields or "file" in fields, fields.pop("unprompted")
        if prompted and unprompted:
            raise InputError(f"“{_UNPROMPTED}” is ticked in Options. Untick it, or clear the prompts.", field="prompts")
        if not (prompted or unprompted):
            way_out = f"To let the model write freely, tick “{_UNPROMPTED}” in Options."
            raise InputError(f"Type some prompts or choose a file. {way_out}", field="prompts")
        if "prompt_template" in fields and "prompts" in fields:
            fields["prompts"] = [{"text": line} for line in fields["prompts"]]
        name = fields["file"].name.partition(".")[0][:100] if "file" in fields else "samples" if unprompted else ""
        chat, shape = _CHAT.get(fields.pop("chat"), "auto"), fields.pop("output")
        output = f"{name or 'prompts'}.results.{_FORMATS.get(shape, 'xlsx')}"
        return Batch(output=output, brief=shape == "CSV", chat=chat, raw=chat is False, **fields)

    def _lay_out_panels(self) -> list[gr.HTML]:
        self._rows, self._others = markup.panel(elem_id="tp-batch-results"), markup.panel(elem_id="tp-batch-others")
        on(self._site, self._rows.action, self._turn_page, [self.current], errors=self._rows, mode=EVERY)
        return [self._rows, self._others]

    def _milestone(self, study: Study[Any]) -> object:
        """Returns a value that changes often at first, then every few seconds, since each redraw slows the model."""
        result = study.latest
        return (result.done.bit_length(), result.duration_seconds // REDRAW_EVERY_S) if result else (0, 0)

    def _actions(self, study: Study[Any], report: Report, call: Call) -> list[h.Node]:
        file = call.engine.studies.kept_file(study.id, BATCH_OUTPUT)
        kind = file and ("Excel" if file.suffix == ".xlsx" else file.suffix[1:].upper())
        about = h.span(".tp-note")[study.status.title, " · ", markup.moment(study.status.created_at)]
        output = download(f"Download {kind}", study, BATCH_OUTPUT) if file else None
        return [output, *super()._actions(study, report, call), about]

    def _fill_panels(self, study: Study[Any], call: Call) -> Updates:
        recent = call.engine.studies.list([self.kind], limit=OTHER_BATCHES + 1)
        others = [_other_batch(status) for status in recent if status.id != study.id]
        listed = markup.card(h.ul[others[:OTHER_BATCHES]], "Your other batches") if others else ""
        return {self._rows: self._draw_rows(study), self._others: listed}

    def _turn_page(self, call: Call) -> str:
        return self._draw_rows(study, call.event) if (study := self._study(call)) else ""

    def _draw_rows(self, study: Study[Any], event: gr.EventData | None = None) -> str:
        failed = {"Only the failed": {"marks": ["failed"]}} if study.latest and study.latest.failed else {}
        pager = Pager(study, {"All rows": {}, **failed}, event)
        cells = [self._cells(item) for (item,) in pager.rows]
        table = rows_html(("No.", "Prompt", "Reply", "Tokens", "Time"), cells, "tp-batch-rows")
        return markup.join(pager.bar, table) if cells else ""

    def _cells(self, item: StudyItem) -> list[object]:
        content = item.content
        notes = [in_page_words(content["message"], self._labels)] if content["message"] else []
        if content["finish_reason"] not in (None, "eos", "error"):
            notes.append(f"Ended: {ENDINGS[content['finish_reason']]}")
        reply = markup.join(content["text"], [h.small(data_mark=item.mark)[note] for note in notes])
        figures = f"{content['length']:,}", format_seconds(content["duration_seconds"])
        return [f"{item.row + 1:,}", content["context"], reply, *figures]


def _other_batch(status: StudyStatus) -> h.Node:
    about = h.small[markup.moment(status.created_at), f" · {STATES.get(status.state, 'Running')}: {status.outcome}"]
    return h.li[markup.link(status.title, study_link(status)), about]
