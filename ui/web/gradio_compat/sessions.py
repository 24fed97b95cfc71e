"""Ties each of Gradio's sessions to its owner."""

import json
from collections.abc import Callable

import gradio as gr
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from tokenpace.ui.web.gradio_compat import leftovers, routes


async def rename_session(
    scope: Scope, receive: Receive, rename: Callable[[str], str], bounded: gr.Blocks | None
) -> tuple[Scope, Receive]:
    """The request as Gradio is to see it. For a `bounded` page, what a session can leave in the queue is limited."""
    if not routes.is_call(scope):
        named = routes.session_in(scope)
        return scope if named is None else routes.with_session(scope, rename(named)), receive
    call = routes.read_call(await Request(scope, receive).body())
    call["session_hash"] = rename(call["session_hash"])
    if bounded and scope["path"] == routes.JOIN:
        if not any(listener.queue and number == call.get("fn_index") for number, listener in bounded.fns.items()):
            raise HTTPException(403, "The page does not queue this call.")
        leftovers.limit_unread(bounded, call["session_hash"])
    unread = [{"type": "http.request", "body": json.dumps(call).encode()}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    return scope, again
