"""From a target's name to files that are ready to load, on a device that can run them."""

import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.devices import Device, find_devices
from tokenpace.engine.core.errors import InputError, ModelError, TokenpaceError
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.models.child import TaskFailed
from tokenpace.engine.models.library import ModelLibrary, ReadyModel
from tokenpace.engine.models.placement import Option, choose, list_options
from tokenpace.engine.models.source import Source
from tokenpace.engine.presets import Presets, PresetStore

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


class Placer:
    def __init__(self, home: Path, presets: PresetStore, memory_budget: int, trust_remote_code: bool) -> None:
        self.library = ModelLibrary(home, trust_remote_code)
        self.memory_budget = memory_budget
        self._presets = presets
        self._lock = threading.Lock()
        self._devices: list[Device] | None = None
        self._unconvertible: dict[tuple[str, str], str] = {}

    def devices(self) -> list[Device]:
        with self._lock:
            if self._devices is None:
                self._devices = find_devices()
            return list(self._devices)

    def device_of(self, placed: Placed) -> Device:
        return next(device for device in self.devices() if device.name == placed.option.target.device)

    def budget(self, device: Device) -> int:
        return int(device.memory_bytes * GPU_BUDGET_SHARE) if device.memory_bytes else self.memory_budget

    def options(self, source: Source) -> list[Option]:
        return list_options(source, self.devices(), self.budget)

    def place(
        self, job: Job, target: str, tokenizer: str | None = None, threads: int | None = None, update: bool = False
    ) -> Placed:
        """Downloads and converts, if need be. `update` asks the Hub for a newer revision first."""
        presets = self._presets.load()
        placed = self._prepare(job, Target.parse_local(target), presets, tokenizer, update)
        if threads and placed.option.target.device not in ("cpu", "openvino"):
            raise InputError(f"A thread count applies only to the CPU, not to {placed.option.target}. Leave it out.")
        ready = replace(placed.ready, files=replace(placed.ready.files, threads=threads))
        return replace(placed, ready=ready, warnings=(*placed.warnings, *presets.problems))

    def place_again(self, job: Job, run: Run) -> Placed:
        """The very model that wrote a run."""
        placed = self.place(job, run.target, run.tokenizer, run.runtime.details.get("threads_asked"))
        if placed.ready.source.revision != run.revision or placed.recipe != run.runtime.details.get("recipe", {}):
            raise InputError(f"{run.target} has changed since this reply was written. Generate the reply again.")
        return placed

    def with_draft(self, job: Job, placed: Placed, name: str) -> Placed:
        wanted, target, device = Target.parse_local(name), placed.option.target, self.device_of(placed)
        wanted = replace(wanted, device=target.device) if wanted.device == AUTO else wanted
        draft = self.place(job, str(wanted), None, placed.ready.files.threads)
        if draft.option.target == target or self.device_of(draft).memory_pool != device.memory_pool:
            raise InputError(f"The draft must be a smaller model or precision, on {target.device} too.")
        both = replace(placed, draft=draft)
        if sum(size or 0 for _, size in both.needs) > self.budget(device):
            raise ModelError(f"There is too little memory for {target} and its draft together. Leave the draft out.")
        return both

    def _prepare(self, job: Job, target: Target, presets: Presets, tokenizer: str | None, update: bool) -> Placed:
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
