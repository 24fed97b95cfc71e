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
from tokenpace.engine.grid.gateway import Gateway
from tokenpace.engine.serving.local import Prepared

log = logging.getLogger(__name__)

MIN_COLUMNS, MAX_COLUMNS = 2, 4
_WAITING = "Waiting for its turn"
_NO_ROOM = "These targets cannot be in memory together, so they took turns."


class Comparison:
    def __init__(self, gateway: Gateway, job: Job, policy: RunPolicy = COMPARE) -> None:
        self._gateway, self._policy = gateway, policy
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
        columns: dict[int, Prepared | Request] = {}
        # All is converted before anything is timed. Local models come last, so the others say at once that they wait.
        for index, request in sorted(
            enumerate(requests), key=lambda each: self._gateway.is_local_model(each[1].target)
        ):
            if request.settings.seed is None:
                request = request.model_copy(update={"settings": request.settings.replace(seed=seed)})
            with self._as_column(index) as job:
                columns[index] = self._gateway.prepare_request(job, request)
                job.report("wait", _WAITING)
        if together:
            self._run_together(columns)
        for index in sorted(columns.keys() - self._runs.keys() - self._refused):
            column = columns[index]
            if together and isinstance(column, Prepared):
                column = replace(column, placed=replace(column.placed, warnings=(*column.placed.warnings, _NO_ROOM)))
            self._send(index, column)

    def _send(self, index: int, column: Prepared | Request) -> None:
        with self._as_column(index) as job:
            self._gateway.generate(job, column, self._policy)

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

    def _run_together(self, columns: Mapping[int, Prepared | Request]) -> None:
        """Runs the columns of each device as one batch, while the endpoints and the tasks are asked."""
        local = [(self._job_of(index), each) for index, each in columns.items() if isinstance(each, Prepared)]
        others = {index: each for index, each in columns.items() if isinstance(each, Request)}
        with ThreadPoolExecutor(MAX_COLUMNS) as threads:
            sent = threads.map(self._send, others, others.values())
            self._gateway.generate_together(self._job, local, self._policy)
            list(sent)
