"""Running the columns of a comparison: in turns, which is fair, or together."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tokenpace.engine.core.errors import Cancelled, TokenpaceError
from tokenpace.engine.core.events import Event, Finished, Progress, Refused
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import new_seed
from tokenpace.engine.core.stream import Job
from tokenpace.engine.decoding.orders import Order
from tokenpace.engine.serving.dispatch import Deliver
from tokenpace.engine.serving.generation import Generation
from tokenpace.engine.serving.host import Placed, Turn
from tokenpace.engine.serving.router import Router
from tokenpace.engine.studies.compare.parting import find_partings

MIN_COLUMNS, MAX_COLUMNS = 2, 4
KIND = "compare"
_WAITING = "Waiting for its turn"
_NO_ROOM = "These targets do not fit in memory together, so they took turns."


@dataclass(frozen=True)
class _Column:
    index: int
    order: Order
    placed: Placed


class Comparison:
    def __init__(self, router: Router, job: Job) -> None:
        self._router = router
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
        seed = new_seed()  # shared, so that sampled replies differ only where the models do
        local: dict[int, Request] = {}
        remote: dict[int, Request] = {}
        for index, request in enumerate(requests):
            if request.settings.seed is None:
                request = request.model_copy(update={"settings": request.settings.replace(seed=seed)})
            (remote if self._router.check(request.target).remote else local)[index] = request
        for index in remote:
            self._job.emit(Progress("wait", _WAITING, index=index))
        columns = {column.index: column for column in self._place(local)}
        if together:
            self._run_together(list(columns.values()), remote)
        for index in range(len(requests)):
            if index in self._runs.keys() | self._refused:
                continue
            if index in remote:
                self._send(index, remote[index])
                continue
            placed = columns[index].placed
            if together:
                placed = replace(placed, warnings=(*placed.warnings, _NO_ROOM))
            with self._alone(index) as job:
                self._dispatcher.generate(job, placed, [columns[index].order], KIND, warm_up=True)
        if mark_partings:
            find_partings(self._dispatcher, self._job, self._runs)

    def _send(self, index: int, request: Request) -> None:
        with self._alone(index) as job:
            self._router.generate(job, [request], KIND)

    def _place(self, requests: Mapping[int, Request]) -> Iterator[_Column]:
        """Every download and conversion is over before anything is timed."""
        for index, request in requests.items():
            with self._alone(index) as job:
                (order,) = self._dispatcher.orders([request])
                placed = self._dispatcher.place(job, request.target, request.tokenizer)
                job.report("wait", _WAITING)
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

    def _run_together(self, columns: list[_Column], remote: Mapping[int, Request]) -> None:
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
            sent = threads.map(self._send, remote, remote.values())
            list(threads.map(run_pool, pools.values()))
            list(sent)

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
