"""The request's own thread while the scheduler has its work."""

import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from tokenpace.engine.core.errors import Cancelled
from tokenpace.engine.core.stream import POLL_S, Job
from tokenpace.engine.core.units import format_duration
from tokenpace.engine.serving.scheduler import QueuePosition, Scheduler, Work

_REPORT_EVERY_S = 1.0
_ADMITTED_POLL_S = 0.5

Chores = SimpleQueue[Callable[[], None] | None]
"""What the scheduler leaves to the request's thread, so that it never waits for a disk."""


def wait_for(job: Job, scheduler: Scheduler, work: Work, chores: Chores | None = None) -> Any:
    """The work's result. Until it is admitted, the job hears what it waits for, and a cancel ends it at once.

    A load cannot be cut short. A reply, which has `chores`, does not wait for it once cancelled. Other work does,
    since its caller goes on to ask what is loaded.
    """
    inbox = chores or Chores()
    work.future.add_done_callback(lambda _: inbox.put(None))
    said, due = None, 0.0
    while True:
        if work.admitted_at is None:
            if job.cancelled.is_set() and work.future.cancel():
                raise Cancelled
            if time.monotonic() >= due and (position := scheduler.position(work)):
                due = time.monotonic() + _REPORT_EVERY_S
                if said != (said := _describe(position)):
                    job.report("wait", said)
        elif chores and job.cancelled.is_set() and scheduler.pool.is_loading_for(job):
            raise Cancelled
        try:
            chore = inbox.get(timeout=POLL_S if work.admitted_at is None else _ADMITTED_POLL_S)
        except Empty:
            continue
        if chore is None:
            return work.future.result()
        chore()


def _describe(position: QueuePosition) -> str:
    how_long = "" if position.wait_s is None else f", for up to about {format_duration(position.wait_s)}"
    return f"Waiting for {position.behind}{how_long}: number {position.number} in the queue"
