"""A lock across processes, whose wait can be seen and cancelled."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tokenpace.engine.core.stream import POLL_S, Job


@contextmanager
def locked(job: Job, path: Path, waiting_message: str) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    announced = False
    while not lock.is_locked:
        job.check_cancelled()
        try:
            lock.acquire(timeout=POLL_S)
        except Timeout:
            if not announced:
                job.report("wait", waiting_message)
            announced = True
    try:
        yield
    finally:
        lock.release()
