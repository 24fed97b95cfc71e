"""The few of Gradio's routes that the page uses. The rest, such as its proxy, are closed."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from gradio.utils import get_upload_folder
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.types import Scope

log = logging.getLogger(__name__)

PREFIX = "/gradio_api"
STATIC = re.compile(r"/(assets/|static/|svelte/|favicon\.ico$|manifest\.json$)")
UPLOAD = "/gradio_api/upload"
JOIN = "/gradio_api/queue/join"
_CALL = re.compile(rf"{JOIN}|/gradio_api/run/\w+")
_HEARTBEAT, _EVENTS, _FILE = "/gradio_api/heartbeat/", "/gradio_api/queue/data", "/gradio_api/file="
_PLAIN = re.compile(r"/gradio_api/(info|app_id|upload_progress|startup-events|theme\.css)/?")
_CALL_FIELDS = ("data", "event_data", "fn_index", "session_hash")


def upload_folder() -> Path:
    return Path(get_upload_folder())


def is_call(scope: Scope) -> bool:
    return scope["method"] == "POST" and bool(_CALL.fullmatch(scope["path"]))


def check_route(scope: Scope) -> None:
    path = scope["path"]
    if scope["method"] not in ("GET", "HEAD"):
        allowed = is_call(scope) or path == UPLOAD
    elif path.startswith(_FILE):  # Gradio would also fetch a URL given here
        allowed = is_cached(path.removeprefix(_FILE))
    elif path.startswith(PREFIX):
        allowed = path.startswith(_HEARTBEAT) or path == _EVENTS or bool(_PLAIN.fullmatch(path))
    else:
        allowed = "deep_link" not in QueryParams(scope["query_string"])
    if not allowed:
        raise HTTPException(403, "The page does not use this route or file.")


def read_call(body: bytes) -> dict[str, Any]:
    try:
        call = json.loads(body)
    except (ValueError, RecursionError):
        log.info("A call from the page is not JSON", exc_info=True)
        call = None
    if not isinstance(call, dict) or not isinstance(call.get("session_hash"), str):
        raise HTTPException(400, "The body must be a JSON object with a session_hash.")
    level = [call]
    while level := [item for item in level if isinstance(item, dict | list)]:
        if any(isinstance(item, dict) and "path" in item and not is_cached(item["path"]) for item in level):
            raise HTTPException(403, "That file is not here, or no longer. Upload it again.")
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return {name: call[name] for name in _CALL_FIELDS if name in call}


def session_in(scope: Scope) -> str | None:
    if scope["path"].startswith(_HEARTBEAT):
        return scope["path"].removeprefix(_HEARTBEAT)
    return QueryParams(scope["query_string"]).get("session_hash", "") if scope["path"] == _EVENTS else None


def with_session(scope: Scope, session: str) -> Scope:
    if scope["path"] == _EVENTS:
        return {**scope, "query_string": urlencode({"session_hash": session}).encode()}
    return {**scope, "path": _HEARTBEAT + session, "raw_path": (_HEARTBEAT + session).encode()}


def is_cached(path: object) -> bool:
    """Uploads and downloads lie there, each under a hash of its content."""
    if not isinstance(path, str) or "\0" in path or not Path(path).is_absolute():
        return False
    folder = upload_folder()
    # By name first, since even resolving a Windows network path would contact its host.
    inside = Path(os.path.normpath(path)).is_relative_to(os.path.abspath(folder))  # noqa: PTH100
    return inside and os.path.isfile(path) and Path(path).resolve().is_relative_to(folder.resolve())  # noqa: PTH113
