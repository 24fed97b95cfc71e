"""A batch's results file, for its owner alone."""

import logging

import gradio as gr
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import FileResponse

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.ui.web.site import Site

log = logging.getLogger(__name__)


def download_address(study_id: str) -> str:
    return f"tokenpace/batches/{study_id}"


def add_download_route(app: FastAPI, site: Site) -> None:
    @app.get("/" + download_address("{study_id}"), include_in_schema=False)
    def download(study_id: str, request: Request) -> FileResponse:
        if site.public and not request.state.caller.owner:
            raise HTTPException(403, "This browser keeps no cookie, so the server cannot tell whose batch this is.")
        studies = site.engine_for(gr.Request(request)).studies
        try:
            status, path = studies.status(study_id), studies.kept_file(study_id, "output")
        except TokenpaceError as error:
            log.info("A batch's results cannot be sent", exc_info=True)
            raise HTTPException(404, str(error)) from None
        if path is None:
            raise HTTPException(404, "This batch has no results file on this server.")
        if not status.ended:
            raise HTTPException(409, "This batch is still running. Wait for it to end, or stop it.")
        return FileResponse(path, filename=path.name, headers={"Cache-Control": "no-store"})
