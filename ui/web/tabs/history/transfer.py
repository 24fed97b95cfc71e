"""Export, import and deletion in the History tab."""

import logging
from datetime import date
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.units import count
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.history.filters import LABELS, FilterControls
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, QUIET
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.wording import history as phrases

log = logging.getLogger(__name__)
_HELP = "Export and Delete take {whose} runs that match the filters. An export holds their prompts and replies."
_IMPORT_HELP = " Import skips the runs that are here already."


class TransferControls:
    def __init__(self, site: Site, filters: FilterControls) -> None:
        self._site, self._filters = site, filters
        gr.HTML(
            markup.note(_HELP.format(whose="your own") if site.public else _HELP.format(whose="the") + _IMPORT_HELP)
        )
        with gr.Row():
            export = gr.Button("Export runs", size="md")
            if not site.public:
                upload = gr.UploadButton("Import runs", size="md", file_count="multiple", elem_id="tp-import")
            delete = gr.Button("Delete runs…", size="md")
        status = markup.panel(elem_id="tp-transfer")
        download = gr.File(label="Exported runs", visible=False, interactive=False)
        doomed = gr.State()  # the very runs that the question counted, whatever has run or been chosen since
        inputs = set(filters.inputs)
        exporting = export.click(lambda: markup.waiting("Exporting"), None, status, **QUIET)
        exporting.then(self._export, inputs, [status, download], **FOLLOW_UP)
        delete.click(self._ask, inputs, [status, doomed], **QUIET)
        self.changes = [status.action(self._answer, doomed, [status, doomed], **QUIET)]
        if not site.public:
            importing = upload.upload(lambda: markup.waiting("Importing"), None, status, **QUIET)
            self.changes.append(importing.then(self._import, upload, status, **FOLLOW_UP))

    def _export(self, values: Values, visitor: gr.Request) -> tuple[str, Any]:
        path = self._site.folder_for_download() / f"tokenpace-history-{date.today()}.jsonl"
        history = self._site.engine_for(visitor).history
        try:
            written = history.export(path, **self._filters.read(values))
        except TokenpaceError as error:
            log.info("Runs could not be exported", exc_info=True)
            return markup.error(error, LABELS), gr.update(visible=False)
        return markup.note(f"Exported {count(written, 'run')}."), gr.update(value=str(path), visible=True)

    def _import(self, files: list[str]) -> str:
        try:
            return markup.note(phrases.import_summary(self._site.engine.history.merge(*files or ())))
        except TokenpaceError as error:
            log.info("Runs could not be imported", exc_info=True)
            return markup.error(error, LABELS)

    def _ask(self, values: Values, visitor: gr.Request) -> tuple[str, list[str]]:
        try:
            ids = self._site.engine_for(visitor).history.ids(**self._filters.read(values))
        except TokenpaceError as error:
            log.info("Runs could not be counted", exc_info=True)
            return markup.error(error, LABELS), []
        if not ids:
            return markup.note("No run matches, so there is nothing to delete."), []
        whole = "your" if self._site.public else "the"
        scope = self._filters.describe(values) or f"No filter is set, so this is {whole} whole history."
        answers = markup.button(f"Delete {count(len(ids), 'run')}", "delete") + markup.button("Keep them", "keep")
        question = markup.warnings([f"{phrases.deletion_question(len(ids))} {scope}"])
        return f'{question}<div class="tp-actions">{answers}</div>', ids

    def _answer(self, ids: list[str] | None, visitor: gr.Request, event: gr.EventData) -> tuple[str, list[str]]:
        try:
            deleted = self._site.engine_for(visitor).history.delete(ids or ()) if event.action == "delete" else 0
        except TokenpaceError as error:
            log.info("Runs could not be deleted", exc_info=True)
            return markup.error(error, LABELS), []
        return markup.note(f"Deleted {count(deleted, 'run')}." if deleted else "Nothing was deleted."), []
