"""From a target's name to a loaded model: choose a device, get the files, and take a turn on its worker."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tokenpace.engine.backends.devices import Device, find_devices
from tokenpace.engine.core.errors import Cancelled, TokenpaceError
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.stream import POLL_S, Job
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.decoding.model import LoadedModel, Turn
from tokenpace.engine.models.child import TaskFailed
from tokenpace.engine.models.library import ModelLibrary, ReadyModel
from tokenpace.engine.models.placement import Option, choose, list_options
from tokenpace.engine.models.source import Source
from tokenpace.engine.presets import Presets
from tokenpace.engine.serving.worker import Worker

Result = TypeVar("Result")
GPU_BUDGET_SHARE = 0.9


@dataclass(frozen=True)
class Placed:
    """A model on disk, and where it will run."""

    ready: ReadyModel
    option: Option
    warnings: tuple[str, ...] = ()
    draft: "Placed | None" = None

    @property
    def needs(self) -> list[tuple[ReadyModel, int | None]]:
        """What must be in memory together, with the estimates."""
        return [(self.ready, self.option.memory_bytes), *(self.draft.needs if self.draft else ())]

    @property
    def recipe(self) -> dict[str, Any]:
        return (
            read_json(self.ready.files.folder / "recipe.json") if self.option.target.device_kind == "openvino" else {}
        )


class ModelHost:
    def __init__(self, home: Path, memory_budget: int, trust_remote_code: bool, clock: Callable[[], float]) -> None:
        self.library = ModelLibrary(home, trust_remote_code)
        self.memory_budget = memory_budget
        self.clock = clock
        self._lock = threading.Lock()
        self._devices: list[Device] | None = None
        self._workers: dict[str, Worker] = {}
        self._unconvertible: dict[tuple[str, str], str] = {}

    def devices(self) -> list[Device]:
        with self._lock:
            if self._devices is None:
                self._devices = find_devices()
            return list(self._devices)

    def workers(self) -> list[Worker]:
        return list(self._workers.values())

    def options(self, source: Source) -> list[Option]:
        return list_options(source, self.devices(), self._budget)

    def place(
        self, job: Job, target: Target, presets: Presets, tokenizer: str | None = None, update: bool = False
    ) -> Placed:
        preset = presets.model(target.model)
        job.report("resolve", f"Looking up {preset.model}")
        source = self.library.find(preset.model, update)
        options = self.options(source)
        tokenizer = tokenizer or preset.tokenizer
        option = choose(target, options)
        may_fall_back = target.device == AUTO and option.target.device_kind == "openvino"
        # A failure is remembered only to spare `auto` the wait; naming OpenVINO always tries again.
        failure = self._unconvertible.get((source.name, source.revision)) if may_fall_back else None
        if failure is None or self.library.is_stored(source, option.target):
            try:
                return Placed(self.library.prepare(job, source, option.target, tokenizer), option)
            except TaskFailed as error:
                if not may_fall_back:
                    raise
                failure = self._unconvertible[source.name, source.revision] = str(error)
        try:
            option = choose(Target(source.name, "cpu", target.precision), options)
        except TokenpaceError:
            raise TaskFailed(failure) from None
        warning = "This model could not be converted for OpenVINO, so auto chose PyTorch. Name @openvino to see why."
        return Placed(self.library.prepare(job, source, option.target, tokenizer), option, (warning,))

    def submit(self, job: Job, placed: Placed, work: Callable[[Turn], Result]) -> "Future[Result]":
        queued = self.clock()
        return self.worker(placed).submit(lambda: work(self.take_turn(job, placed, self.clock() - queued)))

    def take_turn(self, job: Job, placed: Placed, queue_s: float) -> Turn:
        """On the target's worker."""
        job.check_cancelled()
        began, any_loaded = self.clock(), False
        models: list[LoadedModel] = []
        for ready, memory_bytes in placed.needs:
            model, was_loaded = self.worker(placed).acquire(job, ready, memory_bytes, spared=models)
            models.append(model)
            any_loaded |= was_loaded
            job.check_cancelled()
        if placed.draft:
            models[0].check_draft(models[1])
        return Turn(models[0], self.clock() - began if any_loaded else 0.0, queue_s, *models[1:])

    def use(self, job: Job, placed: Placed, work: Callable[[Turn], Result]) -> Result:
        """For work that is not a run."""

        def guarded(turn: Turn) -> Result:
            with turn.model.scoring():
                return work(turn)

        future = self.submit(job, placed, guarded)
        waiting = Waiting(job, future, self)
        while True:
            try:
                future.exception(POLL_S)
            except TimeoutError:
                waiting.look()
            else:
                return future.result()

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()

    def _budget(self, device: Device) -> int:
        return int(device.memory_bytes * GPU_BUDGET_SHARE) if device.memory_bytes else self.memory_budget

    def worker(self, placed: Placed) -> Worker:
        device = next(device for device in self.devices() if device.name == placed.option.target.device)
        with self._lock:
            if device.memory_pool not in self._workers:
                self._workers[device.memory_pool] = Worker(device.memory_pool, self._budget(device))
            return self._workers[device.memory_pool]


class Waiting:
    """Tells a request its place in the queue, and takes it out at once if it is cancelled."""

    def __init__(self, job: Job, future: Future, host: ModelHost) -> None:
        self._job = job
        self._future = future
        self._host = host
        self._place: int | None = None
        self.look()

    def look(self) -> None:
        if self._job.cancelled.is_set() and self._future.cancel():
            raise Cancelled
        place = next(filter(None, (worker.place_in_queue(self._future) for worker in self._host.workers())), None)
        if place and place != self._place:
            self._job.report("wait", f"Waiting for the device: number {place} in the queue")
        self._place = place
