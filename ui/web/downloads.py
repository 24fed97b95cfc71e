"""Sends a study's files and exports of the history to their owner, and to nobody else."""

import json
import logging
import tempfile
import zipfile
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.target import Target
from tokenpace.engine.hosting.limits import Busy
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.files import REPORTS, RUN_SUFFIXES, report_of, save, whole_result
from tokenpace.ui.web.site import Site

log = logging.getLogger(__name__)
BATCH_OUTPUT, CONVERTED_MODEL = "output", "model"
_UNCACHED = {"Cache-Control": "no-store"}
_EXPORT = "tokenpace/history.jsonl"


def download_link(study_id: str, what: str) -> str:
    """`what` is one of the two constants above, or the extension of a format, such as `html`."""
    return f"tokenpace/studies/{study_id}/{what}"


def export_link(filters: dict[str, Any]) -> str:
    return f"{_EXPORT}?{urlencode({'filters': json.dumps(filters, default=str)})}"


def add_download_routes(app: FastAPI, site: Site) -> None:
    def own_folder(request: Request) -> Iterator[Path]:
        """Yields a temporary folder for the download, which is deleted once the response is sent."""
        if site.public and not request.state.caller.owner:
            raise HTTPException(403, "This browser keeps no cookie, so the server cannot tell what is yours.")
        with tempfile.TemporaryDirectory(dir=site.scratch, ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    @app.get("/" + download_link("{study_id}", "{what}"), include_in_schema=False)
    def download(study_id: str, what: str, request: Request, folder: Annotated[Path, Depends(own_folder)]) -> Response:
        try:
            if site.policy:
                site.policy.admission.rate.charge(request.state.caller.client)
            studies = site.engine_for(request.state.caller).studies
            if not (study := studies.open(study_id)).done:
                raise InputError("This is still running. Wait for it to end, or stop it.")
            path = studies.kept_file(study_id, what) if what == BATCH_OUTPUT else _write(site, study, what, folder)
            if path is None:
                raise InputError("This result has no such file on this server.")
        except (TokenpaceError, OSError) as error:
            log.info("A study's file cannot be sent", exc_info=True)
            raise HTTPException(429 if isinstance(error, Busy) else 404, site.redact(str(error))) from None
        return FileResponse(path, filename=path.name, headers=_UNCACHED)

    @app.get(f"/{_EXPORT}", include_in_schema=False)
    def export(filters: str, request: Request, folder: Annotated[Path, Depends(own_folder)]) -> Response:
        """An export is written when it is downloaded, so it holds the caller's own runs and none that were deleted."""
        path = folder / f"tokenpace-history-{date.today()}.jsonl"
        try:
            site.engine_for(request.state.caller).history.export(path, **json.loads(filters))
        except (TokenpaceError, ValueError, TypeError) as error:
            log.info("Runs could not be exported", exc_info=True)
            raise HTTPException(400, site.redact(str(error))) from None
        return FileResponse(path, filename=path.name, headers=_UNCACHED)


def _write(site: Site, study: Study[Any], what: str, folder: Path) -> Path | None:
    if study.kind not in REPORTS or study.latest is None:
        return None
    if what == CONVERTED_MODEL and study.kind == "advice" and study.latest.recommended and not site.public:
        return _pack_model(site, study.latest.recommended, folder)
    if f".{what}" not in (".html", ".md", ".json", *(RUN_SUFFIXES if study.kind == "bench" else ())):
        return None
    result, path = whole_result(study), folder / f"{study.kind}-{study.id[:8]}.{what}"
    save(result, report_of(study, site.palette, result), path, site.palette)
    return path


def _pack_model(site: Site, target: str, folder: Path) -> Path:
    """Exports a converted model as a zip file, so that nobody names a path on the server."""
    parsed = Target.parse(target)
    name = f"{Path(parsed.model).name}-{parsed.precision}"
    list(site.engine.models.export(target, folder / name))
    with zipfile.ZipFile(archive := folder / f"{name}.zip", "w") as packed:  # weights do not compress
        for path in sorted((folder / name).rglob("*")):
            packed.write(path, path.relative_to(folder))
    return archive
