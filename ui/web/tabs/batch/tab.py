"""The Batch tab."""

import shutil
import time
import uuid
from collections import deque
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import InputError, StorageError, TokenpaceError
from tokenpace.engine.core.events import Progress
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import format_seconds, format_size
from tokenpace.engine.hosting.visitor import Visitor
from tokenpace.engine.studies.batch.records import BatchRecord
from tokenpace.engine.studies.batch.runner import BatchResult, BatchRunner
from tokenpace.engine.studies.batch.spec import DEFAULT_BATCH_SIZE, DEFAULT_BATCH_TOKENS, Batch
from tokenpace.ui.web.plots.concurrency import concurrency_figure
from tokenpace.ui.web.recent import Recent
from tokenpace.ui.web.site import Cancellations, Site, caller_of
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.offer_picker import target_picker
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.web.widgets.prompt_controls import PromptControls
from tokenpace.ui.web.widgets.sampling_controls import SamplingControls
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording import remote as remote_wording

SHOWN_RECORDS = 100
SHOWN_CHARACTERS = 600
_COLUMNS = ("No.", "Prompt", "Text", "Tokens", "Ending", "Time", "Message")
Updates = dict[Any, Any]


class BatchTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site = site
        self._running = Cancellations()
        self._last_batch = gr.State()
        self._latest = Recent[tuple[Batch, BatchResult]](lambda last: False, lambda last: self._discard(last[0]))
        upload = format_size(site.hosting.limits.upload_bytes) if site.public else "200 MB"
        limit = f". Up to {site.hosting.limits.batch_replies:,} results in all" if site.public else ""
        opened = [tab.select]
        with gr.Row():
            with gr.Column(scale=5, min_width=320, elem_classes="tp-main"):
                self._picker = target_picker(site, opened)
                with gr.Row(equal_height=True):
                    self._prompts = gr.Textbox(
                        label="Prompts",
                        info=f"One on each line. With none, the model samples from no prompt{limit}",
                        lines=6,
                        max_lines=6,
                        scale=2,
                    )
                    self._file = gr.File(
                        label=f"Or a text, JSONL or CSV file, up to {upload}", min_width=260, height=190
                    )
                with gr.Row():
                    self._start = gr.Button("Run batch", variant="primary")
                    self._stop = gr.Button("Stop batch", variant="stop", visible=False)
                    self._resume = gr.Button("Resume", visible=False)
                self._status = markup.panel(elem_id="tp-batch-status")
                self._curve = gr.Plot(label="Throughput against latency", visible=False, elem_id="tp-batch-curve")
                self._download = gr.File(label="Results", visible=False, interactive=False)
            with gr.Column(scale=2, min_width=320):
                self._chat = gr.Checkbox(
                    label="Apply the chat template", info="Otherwise prompts are continued as raw text"
                )
                with gr.Row():
                    self._size = gr.Textbox(
                        label="Batch size",
                        info="Decoded together",
                        placeholder=str(DEFAULT_BATCH_SIZE),
                        max_lines=1,
                        min_width=120,
                    )
                    self._samples = gr.Textbox(
                        label="Samples",
                        info="Results per prompt",
                        placeholder="1, or 10 with none",
                        max_lines=1,
                        min_width=120,
                    )
                    self._column = gr.Textbox(
                        label="CSV column", info="Holds the prompts", placeholder="prompt", max_lines=1, min_width=120
                    )
                    self._format = gr.Dropdown(
                        ["jsonl", "csv"], label="Results as", info="The file's format", filterable=False, min_width=120
                    )
                self._concurrency = gr.Textbox(
                    label="Concurrency",
                    info="Requests at once on a remote target. Several, such as 1, 2, 4, share out the prompts",
                    placeholder="the batch size",
                    max_lines=1,
                    visible=not site.public and bool(site.engine.router.endpoints),
                )
                with gr.Accordion("Prompt", open=False):
                    self._prompting = PromptControls(site, opened)
                with gr.Accordion("Sampling", open=False):
                    self._sampling = SamplingControls(site, opened, DEFAULT_BATCH_TOKENS)
        self._table = markup.panel(elem_id="tp-batch-results")

        inputs = {self._prompts, self._file, self._chat, self._size, self._samples, self._column, self._format}
        inputs |= {self._concurrency, *self._picker.inputs, *self._prompting.inputs, *self._sampling.inputs}
        outputs = [self._status, self._table, self._download, self._start, self._stop, self._resume, self._last_batch]
        outputs.append(self._curve)
        self._start.click(self._run_new, inputs, outputs, **QUIET)
        self._resume.click(self._run_rest, self._last_batch, outputs, **QUIET)
        tab.select(self._recall, self._last_batch, outputs, **QUIET)
        self._stop.click(self._running.cancel, **QUIET)
        page.unload(self._running.cancel)

    def _read(self, values: Values) -> Batch:
        def typed(box: gr.Textbox) -> str | None:
            return (values[box] or "").strip() or None

        lines = [line.strip() for line in (values[self._prompts] or "").split("\n") if line.strip()]
        file = values[self._file]
        if file and lines:
            raise InputError("There are typed prompts and a file. Clear one of them.")
        root = self._site.scratch if self._site.public else self._site.home
        folder = root / "batches" / f"{datetime.now():%Y-%m-%d-%H%M%S}-{uuid.uuid4().hex[:12]}"
        batch = Batch(
            target=self._picker.read(values),
            prompts=lines or None,
            file=file,
            column=typed(self._column),
            output=folder
            / f"{Path(file).name if file else 'prompts' if lines else 'samples'}.output.{values[self._format]}",
            resume=True,  # the folder is new, so the first run starts from nothing
            batch_size=typed(self._size) or DEFAULT_BATCH_SIZE,
            concurrency=typed(self._concurrency),
            samples=typed(self._samples),
            chat=values[self._chat],
            settings=self._sampling.read(values),
            **self._prompting.read(values),
        )
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            raise StorageError(f"Cannot write {folder}: {error.strerror}. Check the disk and the folder.") from None
        return batch

    def _owner(self, visitor: gr.Request) -> str:
        """In private, a batch can be taken up in any browser."""
        return caller_of(visitor).owner if self._site.public else ""

    def _discard(self, batch: Batch) -> None:
        """A public server keeps only each visitor's last results."""
        if self._site.public and batch.output:
            shutil.rmtree(batch.output.parent, ignore_errors=True)

    def _run_new(self, values: Values, visitor: gr.Request) -> Iterator[Updates]:
        try:
            batch = self._read(values)
        except TokenpaceError as error:
            yield {self._status: markup.error(self._site.hide(error))}
        else:
            yield from self._run_rest(batch, visitor)

    def _run_rest(self, batch: Batch | None, visitor: gr.Request) -> Iterator[Updates]:
        yield {self._status: markup.progress("Reading the prompts")}
        try:
            if batch is None:
                raise InputError("That batch is gone, as Tokenpace was restarted. Run it again.")
            engine = self._site.engine_for(visitor)
            runner = engine.batch_runner(batch) if isinstance(engine, Visitor) else BatchRunner(engine, batch)
        except TokenpaceError as error:
            if batch and batch.output and not batch.output.exists():
                self._discard(batch)
            yield {self._status: markup.error(self._site.hide(error))}
            return
        result, problem, drawn_at = runner.result, "", 0.0
        owner = self._owner(visitor)
        if (earlier := self._latest.get(owner)) and earlier[0].output != batch.output:
            self._discard(earlier[0])
        self._latest.put(owner, (batch, result))
        remote = Target.parse(batch.target).remote
        records: deque[BatchRecord] = deque(maxlen=SHOWN_RECORDS)
        try:
            with self._running.of(visitor, runner.cancel):
                yield {
                    self._status: markup.progress("Starting"),
                    self._table: "",
                    self._download: gr.update(visible=False),
                    self._curve: gr.update(visible=False),
                    self._last_batch: batch,
                } | self._buttons(True, False)
                for event in runner:
                    if isinstance(event, Progress):
                        yield {self._status: markup.progress(event.message, event.fraction)}
                        continue
                    records.append(event)
                    if (result.done % batch.batch_size == 0 and not remote) or time.monotonic() - drawn_at > 0.5:
                        drawn_at = time.monotonic()
                        status = markup.progress(wording.batch_summary(result), result.done / result.total)
                        yield {self._status: status, self._table: _render(records, result.done)}
        except TokenpaceError as error:
            problem = markup.error(self._site.hide(error))
        yield self._outcome(batch, result, problem) | {self._table: _render(records, result.done)}

    def _recall(self, own: Batch | None, visitor: gr.Request) -> Updates:
        """After a reload, which stops a batch, the page offers its results and Resume."""
        if own or (latest := self._latest.get(self._owner(visitor))) is None:
            return gr.skip()
        return self._outcome(*latest, "") | {self._last_batch: latest[0]}

    def _outcome(self, batch: Batch, result: BatchResult, problem: str) -> Updates:
        unfinished = result.done < result.total
        summary = markup.note(f"{'Stopped' if unfinished else 'Finished'}: {wording.batch_summary(result)}")
        updates = self._buttons(False, unfinished)
        if result.done and result.output and result.output.exists():
            summary += "" if self._site.public else markup.note(f"Kept in {result.output}")
            # Gradio serves files only from the temporary folder, and should not be given the data folder.
            copy = shutil.copy(result.output, self._site.folder_for_download())
            updates[self._download] = gr.update(value=copy, visible=True)
        if points := result.by_concurrency:
            summary += markup.table(remote_wording.CONCURRENCY_COLUMNS, map(remote_wording.concurrency_row, points))
            summary += markup.note(remote_wording.CONCURRENCY_KEY)
        if len(points) > 1:
            figure = concurrency_figure({batch.target: points}, self._site.palette)
            updates[self._curve] = gr.update(value=figure, visible=True)
        return updates | {self._status: problem + summary + markup.warnings(result.warnings)}

    def _buttons(self, running: bool, resumable: bool) -> Updates:
        shown = {self._start: not running, self._stop: running, self._resume: resumable}
        return {button: gr.update(visible=visible) for button, visible in shown.items()}


def _render(records: deque[BatchRecord], done: int) -> str:
    def clip(text: str) -> str:
        return text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "…"

    rows = [
        [
            record.index + 1,
            clip(record.context),
            clip(record.text),
            record.length,
            wording.ENDINGS[record.run.finish_reason] if record.run else "refused",
            format_seconds(record.duration_seconds),
            record.message or "",
        ]
        for record in records
    ]
    more = markup.note(f"The last {len(rows)} results. The file has all {done:,}.") if done > len(rows) else ""
    return more + markup.table(_COLUMNS, rows, "tp-wrap") if rows else ""
