"""Running the columns of a comparison: in turns, which is fair, or together."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tokenpace.engine.compare.parting import find_partings
from tokenpace.engine.dispatch import Deliver
from tokenpace.engine.errors import Cancelled, TokenpaceError
from tokenpace.engine.events import Event, Finished, Refused
from tokenpace.engine.generation import Generation
from tokenpace.engine.host import Placed, Turn
from tokenpace.engine.orders import Order
from tokenpace.engine.request import Request
from tokenpace.engine.router import Router
from tokenpace.engine.run import Run
from tokenpace.engine.settings import new_seed
from tokenpace.engine.stream import Job

MIN_COLUMNS, MAX_COLUMNS = 2, 4
KIND = "compare"
_NO_ROOM = "These targets do not fit in memory together, so they took turns."


@dataclass(frozen=True)
class _Column:
    index: int
    order: Order
    placed: Placed


class Comparison:
    def __init__(self, router: Router, job: Job) -> None:
        self._dispatcher = router.local
        self._runs: dict[int, Run] = {}
        self._refused: set[int] = set()

        def note(event: Event) -> None:
            if isinstance(event, Finished):
                self._runs[event.index] = event.run
            elif isinstance(event, Refused):
                self._refused.add(event.index)
            job.emit(event)

        self._job = job.part(note)

    def run(self, requests: Sequence[Request], together: bool, mark_partings: bool) -> None:
        columns = list(self._place(requests))
        if together:
            self._run_together(columns)
        for column in columns:
            if column.index not in self._runs.keys() | self._refused:
                placed = column.placed
                if together:
                    placed = replace(placed, warnings=(*placed.warnings, _NO_ROOM))
                with self._alone(column.index) as job:
                    self._dispatcher.generate(job, placed, [column.order], KIND, warm_up=True)
        if mark_partings:
            find_partings(self._dispatcher, self._job, self._runs)

    def _place(self, requests: Sequence[Request]) -> Iterator[_Column]:
        """Every download and conversion is over before anything is timed."""
        seed = new_seed()  # shared, so that sampled replies differ only where the models do
        for index, request in enumerate(requests):
            if request.settings.seed is None:
                request = request.model_copy(update={"settings": request.settings.replace(seed=seed)})
            with self._alone(index) as job:
                (order,) = self._dispatcher.orders([request])
                placed = self._dispatcher.place(job, request.target, request.tokenizer)
                job.report("wait", "Waiting for its turn")
                yield _Column(index, order, placed)

    @contextmanager
    def _alone(self, *indexes: int) -> Iterator[Job]:
        """A job whose events belong to these columns, and whose failure leaves the others running."""
        self._job.check_cancelled()
        try:
            yield self._job.part(lambda event: self._job.emit(replace(event, index=indexes[event.index])))
        except Cancelled:
            raise
        except TokenpaceError as error:
            for index in indexes:
                self._job.emit(Refused(error, index))

    def _run_together(self, columns: list[_Column]) -> None:
        host = self._dispatcher.host
        pools: dict[object, list[_Column]] = {}
        for column in columns:
            pools.setdefault(host.worker(column.placed), []).append(column)

        def run_pool(pool: list[_Column]) -> None:
            worker = host.worker(pool[0].placed)
            queued = host.clock()
            self._dispatcher.collect(
                self._job, lambda deliver: worker.submit(partial(self._share, pool, queued, deliver))
            )

        with ThreadPoolExecutor(MAX_COLUMNS) as threads:
            list(threads.map(run_pool, pools.values()))

    def _share(self, pool: list[_Column], queued: float, deliver: Deliver) -> None:
        """On a worker, which lends each of its models to a thread. Columns with one target share a batch."""
        host = self._dispatcher.host
        worker, queue_s = host.worker(pool[0].placed), host.clock() - queued
        by_model: dict[object, list[_Column]] = {}
        for column in pool:
            by_model.setdefault((column.placed.option.target, column.placed.ready.tokenizer_folder), []).append(column)
        if sum(same[0].placed.option.memory_bytes or 0 for same in by_model.values()) > worker.budget_bytes:
            return
        ready: list[tuple[Turn, Generation, list[Order]]] = []
        for same in by_model.values():
            indexes = [column.index for column in same]
            with self._alone(*indexes) as job:
                turn = host.take_turn(job, same[0].placed, queue_s)
                context = replace(self._dispatcher.context(KIND, same[0].placed), shared=True)
                generation = Generation(job, turn, context, partial(_deliver_as, deliver, indexes))
                generation.warm_up(same[0].order)
                ready.append((turn, generation, [column.order for column in same]))
        if all(worker.holds(turn.model) for turn, _, _ in ready):
            with ThreadPoolExecutor(MAX_COLUMNS) as threads:
                for future in [threads.submit(generation.run, orders) for _, generation, orders in ready]:
                    future.result()


def _deliver_as(deliver: Deliver, indexes: list[int], event: Finished) -> None:
    deliver(replace(event, index=indexes[event.index]))
