"""Turns a target's name into files that are ready to load, on a device that can run them."""

import logging
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from tokenpace.engine.backends.architectures import why_no_images
from tokenpace.engine.backends.failures import LoadFailed
from tokenpace.engine.backends.provider import RECIPE_FILE, ReadyModel
from tokenpace.engine.backends.registry import as_installed, find_devices, provider_of
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.child import ChildFailed
from tokenpace.engine.core.devices import Device
from tokenpace.engine.core.errors import InputError, ModelError, StorageError, TokenpaceError
from tokenpace.engine.core.files import read_json, write_atomically
from tokenpace.engine.core.machine import describe_machine
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.models.hub import record_name
from tokenpace.engine.models.library import ModelLibrary
from tokenpace.engine.models.placement import Option, choose, list_options
from tokenpace.engine.presets import Presets, PresetStore

log = logging.getLogger(__name__)

GPU_BUDGET_SHARE = 0.9
# Memory estimates assume Tokenpace's kernel. Without it they grow by this factor, so a large model waits for its build.
_MEMORY_WITHOUT_KERNEL = 2.4


class Recommendation(BaseModel):
    """Names the target that `auto` takes for a model which has been measured on this machine."""

    format: Literal[1] = 1
    target: str
    revision: str
    recipe: dict[str, Any] | None
    """The recipe as it was when measured, since a preset can be edited."""
    threads: int | None = Field(ge=1)
    reason: str


@dataclass(frozen=True)
class Placed:
    """A placed model has its files on disk, and a device and precision to run on."""

    ready: ReadyModel
    option: Option
    warnings: tuple[str, ...] = ()
    draft: "Placed | None" = None
    automatic: "tuple[str, str | None] | None" = None
    """The target and tokenizer that were asked for, if `auto` chose the device."""
    reason: str | None = None
    """Says why `auto` chose this target, if it followed a measurement."""

    @property
    def needs(self) -> list[tuple[ReadyModel, int | None]]:
        """The models that must be in memory together, each with its estimated size."""
        return [(self.ready, self.option.memory_bytes), *(self.draft.needs if self.draft else ())]


