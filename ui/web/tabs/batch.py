"""The Batch tab."""

from collections.abc import Mapping
from typing import Any, ClassVar

import gradio as gr
import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS
from tokenpace.engine.core.units import format_seconds, format_size
from tokenpace.engine.history.study_items import StudyItem
from tokenpace.engine.studies.batch.records import DEFAULT_BATCH_SIZE, UNCONDITIONAL_SAMPLES, Batch
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.batch import STATES
from tokenpace.ui.report.model import Report
from tokenpace.ui.web.downloads import BATCH_OUTPUT
from tokenpace.ui.web.site import Site, Updates, Values
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import FOLLOW_UP
from tokenpace.ui.web.widgets.picker import target_picker
from tokenpace.ui.web.widgets.prompt_controls import PromptControls
from tokenpace.ui.web.widgets.sampling_controls import SamplingControls
from tokenpace.ui.web.widgets.studies import Pager, study_link
from tokenpace.ui.web.widgets.study_fields import Boxes, OwnPrompts
from tokenpace.ui.web.widgets.study_page import StudyPage, download
from tokenpace.ui.wording.common import ENDINGS
from tokenpace.ui.wording.problems import in_page_words
from tokenpace.ui.wording.typed import read_typed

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
    labels: ClassVar[Mapping[str, str]] = {
        "prompts": "Prompts",
        "column": "Prompt column",
        "prompt_template": "Ask each as",
        "chat": "Apply the chat template",
        "raw": "Apply the chat template",
        "samples": "Replies to each prompt",
        "batch_size": "Batch size",
        "concurrency": "Requests at once",
        "output": "Results as",
    }
    downloads: ClassVar[Mapping[str, str]] = {}

    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        super().__init__(site, tab)
        self.view.ended.then(self._picker.explain, self._picker.inputs, self._picker.note, **FOLLOW_UP)

    def _lay_out_form(self) -> None:
        site, opened, labels, limits = self._site, self._opened, self.labels, self._site.hosting.limits
        self._picker = target_picker(site, opened)
        limit = f". Up to {limits.batch_replies:,} results, and a file of {format_size(limits.upload_bytes)}"
        self._prompts = OwnPrompts(site, labels, "One on each line" + limit * site.public)
        self._template = gr.Textbox(
            label=labels["prompt_template"],
            info="Optional. {{text}} is the line, or name a column of the file",
            placeholder="Label this ticket: {{text}}",
            lines=2,
        )
        self._format = gr.Dropdown(list(_FORMATS), value="Excel", label=labels["output"], filterable=False)
        with gr.Accordion("Options", open=False):
            about = "Automatic asks a chat model, and lets any other continue the text"
            self._chat = gr.Radio(list(_CHAT), value="Automatic", label=labels["chat"], info=about)
            self._boxes = Boxes(
                labels,
                samples=f"1, or {UNCONDITIONAL_SAMPLES} with no prompt",
                batch_size=str(DEFAULT_BATCH_SIZE),
                concurrency="if remote, such as 1, 2, 4" if not site.public and site.engine.endpoints else None,
            )
            self._unprompted = gr.Checkbox(label=_UNPROMPTED, info="The model starts from nothing")
        with gr.Accordion("System prompt and template", open=False):
            self._prompting = PromptControls(site, opened)
        with gr.Accordion("Sampling", open=False):
            self._sampling = SamplingControls(site, opened, DEFAULT_MAX_TOKENS)
        groups = (self._picker, self._prompts, self._boxes, self._prompting, self._sampling)
        self._form = [control for group in groups for control in group.inputs]
        self._form += [self._template, self._format, self._chat, self._unprompted]
        self._file = self._prompts.file

    def _lay_out_panels(self) -> list[gr.HTML]:
        self._rows, self._others = markup.panel(elem_id="tp-batch-results"), markup.panel(elem_id="tp-batch-others")
        self._rows.action(self._turn_page, self.view.current, self._rows, **FOLLOW_UP)
        return [self._rows, self._others]

    def _read(self, values: Values, visitor: gr.Request) -> Batch:
        own = self._prompts.read(values, self._own_file(values, visitor))
        if values[self._unprompted] and own:
            raise InputError(f"“{_UNPROMPTED}” is ticked in Options. Untick it, or clear the prompts.", field="prompts")
        if not (own or values[self._unprompted]):
            way_out = f"To let the model write freely, tick “{_UNPROMPTED}” in Options."
            raise InputError(f"Type some prompts or choose a file. {way_out}", field="prompts")
        template = read_typed(prompt_template=values[self._template])
        if template and "prompts" in own:
            own["prompts"] = [{"text": line} for line in own["prompts"]]
        name = own["file"].name.partition(".")[0][:100] if "file" in own else "prompts" if own else "samples"
        chat, shape = _CHAT.get(values[self._chat], "auto"), values[self._format]
        return Batch(
            target=self._picker.read(values),
            output=f"{name or 'prompts'}.results.{_FORMATS.get(shape, 'xlsx')}",
            brief=shape == "CSV",
            chat=chat,
            raw=chat is False,
            settings=self._sampling.read(values),
            **own | template | self._boxes.read(values) | self._prompting.read(values),
        )

    def _milestone(self, study: Study[Any]) -> object:
        """Drawing takes the model's processor, so the first rows are drawn as they come and later ones now and then."""
        result = study.latest
        return (result.done.bit_length(), result.duration_seconds // REDRAW_EVERY_S) if result else (0, 0)

    def _actions(self, study: Study[Any], report: Report, visitor: gr.Request) -> list[h.Node]:
        file = self._site.engine_for(visitor).studies.kept_file(study.id, BATCH_OUTPUT)
        kind = file and ("Excel" if file.suffix == ".xlsx" else file.suffix[1:].upper())
        about = h.span(".tp-note")[study.status.title, " · ", markup.moment(study.status.created_at)]
        output = download(f"Download {kind}", study, BATCH_OUTPUT) if file else None
        return [output, *super()._actions(study, report, visitor), about]

    def _fill_panels(self, study: Study[Any], visitor: gr.Request) -> Updates:
        recent = self._site.engine_for(visitor).studies.list([self.kind], limit=OTHER_BATCHES + 1)
        others = [
            h.li[
                markup.link(status.title, study_link(status)),
                h.small[
                    markup.moment(status.created_at), f" · {STATES.get(status.state, 'Running')}: {status.outcome}"
                ],
            ]
            for status in recent
            if status.id != study.id
        ]
        listed = markup.card(h.ul[others[:OTHER_BATCHES]], "Your other batches") if others else ""
        return {self._rows: self._draw_rows(study), self._others: listed}

    def _turn_page(self, study_id: str, visitor: gr.Request, event: gr.EventData) -> Markup | str:
        try:
            return self._draw_rows(study, event) if (study := self.view.study(study_id, visitor)) else ""
        except TokenpaceError as error:
            return markup.error(error)

    def _draw_rows(self, study: Study[Any], event: gr.EventData | None = None) -> Markup | str:
        failed = {"Only the failed": {"marks": ["failed"]}} if study.latest and study.latest.failed else {}
        pager = Pager(study, {"All rows": {}, **failed}, event)
        cells = [self._cells(item) for (item,) in pager.rows]
        table = markup.table(("No.", "Prompt", "Reply", "Tokens", "Time"), cells, "tp-batch-rows")
        return markup.join(pager.bar, table) if cells else ""

    def _cells(self, item: StudyItem) -> list[object]:
        content = item.content
        notes = [in_page_words(content["message"], self.labels)] if content["message"] else []
        if content["finish_reason"] not in (None, "eos", "error"):
            notes.append(f"Ended: {ENDINGS[content['finish_reason']]}")
        reply = markup.join(content["text"], [h.small(data_mark=item.mark)[note] for note in notes])
        figures = f"{content['length']:,}", format_seconds(content["duration_seconds"])
        return [f"{item.row + 1:,}", content["context"], reply, *figures]
