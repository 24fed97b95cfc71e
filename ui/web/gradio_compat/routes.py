"""Allows only those of Gradio's routes that the page uses, and ties each Gradio session to an owner."""

import json
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import gradio as gr
from gradio.utils import get_upload_folder
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from tokenpace.ui.web.gradio_compat import leftovers

log = logging.getLogger(__name__)

PREFIX = "/gradio_api"
STATIC = re.compile(r"/(assets/|static/|svelte/|favicon\.ico$|manifest\.json$)")
UPLOAD = "/gradio_api/upload"
READ_FILE = "/tokenpace/read-file"
"""The only POST route that Tokenpace adds to the page."""
JOIN = "/gradio_api/queue/join"
_CALL = re.compile(rf"{JOIN}|/gradio_api/run/\w+")
_HEARTBEAT, _EVENTS, _FILE = "/gradio_api/heartbeat/", "/gradio_api/queue/data", "/gradio_api/file="
_PLAIN = re.compile(r"/gradio_api/(info|app_id|upload_progress|startup-events|theme\.css)/?")
_CALL_FIELDS = ("data", "event_data", "fn_index", "session_hash")


def upload_folder() -> Path:
    return Path(get_upload_folder())


def is_call(scope: Scope) -> bool:
    return scope["method"] == "POST" and bool(_CALL.fullmatch(scope["path"]))


def check_route(scope: Scope, may_open: Callable[[str], bool]) -> None:
    path = scope["path"]
    if scope["method"] not in ("GET", "HEAD"):
        allowed = is_call(scope) or path in (UPLOAD, READ_FILE)
    elif path.startswith(_FILE):  # Gradio would also fetch a URL given here
        allowed = is_cached(file := path.removeprefix(_FILE)) and may_open(file)
    elif path.startswith(PREFIX):
        allowed = path.startswith(_HEARTBEAT) or path == _EVENTS or bool(_PLAIN.fullmatch(path))
    else:
        allowed = "deep_link" not in QueryParams(scope["query_string"])
    if not allowed:
        raise HTTPException(403, "The page does not use this route or file.")


async def rename_session(
    scope: Scope,
    receive: Receive,
    rename: Callable[[str], str],
    may_open: Callable[[str], bool],
    bounded: gr.Blocks | None,
) -> tuple[Scope, Receive]:
    """Returns the request with its session renamed. With `bounded`, the session's unread answers are limited too."""
    if not is_call(scope):
        named = _session_in(scope)
        return scope if named is None else _with_session(scope, rename(named)), receive
    call = _read_call(await Request(scope, receive).body(), may_open)
    call["session_hash"] = rename(call["session_hash"])
    if bounded and scope["path"] == JOIN:
        if not any(listener.queue and number == call.get("fn_index") for number, listener in bounded.fns.items()):
            raise HTTPException(403, "The page does not queue this call.")
        leftovers.limit_unread(bounded, call["session_hash"])
    unread = [{"type": "http.request", "body": json.dumps(call).encode()}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    return scope, again


def _read_call(body: bytes, may_open: Callable[[str], bool]) -> dict[str, Any]:
    try:
        call = json.loads(body)
    except (ValueError, RecursionError):
        log.info("A call from the page is not JSON", exc_info=True)
        call = None
    if not isinstance(call, dict) or not isinstance(call.get("session_hash"), str):
        raise HTTPException(400, "The body must be a JSON object with a session_hash.")
    level = [call]
    while level := [item for item in level if isinstance(item, dict | list)]:
        paths = [item["path"] for item in level if isinstance(item, dict) and "path" in item]
        if not all(is_cached(path) and may_open(path) for path in paths):
            raise HTTPException(403, "That file is not here, or no longer. Upload it again.")
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return {name: call[name] for name in _CALL_FIELDS if name in call}


def _session_in(scope: Scope) -> str | None:
    if scope["path"].startswith(_HEARTBEAT):
        return scope["path"].removeprefix(_HEARTBEAT)
    return QueryParams(scope["query_string"]).get("session_hash", "") if scope["path"] == _EVENTS else None


def _with_session(scope: Scope, session: str) -> Scope:
    if scope["path"] == _EVENTS:
        return {**scope, "query_string": urlencode({"session_hash": session}).encode()}
    return {**scope, "path": _HEARTBEAT + session, "raw_path": (_HEARTBEAT + session).encode()}


def is_cached(path: object) -> bool:
    """Returns whether the path is a file in Gradio's folder of uploads and downloads."""
    if not isinstance(path, str) or "\0" in path or not Path(path).is_absolute():
        return False
    folder = upload_folder()
    # By name first, since even resolving a Windows network path would contact its host.
    inside = Path(os.path.normpath(path)).is_relative_to(os.path.abspath(folder))  # noqa: PTH100
    return inside and os.path.isfile(path) and Path(path).resolve().is_relative_to(folder.resolve())  # noqa: PTH113
