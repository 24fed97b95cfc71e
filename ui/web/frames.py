"""Redrawing something that changes, without taking the processor from the model."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from tokenpace.engine.stream import POLL_S

DRAWING_SHARE = 0.03  # of one core at most, however long the reply


async def frames(draw: Callable[[], str], going: Callable[[], bool]) -> AsyncIterator[str]:
    shown = None
    while going():
        began = time.thread_time()
        html = draw()
        cost = time.thread_time() - began
        if html != shown:
            yield (shown := html)
        await asyncio.sleep(min(1.0, max(POLL_S, cost / DRAWING_SHARE)))
