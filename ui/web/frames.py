"""Redrawing something that changes, without taking the processor from the model."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable

# A frame costs the browser and the server processor time, which a small machine takes from the model.
_CORES = os.cpu_count() or 1
FRAME_S = 0.05 if _CORES > 4 else 0.125 if _CORES > 2 else 0.3
DRAWING_SHARE = 0.03  # of one core at most, however long the reply


async def frames(draw: Callable[[], str], going: Callable[[], bool]) -> AsyncIterator[str]:
    shown = None
    while going():
        began = time.thread_time()
        html = draw()
        cost = time.thread_time() - began
        if html != shown:
            yield (shown := html)
        await asyncio.sleep(min(1.0, max(FRAME_S, cost / DRAWING_SHARE)))