class Placer:
    """Chooses the device and precision for a target, within each device's memory budget."""

    def __init__(self, home: Path, presets: PresetStore, memory_budget: int, trust_remote_code: bool) -> None:
        self.library = ModelLibrary(home, trust_remote_code)
        self.offline_library = ModelLibrary(home, trust_remote_code, offline=True)
        self.memory_budget = memory_budget
        self._presets = presets
        self._recommendations = home / "auto"
        self._lock = threading.Lock()
        self._devices: list[Device] | None = None
        # Failures are remembered only to spare `auto` the wait. Naming the device always tries again.
        self._failures: dict[tuple[Target, str], ModelError] = {}

    def devices(self) -> list[Device]:
        with self._lock:
            if self._devices is None:
                self._devices = find_devices()
            return list(map(as_installed, self._devices))

    def device_of(self, placed: Placed) -> Device:
        return next(device for device in self.devices() if device.name == placed.option.target.device)

    def budget(self, device: Device) -> int:
        return int(device.memory_bytes * GPU_BUDGET_SHARE) if device.memory_bytes else self.memory_budget

    def options(self, source: Source, presets: Presets | None = None) -> list[Option]:
        options = list_options(source, self.devices(), self.budget, (presets or self._presets.load()).recipes)
        if not (measured := self._recommendation(source)):
            return options
        return [self._marked(source, option, measured) for option in options]

    def recommend(self, source: Source, target: Target, threads: int | None, reason: str) -> None:
        """Makes `auto` take this target, for as long as it is stored and fits."""
        recipe, name = self.library.preparation_of(source, target).recipe, str(replace(target, model=source.name))
        measured = Recommendation(target=name, revision=source.revision, recipe=recipe, threads=threads, reason=reason)
        try:
            write_atomically(self._recommendation_file(source), measured.model_dump_json(indent=2))
        except OSError as error:
            raise StorageError(f"Cannot write to {self._recommendations}: {error.strerror}.") from error

    def _recommendation(self, source: Source) -> Recommendation | None:
        if not self._recommendations.is_dir() or not (path := self._recommendation_file(source)).is_file():
            return None
        try:
            found = Recommendation.model_validate_json(path.read_bytes())
        except (ValueError, OSError):
            log.info("%s cannot be read, so auto chooses by its own order", path, exc_info=True)
            return None
        return found if found.revision == source.revision else None

    def _recommendation_file(self, source: Source) -> Path:
        """Returns the file for this model on this machine, since machines can share a data folder."""
        return self._recommendations / f"{describe_machine()['id']}-{record_name(source.name)}"

    def _marked(self, source: Source, option: Option, measured: Recommendation) -> Option:
        holds = (
            str(option.target) == measured.target
            and option.problem is None
            and self.library.preparation_of(source, option.target).recipe == measured.recipe
            and self.library.is_stored(source, option.target)
        )
        return replace(option, reason=measured.reason, threads=measured.threads) if holds else option

    def place(
        self,
        job: Job,
        target: str,
        tokenizer: str | None = None,
        threads: int | None = None,
        update: bool = False,
        wait_for_kernel: bool = True,
    ) -> Placed:
        """Chooses a device and precision, and downloads and converts if need be. `update` looks for a newer revision.

        Without `wait_for_kernel`, the model runs with its runtime's own kernels while Tokenpace's is being compiled.
        """
        presets, wanted = self._presets.load(), Target.parse_local(target)
        if (precision := wanted.precision_record) and precision.base:
            presets.recipe(precision.name)  # for an unknown recipe, its error lists the known ones
        preset = presets.model(wanted.model)
        job.report("resolve", f"Looking up {preset.model}")
        source = self.library.find(preset.model, update)
        options = self.options(source, presets)
        option, ready, notices = self._prepare(job, source, wanted, options, tokenizer or preset.tokenizer)
        chosen, reason = option.target, option.reason if wanted.device == wanted.precision == AUTO else None
        if reason:
            log.info("auto chose %s: %s", chosen, reason)
            threads = threads or option.threads
        if threads and not chosen.traits.is_cpu:
            raise InputError(f"A thread count applies only to the CPU, not to {chosen}. Leave it out.")
        needs_kernel = (option.memory_bytes or 0) * _MEMORY_WITHOUT_KERNEL > self.memory_budget
        kernel = provider_of(chosen.device).kernel(job, chosen, wait=wait_for_kernel or needs_kernel)
        ready = replace(ready, files=replace(ready.files, threads=threads, kernel=kernel))
        automatic = (target, tokenizer) if wanted.device == AUTO else None
        return Placed(ready, option, (*notices, *ready.warnings, *presets.problems), automatic=automatic, reason=reason)

    def source_of(self, model: str) -> Source:
        """Looks up a model or a preset, without downloading its weights."""
        return self.library.find(self._presets.load().model(model).model)

    def check_sees(self, target: str) -> None:
        """Refuses a model that cannot see pictures. It reads only the config, so nothing is downloaded."""
        source = self.source_of(Target.parse_local(target).model)
        if why_not := why_no_images(source.config):
            raise InputError(f"{source.name} {why_not}")

    def fall_back(self, job: Job, placed: Placed, error: LoadFailed) -> Placed:
        """Returns the next choice if a GPU that `auto` chose could not load the model, and raises otherwise."""
        target = placed.option.target
        if not placed.automatic or not target.traits.own_memory:
            raise error
        log.info("auto passes over %s", target, exc_info=error)
        self._failures[target, placed.ready.source.revision] = LoadFailed(str(error))
        return self.place(job, *placed.automatic)

    def place_again(self, job: Job, run: Run) -> Placed:
        """Places the exact model that wrote a run, and refuses if its revision or recipe has changed."""
        placed = self.place(job, run.target, run.tokenizer, run.runtime.details.get("threads_asked"))
        files = placed.ready.files
        recipe = read_json(files.folder / RECIPE_FILE) if files.target.traits.converts else {}
        if placed.ready.source.revision != run.revision or recipe != run.runtime.details.get("recipe", {}):
            raise InputError(f"{run.target} has changed since this reply was written. Generate the reply again.")
        return placed

    def with_draft(self, job: Job, placed: Placed, name: str) -> Placed:
        wanted, target, device = Target.parse_local(name), placed.option.target, self.device_of(placed)
        wanted = replace(wanted, device=target.device) if wanted.device == AUTO else wanted
        draft = self.place(job, str(wanted), None, placed.ready.files.threads, wait_for_kernel=False)
        if draft.option.target == target or self.device_of(draft).memory_pool != device.memory_pool:
            raise InputError(f"The draft must be a smaller model or precision, on {target.device} too.")
        both = replace(placed, draft=draft)
        if sum(size or 0 for _, size in both.needs) > self.budget(device):
            raise ModelError(f"There is too little memory for {target} and its draft together. Leave the draft out.")
        return both

    def _prepare(
        self, job: Job, source: Source, wanted: Target, options: list[Option], tokenizer: str | None
    ) -> tuple[Option, ReadyModel, list[Notice]]:
        """Prepares the best option. `auto` moves on from a device that fails, and returns a notice for each."""
        option = choose(wanted, options)
        if wanted.device != AUTO:
            return option, self.library.prepare(job, source, option.target, tokenizer), []
        passed_over: dict[str, ModelError] = {}
        while True:
            if not (failure := self._known_failure(source, option.target)):
                try:
                    ready = self.library.prepare(job, source, option.target, tokenizer)
                    return option, ready, [_fell_back(*each, option.target.device) for each in passed_over.items()]
                except ChildFailed as error:
                    log.info("auto passes over %s", option.target, exc_info=True)
                    failure = self._failures[option.target, source.revision] = ChildFailed(str(error))
            passed_over[option.target.device] = failure
            try:
                option = choose(wanted, [other for other in options if other.target.device not in passed_over])
            except TokenpaceError:
                raise ModelError(str(next(iter(passed_over.values())))) from None

    def _known_failure(self, source: Source, target: Target) -> ModelError | None:
        failure = self._failures.get((target, source.revision)) or self.library.earlier_failure(source, target)
        converted_since = isinstance(failure, ChildFailed) and self.library.is_stored(source, target)
        return None if converted_since else failure


def _fell_back(device: str, failure: ModelError, chosen: str) -> Notice:
    what = f"converted for {provider_of(device).label}" if isinstance(failure, ChildFailed) else f"loaded on {device}"
    text = f"This model could not be {what}, so auto chose {provider_of(chosen).label} ({chosen})."
    return Notice(f"{text} Name @{device} to try again, and to see why.", "auto_fell_back", field="target")
