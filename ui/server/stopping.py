"""Stopping in order, on Ctrl-C and on the SIGTERM that Docker, systemd and a Space send."""

import asyncio
import signal
import socket
import sys
import threading

import uvicorn

from tokenpace.engine.engine import Engine

WORK_ENDS_S = 3  # longer only while one step of a model, or a load that is not for a reply, cannot be cut short


class StoppingServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: Engine) -> None:
        super().__init__(config)
        self._engine = engine

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        if threading.current_thread() is threading.main_thread():
            # uvicorn sends the signal again once it has stopped, which would kill us before the last run is stored.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        super().run(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The work ends while its connections are still open, so that each caller is told why."""
        await asyncio.wait([asyncio.ensure_future(asyncio.to_thread(self._engine.stop))], timeout=WORK_ENDS_S)
        await super().shutdown(sockets)
