"""Several users at once, each of whom sends the next request as soon as the last is answered."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tokenpace.engine.core.errors import ModelError, TokenpaceError
from tokenpace.engine.core.events import Event, Finished, Progress, Refused
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Job
from tokenpace.engine.serving.router import Router


def send_all(
    router: Router,
    job: Job,
    requests: Sequence[Request],
    users: int,
    policy: RunPolicy,
    on_run: Callable[[Run], None] = lambda run: None,
) -> list[Run]:
    """The runs, as they ended. The first failure stops the rest, and is raised."""
    runs: list[Run] = []
    failures: list[TokenpaceError] = []

    def note(event: Event) -> None:
        if isinstance(event, Finished):
            runs.append(event.run)
            on_run(event.run)
            if event.run.error:
                failures.append(ModelError(event.run.error))
        elif isinstance(event, Refused):
            failures.append(event.error)
        elif isinstance(event, Progress) and event.stage in ("download", "convert"):
            job.emit(event)

    def send(request: Request) -> None:
        if not failures and not job.cancelled.is_set():
            router.generate(job.part(note), [request], policy)

    with ThreadPoolExecutor(users) as threads:
        list(threads.map(send, requests))
    if len(runs) < len(requests) or any(run.finish_reason == "cancelled" for run in runs):
        job.check_cancelled()
    if failures:
        raise failures[0]
    return runs


def latency_s(run: Run) -> float | None:
    """What the user waited for the whole reply."""
    return None if run.total_s is None else run.queue_s + run.total_s
