"""Parts of the page that change many times a second.

An update through Gradio costs the browser and the server some 20 ms of CPU time, which a small machine takes from
the model. These parts use their own server-sent event stream instead, which carries only what changed.
"""

import asyncio
import bisect
import json
import os
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable

import htpy as h
from fastapi import FastAPI, Response
from fastapi.responses import StreamingResponse
from markupsafe import Markup

# A frame costs the browser and the server processor time, which a small machine takes from the model.
_CORES = os.cpu_count() or 1
FRAME_S = 0.05 if _CORES > 4 else 0.125 if _CORES > 2 else 0.3
DRAWING_SHARE = 0.03  # the most of one core that drawing may take, however long the reply


class LiveAreas:
    """Holds the page areas that are changing, each under a secret key, and streams them to whoever has the key."""

    def __init__(self) -> None:
        self._areas: dict[str, tuple[Callable[[], str], Callable[[], bool]]] = {}
        self._lock = threading.Lock()

    def open(self, draw: Callable[[], str], going: Callable[[], bool]) -> Markup:
        """Returns an area for a `markup.panel`, which shows `draw()` for as long as `going()` is true."""
        key = secrets.token_urlsafe(24)  # whoever knows it can watch
        with self._lock:
            self._areas = {other: area for other, area in self._areas.items() if area[1]()} | {key: (draw, going)}
        return Markup(h.tp_live(source=f"tokenpace/live/{key}"))

    def add_route(self, app: FastAPI) -> None:
        @app.get("/tokenpace/live/{key}", include_in_schema=False)
        async def watch(key: str) -> Response:
            headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._changes(key), media_type="text/event-stream", headers=headers)

    async def _changes(self, key: str) -> AsyncIterator[str]:
        shown = b""
        if area := self._areas.get(key):
            async for html in _frames(*area):
                encoded = html.encode("utf-16-le", "surrogatepass")  # JavaScript indexes strings in UTF-16 code units
                kept = _shared_bytes(shown, encoded) // 2
                yield f"data: {json.dumps([kept, encoded[2 * kept :].decode('utf-16-le', 'surrogatepass')])}\n\n"
                shown = encoded
        yield "event: ended\ndata:\n\n"


async def _frames(draw: Callable[[], str], going: Callable[[], bool]) -> AsyncIterator[str]:
    """Yields the HTML whenever it changes, at a rate that leaves most of the CPU to the model."""
    shown = None
    while going():
        began = time.thread_time()
        html = draw()
        cost = time.thread_time() - began
        if html != shown:
            yield (shown := html)
        await asyncio.sleep(min(1.0, max(FRAME_S, cost / DRAWING_SHARE)))


def _shared_bytes(a: bytes, b: bytes) -> int:
    """Returns the length of the common prefix."""
    return bisect.bisect_left(range(min(len(a), len(b))), True, key=lambda n: a[: n + 1] != b[: n + 1])
