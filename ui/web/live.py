"""Parts of the page that change many times a second.

An update through Gradio costs the browser and the server some 20 ms of processor, which a small machine takes from
the model. These go over a stream of their own instead, and only what changed is sent and redrawn.
"""

import bisect
import json
import secrets
import threading
from collections.abc import AsyncIterator, Callable

from fastapi import FastAPI, Response
from fastapi.responses import StreamingResponse

from tokenpace.ui.web.frames import frames


class LiveAreas:
    def __init__(self) -> None:
        self._areas: dict[str, tuple[Callable[[], str], Callable[[], bool]]] = {}
        self._lock = threading.Lock()

    def open(self, draw: Callable[[], str], going: Callable[[], bool]) -> str:
        """HTML for a `markup.live_panel`, which shows `draw()` while `going()`."""
        key = secrets.token_urlsafe(24)  # whoever knows it can watch
        with self._lock:
            self._areas = {other: area for other, area in self._areas.items() if area[1]()} | {key: (draw, going)}
        return f'<tp-live source="tokenpace/live/{key}"></tp-live>'

    def add_route(self, app: FastAPI) -> None:
        @app.get("/tokenpace/live/{key}", include_in_schema=False)
        async def watch(key: str) -> Response:
            headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._changes(key), media_type="text/event-stream", headers=headers)

    async def _changes(self, key: str) -> AsyncIterator[str]:
        shown = b""
        if area := self._areas.get(key):
            async for html in frames(*area):
                encoded = html.encode("utf-16-le", "surrogatepass")  # as JavaScript counts
                kept = _shared_bytes(shown, encoded) // 2
                yield f"data: {json.dumps([kept, encoded[2 * kept :].decode('utf-16-le', 'surrogatepass')])}\n\n"
                shown = encoded
        yield "event: ended\ndata:\n\n"


def _shared_bytes(a: bytes, b: bytes) -> int:
    return bisect.bisect_left(range(min(len(a), len(b))), True, key=lambda n: a[: n + 1] != b[: n + 1])
