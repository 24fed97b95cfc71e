"""The model pool: the models that are loaded into one memory, the least recently used making way for the next."""

import gc
import logging
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tokenpace.engine.backends.devices import free_memory, release_memory
from tokenpace.engine.backends.failures import LoadFailed
from tokenpace.engine.backends.files import ReadyModel
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import format_size
from tokenpace.engine.decoding.model import Lease, LoadedModel, load_model
from tokenpace.engine.models.placer import Placed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resident:
    """A loaded model, as seen from outside its pool."""

    target: Target
    memory_bytes: int | None
    """An estimate."""
    measured_bytes: int | None
    runtime: str


class ModelPool:
    """Only its scheduler's thread unloads. Any thread may ask what is here."""

    def __init__(self, memory: str, budget_bytes: int, clock: Callable[[], float]) -> None:
        self.memory = memory
        self.budget_bytes = budget_bytes
        self._leasing_for: Job | None = None
        self._clock = clock
        self._models: dict[tuple[object, ...], LoadedModel] = {}  # least recently used first
        self._lock = threading.Lock()
        self._loading = threading.RLock()
        self._loaded_beside_s: WeakKeyDictionary[LoadedModel, float] = WeakKeyDictionary()

    def residents(self) -> list[Resident]:
        with self._lock:
            models = list(self._models.values())
        return [
            Resident(model.target, model.memory_bytes, model.measured_memory(), model.backend.runtime.summary())
            for model in models
        ]

    def has(self, placed: Placed) -> bool:
        return all(_key(ready) in self._models for ready, _ in placed.needs)

    def has_room_for(self, placements: Iterable[Placed]) -> bool:
        """Whether they can all be loaded at once. A target is loaded with one tokenizer and thread count at a time."""
        needs = {_key(ready): (ready.files.target, size or 0) for placed in placements for ready, size in placed.needs}
        targets = {target for target, _ in needs.values()}
        return len(targets) == len(needs) and sum(size for _, size in needs.values()) <= self.budget_bytes

    def fits_beside(self, placed: Placed) -> bool:
        """Whether loading it would unload nothing."""
        loaded = {model.target for model in list(self._models.values())}
        missing = [(ready.files.target, size or 0) for ready, size in placed.needs if _key(ready) not in self._models]
        room = min(self.spare_bytes(), free_memory(self.memory))
        return not any(target in loaded for target, _ in missing) and sum(size for _, size in missing) <= room

    def load_beside(self, job: Job, placed: Placed) -> None:
        """From another thread, while replies are being written. It unloads nothing."""
        with self._loading:
            for ready, memory_bytes in placed.needs:
                began = self._clock()
                model, was_loaded = self._acquire(job, ready, memory_bytes, spared=list(self._models.values()))
                if was_loaded:
                    model.growth_bytes = None  # the others' growth is in it
                    self._loaded_beside_s[model] = self._clock() - began

    def spare_bytes(self) -> int:
        return self.budget_bytes - self._used_bytes()

    def lease(self, job: Job, placed: Placed, queue_s: float) -> Lease:
        job.check_cancelled()
        began, any_loaded = self._clock(), False
        models: list[LoadedModel] = []
        for ready, memory_bytes in placed.needs:
            self._leasing_for = job
            try:
                with self._loading:
                    model, was_loaded = self._acquire(job, ready, memory_bytes, spared=models)
            finally:
                self._leasing_for = None
            models.append(model)
            any_loaded |= was_loaded
            job.check_cancelled()
        if placed.draft:
            models[0].check_draft(models[1])
        beside_s = sum(self._loaded_beside_s.pop(model, 0.0) for model in models)
        load_s = beside_s + (self._clock() - began if any_loaded else 0.0)
        return Lease(models[0], load_s, max(0.0, queue_s - beside_s), *models[1:])

    def is_loading_for(self, job: Job) -> bool:
        """Or for one of its parts, which share its `cancelled`."""
        return (leasing := self._leasing_for) is not None and leasing.cancelled is job.cancelled

    def holds(self, lease: Lease) -> bool:
        """False once a later lease has pushed this one's models out."""
        return all(model in self._models.values() for model in lease.models)

    def unload(self, matches: Callable[[Target], bool]) -> list[Target]:
        with self._loading, self._lock:
            dropped = [self._models.pop(key) for key, model in list(self._models.items()) if matches(model.target)]
        targets = [model.target for model in dropped]
        while dropped:
            dropped.pop().backend.close()
        if targets:
            log.debug("Unloaded %s", ", ".join(map(str, targets)))
            self._clean_up()
        return targets

    def _used_bytes(self) -> int:
        return sum(model.memory_bytes or 0 for model in list(self._models.values()))

    def _acquire(
        self, job: Job, ready: ReadyModel, memory_bytes: int | None, spared: Sequence[LoadedModel]
    ) -> tuple[LoadedModel, bool]:
        """The model, and whether it had to be loaded."""
        key = _key(ready)
        with self._lock:
            if key in self._models:
                self._models[key] = self._models.pop(key)
                return self._models[key], False
        self._make_room(job, ready.files.target, memory_bytes or 0, spared)
        job.report("load", f"Loading {ready.files.target}")
        try:
            model = load_model(ready)
        except Exception as error:
            traceback.clear_frames((error.__context__ or error).__traceback__)  # they hold what was loaded
            self._clean_up()
            raise
        model.memory_bytes = memory_bytes
        log.info("Loaded %s: %s", model.target, model.backend.runtime.summary())
        self.unload(model.target.__eq__)  # another revision, tokenizer or thread count
        with self._lock:
            self._models[key] = model
        return model, True

    def _make_room(self, job: Job, target: Target, needed: int, spared: Sequence[LoadedModel]) -> None:
        def free() -> int:
            return free_memory(self.memory)

        if needed > free() + self._used_bytes():  # refused while the loaded models are still there
            raise LoadFailed(
                f"There is too little memory for {target}: it needs about {format_size(needed)}, and other programs "
                f"leave {format_size(free() + self._used_bytes())}. Close some, or choose a lower precision."
            )
        for oldest in [model.target for model in self._models.values() if model not in spared]:
            if self._used_bytes() + needed > self.budget_bytes or needed > free():
                job.report("load", f"Unloading {oldest} to make room")
                self.unload(oldest.__eq__)

    def _clean_up(self) -> None:
        gc.collect()
        release_memory(self.memory)


def _key(ready: ReadyModel) -> tuple[object, ...]:
    return ready.files.target, ready.source.revision, ready.files.folder, ready.tokenizer_folder, ready.files.threads
