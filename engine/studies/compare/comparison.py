"""Runs the columns of a comparison, either in turns, so that their times compare, or at the same time."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from tokenpace.engine.core.errors import Cancelled, TokenpaceError
from tokenpace.engine.core.events import Event, Finished, Refused
from tokenpace.engine.core.policy import COMPARE, RunPolicy
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import new_seed
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.serving.local import Prepared
from tokenpace.engine.serving.router import Router
from tokenpace.engine.serving.scheduler import Scheduler

log = logging.getLogger(__name__)

MIN_COLUMNS, MAX_COLUMNS = 2, 4
_WAITING = "Waiting for its turn"
_NO_ROOM = "These targets cannot be in memory together, so they took turns."


class Comparison:
    def __init__(self, router: Router, job: Job, policy: RunPolicy = COMPARE) -> None:
        self._policy = policy
        self._router = router
        self._local = router.local
        self._runs: dict[int, Run] = {}
        self._refused: set[int] = set()

        def note(event: Event) -> None:
            if isinstance(event, Finished):
                self._runs[event.index] = event.run
            elif isinstance(event, Refused):
                self._refused.add(event.index)
            job.emit(event)

        self._job = job.part(note)
        self._job.activity = "a comparison"

    def run(self, requests: Sequence[Request], together: bool) -> None:
        seed = new_seed()  # shared, so that sampled replies differ only where the models do
        local: dict[int, Request] = {}
        routed: dict[int, Request] = {}
        for index, request in enumerate(requests):
            if request.settings.seed is None:
                request = request.model_copy(update={"settings": request.settings.replace(seed=seed)})
            target = self._router.check(request.target)
            (routed if target.remote or target.task else local)[index] = request
        for index, request in routed.items():
            with self._as_column(index) as job:
                if Target.parse(request.target).task:
                    self._router.tasks.prepare(job, request.target)
                job.report("wait", _WAITING)
        routed = {index: request for index, request in routed.items() if index not in self._refused}
        columns = dict(self._prepare(local))
        if together:
            self._run_together(columns, routed)
        for index in range(len(requests)):
            if index in self._runs.keys() | self._refused:
                continue
            if index in routed:
                self._send(index, routed[index])
                continue
            column = columns[index]
            if together:
                column = replace(column, placed=replace(column.placed, warnings=(*column.placed.warnings, _NO_ROOM)))
            with self._as_column(index) as job:
                self._local.generate(job, column, self._policy, warm_up=True)

    def _send(self, index: int, request: Request) -> None:
        with self._as_column(index) as job:
            self._router.generate(job, [request], self._policy)

    def _prepare(self, requests: Mapping[int, Request]) -> Iterator[tuple[int, Prepared]]:
        """Downloads and converts every target before anything is timed."""
        for index, request in requests.items():
            with self._as_column(index) as job:
                prepared = self._local.prepare(job, [request])
                job.report("wait", _WAITING)
                yield index, prepared

    def _job_of(self, index: int) -> Job:
        return self._job.part(lambda event: self._job.emit(replace(event, index=index)))

    @contextmanager
    def _as_column(self, index: int) -> Iterator[Job]:
        """Yields a job whose events belong to this column, and whose failure leaves the others running."""
        self._job.check_cancelled()
        try:
            yield self._job_of(index)
        except Cancelled:
            raise
        except TokenpaceError as error:
            log.info("Column %d of a comparison failed", index + 1, exc_info=True)
            self._job.emit(Refused(error, index))

    def _run_together(self, columns: Mapping[int, Prepared], routed: Mapping[int, Request]) -> None:
        """Runs the columns of each device as one batch, while the endpoints and the tasks are asked."""
        batches: dict[Scheduler, list[tuple[Job, Prepared]]] = {}
        for index, column in columns.items():
            batches.setdefault(self._local.scheduler(column.placed), []).append((self._job_of(index), column))
        with ThreadPoolExecutor(MAX_COLUMNS) as threads:
            sent = threads.map(self._send, routed, routed.values())
            list(
                threads.map(
                    lambda parts: self._local.generate_together(self._job, parts, self._policy), batches.values()
                )
            )
            list(sent)
