"""The Batch tab."""

import logging
import shutil
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.studies.batch.results import BatchResult
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.gradio_compat.routes import is_cached
from tokenpace.ui.web.plots.concurrency import concurrency_figure
from tokenpace.ui.web.plots.runs import as_plot
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.batch import view
from tokenpace.ui.web.tabs.batch.form import LABELS, BatchForm
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import address_of
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, QUIET
from tokenpace.ui.web.widgets.studies import StudyView

log = logging.getLogger(__name__)

OTHER_BATCHES = 5
REDRAW_EVERY_S = 3
_BRING_INTO_VIEW = "() => document.getElementById('tp-batch-main').scrollIntoView({ block: 'nearest' })"


class BatchTab:
    def __init__(self, site: Site, page: gr.Blocks, tab: gr.Tab) -> None:
        self._site = site
        with gr.Row():
            with gr.Column(scale=2, min_width=300, elem_classes="tp-side"):
                form = BatchForm(site, [tab.select])
                # A reload keeps text, and this text leads back to the upload.
                upload = gr.Textbox(label="Upload", container=False, elem_classes="tp-hidden")
            with gr.Column(scale=5, min_width=320, elem_classes="tp-main", elem_id="tp-batch-main"):
                self._view = StudyView(site, tab, ("batch",), LABELS, "tp-batch-status")
                self._summary = markup.panel(view.EMPTY, elem_id="tp-batch-summary")
                self._curve = gr.Plot(label="Throughput against latency", visible=False, elem_id="tp-batch-curve")
                self._rows = markup.panel(elem_id="tp-batch-results")
                self._others = markup.panel(elem_id="tp-batch-others")

        outputs = [self._summary, self._curve, self._rows, self._others]
        self._view.connect(form.inputs, outputs, self._show, redraw=_milestone)
        started = self._view.start_on([form.start.click], lambda values, visitor: form.read(values), keep_files=True)
        started.then(None, js=_BRING_INTO_VIEW, **QUIET)
        self._view.ended.then(form.picker.explain, form.picker.inputs, form.picker.note, **FOLLOW_UP)
        self._rows.action(self._turn_page, self._view.current, self._rows, **FOLLOW_UP)
        form.file.change(None, form.file, upload, js="(file) => file?.path ?? ''", **FOLLOW_UP)
        address_of(tab).opened(self._file_to_show, upload, form.file, **FOLLOW_UP)

    def _show(self, study: Study[BatchResult] | None, visitor: gr.Request) -> dict[Any, Any]:
        recent = self._site.engine_for(visitor).studies.list(["batch"], limit=OTHER_BATCHES + 1)
        others = [status for status in recent if not study or status.id != study.id][:OTHER_BATCHES]
        palette = self._site.palette
        points = study.latest.by_concurrency if study and study.latest else []
        figure = as_plot(concurrency_figure(study.request.target, points, palette)) if study and points[1:] else None
        return {
            self._summary: view.summary(study) if study else view.EMPTY,
            self._curve: gr.update(value=figure, visible=figure is not None),
            self._rows: view.rows(study) if study else "",
            self._others: view.others(others),
        }

    def _turn_page(self, study_id: str, visitor: gr.Request, event: gr.EventData) -> str:
        try:
            study = self._view.study(study_id, visitor)
            offset = int(event.offset) if str(event.offset).isdecimal() and len(event.offset) < 10 else 0
            return view.rows(study, offset, event.only == "failed") if study else ""
        except TokenpaceError as error:
            log.info("A batch's rows cannot be read", exc_info=True)
            return markup.error(error)

    def _file_to_show(self, upload: str, visitor: gr.Request, event: gr.EventData) -> Any:
        """After a reload, the upload that the form had; or else the input of the batch that is being opened."""
        if event.reloaded and (not upload or is_cached(upload)):
            return upload or gr.skip()
        studies = self._site.engine_for(visitor).studies
        try:
            opened = event.item or next((status.id for status in studies.list(["batch"], limit=1)), None)
            if opened is None:
                return upload if is_cached(upload) else gr.skip()
            kept = studies.kept_file(str(opened), "file")
            # Gradio serves files only from the temporary folder, and should not be given the data folder.
            return kept and str(shutil.copy(kept, self._site.folder_for_download()))
        except (TokenpaceError, OSError):
            log.info("A batch's input cannot be put back in the form", exc_info=True)
            return None


def _milestone(study: Study[BatchResult]) -> tuple[int, float]:
    """Drawing takes the model's processor, so the first rows are drawn as they come and later ones now and then."""
    result = study.latest
    return (result.done.bit_length(), result.duration_seconds // REDRAW_EVERY_S) if result else (0, 0)
