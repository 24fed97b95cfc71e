"""The pool of models loaded into system memory or into one GPU. It evicts the least recently used to make room."""

import gc
import logging
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from tokenpace.engine.backends.failures import OUT_OF_MEMORY, LoadFailed
from tokenpace.engine.backends.provider import ReadyModel
from tokenpace.engine.backends.registry import free_memory, release_memory
from tokenpace.engine.backends.source import TYPICAL_CONTEXT_TOKENS
from tokenpace.engine.core.errors import ModelError
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import format_size
from tokenpace.engine.decoding.model import LoadedModel
from tokenpace.engine.models.placer import Placed

log = logging.getLogger(__name__)

IN_USE_S = 300
"""A model counts as in use for this long after a person or a program last asked for it."""

ModelKey = tuple[object, ...]
"""Two requests with the same key can share a loaded model."""


@dataclass(frozen=True)
class Resident:
    """A description of a loaded model, for lists of what is loaded."""

    target: Target
    memory_bytes: int | None
    """The estimate that the memory budget counts."""
    measured_bytes: int | None
    runtime: str


class ModelPool:
    """Holds the loaded models. Only the scheduler's thread adds and unloads them, and any thread may list them."""

    def __init__(self, memory: str, budget_bytes: int) -> None:
        self.memory = memory
        self.budget_bytes = budget_bytes
        self.pinned: set[ModelKey] = set()
        """The models of the work that is running or paused. These are never unloaded."""
        self._models: dict[ModelKey, LoadedModel] = {}  # least recently used first
        self._lock = threading.Lock()

    def residents(self) -> list[Resident]:
        with self._lock:
            models = list(self._models.values())
        return [
            Resident(model.target, model.memory_bytes, model.measured_memory(), model.backend.runtime.summary())
            for model in models
        ]

    def spare_bytes(self) -> int:
        """Returns the part of the budget that no loaded model takes."""
        return self.budget_bytes - self._bytes_of(list(self._models))

    def missing(self, placed: Placed) -> list[tuple[ReadyModel, int]]:
        """Returns whichever of the model and its draft are not loaded, with their estimated sizes."""
        return [(ready, size or 0) for ready, size in placed.needs if _key(ready) not in self._models]

    def fits_budget(self, placements: Iterable[Placed]) -> bool:
        """Says whether these models can be loaded at once. Two thread counts or tokenizers of one target cannot."""
        needs = {_key(ready): (ready.files.target, size or 0) for placed in placements for ready, size in placed.needs}
        targets = {target for target, _ in needs.values()}
        return len(targets) == len(needs) and sum(size for _, size in needs.values()) <= self.budget_bytes

    def fits_memory(self, placements: Iterable[Placed]) -> bool:
        """Says whether other programs leave enough memory to load all these models at once."""
        sizes = {_key(ready): size or 0 for placed in placements for ready, size in placed.needs}
        return sum(sizes.values()) <= free_memory(self.memory) + self._bytes_of(list(self._models))

    def take(self, placed: Placed, serves: bool) -> list[LoadedModel]:
        """Returns the loaded model and its draft, and notes their use. `serves` is false for a study's use."""
        with self._lock:
            for key in keys_of(placed):
                self._models[key] = self._models.pop(key)
                if serves:
                    self._models[key].served_at = time.monotonic()
            return [self._models[key] for key in keys_of(placed)]

    def load(self, ready: ReadyModel, memory_bytes: int) -> LoadedModel:
        """Reads a model into memory, on any thread. The scheduler then passes it to `add`."""
        try:
            model = LoadedModel(ready, memory_bytes or None)
        except Exception as error:
            traceback.clear_frames((error.__context__ or error).__traceback__)  # its frames hold the weights
            self._collect_garbage()
            raise
        log.info("Loaded %s: %s", model.target, model.backend.runtime.summary())
        return model

    def add(self, ready: ReadyModel, model: LoadedModel, spared: Collection[ModelKey], serves: bool) -> None:
        """Adds a model, and unloads other copies of its target, except `spared` ones and, for a study, any in use."""
        kept = {*spared, *(() if serves else self._in_use())}
        self._drop(key for key, other in self._models.items() if other.target == model.target and key not in kept)
        with self._lock:
            self._models[_key(ready)] = model

    def unload(self, matches: Callable[[Target], bool]) -> list[Target]:
        return self._drop(key for key, model in self._models.items() if matches(model.target))

    def release(self, matches: Callable[[Target], bool]) -> list[Target]:
        """Unloads the matching models that only studies have used."""
        models = self._models.items()
        return self._drop(key for key, model in models if model.served_at is None and matches(model.target))

    def make_room(
        self, job: Job, target: Target, needed: int, own: Collection[ModelKey], others: Collection[ModelKey]
    ) -> bool:
        """Unloads models until `needed` bytes fit. It spares this work's models (`own`) and other work's (`others`).

        Returns False, with nothing unloaded, if this work must wait for the other work to end.
        """
        free = free_memory(self.memory)
        if needed > (at_best := free + self._bytes_of(key for key in self._models if key not in own)):
            raise LoadFailed(
                f"There is too little memory for {target}: it needs about {format_size(needed)}, and other programs "
                f"leave {format_size(at_best)}. Close some, or choose a lower precision.",
                OUT_OF_MEMORY,
            )
        idle = [key for key in self._models if key not in own and key not in others]
        is_contested = any(key in self._models and key not in own for key in others)
        if is_contested and needed > min(free, self.spare_bytes()) + self._bytes_of(idle):
            return False
        self._unload_until(job, lambda: needed <= self._room(budgeted=True), idle)
        return True

    def make_room_for_study(self, job: Job, what: str, needed: int, own: Collection[ModelKey], budgeted: bool) -> None:
        """Frees `needed` bytes without unloading a model that is in use, or raises a ModelError that names such models.

        Pass `budgeted=False` for a separate process, whose memory does not count against the budget.
        """
        in_use = [key for key in self._models if key in self._in_use() and key not in own]
        idle = [key for key in self._models if key not in in_use and key not in own]
        if needed <= (room := self._room(budgeted) + self._bytes_of(idle)):
            return self._unload_until(job, lambda: needed <= self._room(budgeted), idle)
        names = ", ".join(str(self._models[key].target) for key in in_use)
        way_out = f"Unload {names}, which is in use, and try again." if in_use else "Close other programs."
        message = f"{what} needs about {format_size(needed)}, and {format_size(max(room, 0))} is free. {way_out}"
        raise ModelError(message, OUT_OF_MEMORY)

    def kv_room(self) -> int:
        """Returns the bytes left for KV caches. A loaded model's estimate includes the cache of a typical chat."""
        models = list(self._models.values())
        return self.spare_bytes() + TYPICAL_CONTEXT_TOKENS * sum(model.kv_token_bytes for model in models)

    def kept_prefix_bytes(self) -> int:
        return sum(model.prefix_cache.kept_tokens * model.kv_token_bytes for model in self._models.values())

    def make_room_for_kv(self, job: Job, fits: Callable[[], bool], serves: bool) -> None:
        """Clears prefix caches, and then unloads idle models, until the KV caches of the running work fit."""
        for model in self._models.values():
            if not fits():
                model.prefix_cache.clear()
        spared = self.pinned if serves else self._in_use()
        self._unload_until(job, fits, [key for key in self._models if key not in spared])

    def _in_use(self) -> set[ModelKey]:
        since = time.monotonic() - IN_USE_S
        return self.pinned | {key for key, model in self._models.items() if (model.served_at or since) > since}

    def _room(self, budgeted: bool) -> int:
        free = free_memory(self.memory)
        return min(free, self.spare_bytes()) if budgeted else free

    def _unload_until(self, job: Job, fits: Callable[[], bool], idle: list[ModelKey]) -> None:
        for key in idle:
            if fits():
                return
            job.report("load", f"Unloading {self._models[key].target} to make room")
            self._drop([key])

    def _bytes_of(self, keys: Iterable[ModelKey]) -> int:
        return sum(model.memory_bytes or 0 for key in keys if (model := self._models.get(key)))

    def _drop(self, keys: Iterable[ModelKey]) -> list[Target]:
        unpinned = [key for key in keys if key not in self.pinned]
        with self._lock:
            dropped = [self._models.pop(key) for key in unpinned]
        targets = [model.target for model in dropped]
        while dropped:
            dropped.pop().backend.close()
        if targets:
            log.debug("Unloaded %s", ", ".join(map(str, targets)))
            self._collect_garbage()
        return targets

    def _collect_garbage(self) -> None:
        gc.collect()
        release_memory(self.memory)


def keys_of(placed: Placed) -> list[ModelKey]:
    """Returns the keys of a model and its draft."""
    return [_key(ready) for ready, _ in placed.needs]


def _key(ready: ReadyModel) -> ModelKey:
    files = ready.files
    return files.target, ready.source.revision, files.folder, ready.tokenizer_folder, files.threads, files.kernel
