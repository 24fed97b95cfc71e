"""Export, import and deletion in the History tab."""

import json
import logging
import shutil
import tempfile
from datetime import date
from pathlib import Path
from urllib.parse import urlencode

import gradio as gr
import htpy as h
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.units import count
from tokenpace.ui.web.site import Site, Values
from tokenpace.ui.web.tabs.history.filters import LABELS, FilterControls
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, QUIET
from tokenpace.ui.wording import history as phrases

log = logging.getLogger(__name__)
_HELP = "Export and Delete take {whose} runs that match the filters. An export holds their prompts and replies."
_IMPORT_HELP = " Import skips the runs that are here already."
_EXPORT = "tokenpace/history.jsonl"


def add_export_route(app: FastAPI, site: Site) -> None:
    """An export is written when it is downloaded, so it holds the caller's own runs and none that were deleted."""

    @app.get(f"/{_EXPORT}", include_in_schema=False)
    def export(filters: str, request: Request) -> FileResponse:
        if site.public and not request.state.caller.owner:
            raise HTTPException(403, "This browser keeps no cookie, so the server cannot tell which runs are yours.")
        folder = tempfile.mkdtemp(dir=site.scratch)
        path = Path(folder, f"tokenpace-history-{date.today()}.jsonl")
        try:
            site.engine_for(gr.Request(request)).history.export(path, **json.loads(filters))
        except (TokenpaceError, ValueError, TypeError) as error:
            log.info("Runs could not be exported", exc_info=True)
            shutil.rmtree(folder)
            raise HTTPException(400, str(error)) from None
        remove = BackgroundTask(shutil.rmtree, folder)
        return FileResponse(path, filename=path.name, headers={"Cache-Control": "no-store"}, background=remove)


class TransferControls:
    def __init__(self, site: Site, filters: FilterControls) -> None:
        self._site, self._filters = site, filters
        markup.panel(
            markup.note(_HELP.format(whose="your own") if site.public else _HELP.format(whose="the") + _IMPORT_HELP)
        )
        with gr.Row():
            export = gr.Button("Export runs", size="md")
            if not site.public:
                upload = gr.UploadButton("Import runs", size="md", file_count="multiple", elem_id="tp-import")
            delete = gr.Button("Delete runs…", size="md")
        self.status = status = markup.panel(elem_id="tp-transfer")
        counted = gr.State()  # the very runs that the question counted, whatever has run or been chosen since
        inputs = set(filters.inputs)
        export.click(self._offer_export, inputs, status, **QUIET)
        delete.click(self._ask, inputs, [status, counted], **QUIET)
        self.changes = [status.action(self._answer, counted, [status, counted], **QUIET)]
        if not site.public:
            importing = upload.upload(lambda: markup.waiting("Importing"), None, status, **QUIET)
            self.changes.append(importing.then(self._import, upload, status, **FOLLOW_UP))

    def _offer_export(self, values: Values, visitor: gr.Request) -> str:
        try:
            filters = self._filters.read(values)
            runs = self._site.engine_for(visitor).history.count(**filters)
        except TokenpaceError as error:
            log.info("Runs could not be counted", exc_info=True)
            return markup.error(error, LABELS)
        if not runs:
            return markup.note("No run matches, so there is nothing to export.")
        address = f"{_EXPORT}?{urlencode({'filters': json.dumps(filters, default=str)})}"
        return markup.actions(h.a(".tp-action", href=address, download=True)[f"Download {count(runs, 'run')}"])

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
        answers = markup.button(f"Delete {count(len(ids), 'run')}", "delete"), markup.button("Keep them", "keep")
        return markup.warnings([f"{phrases.deletion_question(len(ids))} {scope}"]) + markup.actions(answers), ids

    def _answer(self, ids: list[str] | None, visitor: gr.Request, event: gr.EventData) -> tuple[str, list[str]]:
        try:
            deleted = self._site.engine_for(visitor).history.delete(ids or ()) if event.action == "delete" else 0
        except TokenpaceError as error:
            log.info("Runs could not be deleted", exc_info=True)
            return markup.error(error, LABELS), []
        return markup.note(f"Deleted {count(deleted, 'run')}." if deleted else "Nothing was deleted."), []
