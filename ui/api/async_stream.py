"""Lets the event loop read one of the engine's streams."""

import asyncio
import contextlib
import threading
from typing import Self

from tokenpace.engine.core.events import Event
from tokenpace.engine.core.stream import Stream


class AsyncStream:
    """Reads a stream on a thread of its own, since long replies would use up a pool. Leaving it cancels the work."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._loop = asyncio.get_running_loop()
        self._arrived: asyncio.Queue[Event | Exception | None] = asyncio.Queue()
        threading.Thread(target=self._read, name="tokenpace-api-stream", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stream.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        item = await self._arrived.get()
        if item is None or isinstance(item, Exception):
            raise item or StopAsyncIteration
        return item

    def _read(self) -> None:
        ending: Exception | None = RuntimeError("The work was interrupted.")
        try:
            for event in self._stream:
                self._hand_over(event)
            ending = None
        except Exception as error:  # raised again where the stream is read
            ending = error
        finally:
            self._hand_over(ending)

    def _hand_over(self, item: Event | Exception | None) -> None:
        with contextlib.suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._arrived.put_nowait, item)
