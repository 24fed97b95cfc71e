"""`engine.models`: what would fit, what is stored and what is loaded."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.stream import Job, Jobs, Stream
from tokenpace.engine.core.target import AUTO, Target, covers_placement
from tokenpace.engine.models.inventory import (
    StoredModel,
    check_destination,
    copy_out,
    list_stored,
    remove_stored,
)
from tokenpace.engine.models.memory import weight_bytes
from tokenpace.engine.models.placement import Option, choose
from tokenpace.engine.serving.local import LocalServer
from tokenpace.engine.serving.pool import Resident


@dataclass(frozen=True)
class ModelCheck:
    model: str
    revision: str
    parameters: int | None
    context_length: int | None
    download_bytes: int | None
    """Of the weights, whether or not they are here yet; None for a folder, or if the Hub does not say."""
    has_weights: bool
    """False for a model that is only an OpenVINO export."""
    options: list[Option]
    stored: list[Target]
    """The options that need no download or conversion."""

    def choose(self, device: str = AUTO, precision: str = AUTO) -> Option:
        return choose(Target.parse_local(str(Target(self.model, device, precision))), self.options)


class ModelManager:
    def __init__(self, local: LocalServer, jobs: Jobs) -> None:
        self._local = local
        self._placer = local.placer
        self._library = local.placer.library
        self._presets = local.presets
        self._jobs = jobs

    @property
    def memory_budget(self) -> int:
        return self._placer.memory_budget

    def check(self, model: str) -> ModelCheck:
        """Every device and precision for a model, without downloading its weights."""
        source = self._library.find(self._presets.load().model(Target(model).model).model)
        options = self._placer.options(source)
        stored = [o.target for o in options if not o.unavailable and self._library.is_stored(source, o.target)]
        size = None
        if source.on_hub and source.weight_files:
            full = (source.config.get("dtype") or source.config.get("torch_dtype") or "float32") == "float32"
            listed = sum(source.files[name] or 0 for name in source.weight_files)
            size = listed or weight_bytes(source, "fp32" if full else "fp16")
        return ModelCheck(
            source.name,
            source.revision,
            source.parameters,
            source.context_length,
            size,
            bool(source.weight_files),
            options,
            stored,
        )

    def convert(self, target: str, *, tokenizer: str | None = None, update: bool = False) -> Stream:
        """Download and convert without loading. `update` asks the Hub for a newer revision first."""
        wanted = on_openvino(target)
        return self._jobs.start(lambda job: self._placer.place(job, str(wanted), tokenizer, update=update))

    def load(self, target: str, *, tokenizer: str | None = None) -> Stream:
        wanted = Target.parse_local(target)

        def work(job: Job) -> None:
            self._local.use(job, self._placer.place(job, str(wanted), tokenizer), lambda lease: None)

        return self._jobs.start(work)

    def export(self, target: str, destination: str | os.PathLike[str]) -> Stream:
        """Copy the OpenVINO model to a folder that optimum-intel can open, converting it first if need be."""
        wanted = on_openvino(target)
        if wanted.device_kind != "openvino":
            raise InputError(f"Only OpenVINO models are exported. Try {wanted.model}@openvino/int8.")
        check_destination(Path(destination))

        def work(job: Job) -> None:
            placed = self._placer.place(job, str(wanted))
            copy_out(placed.ready.files.folder, Path(destination))

        return self._jobs.start(work)

    def loaded(self) -> list[Resident]:
        return self._local.residents()

    def unload(self, target: str | None = None) -> list[Target]:
        """Unload what matches the target, or everything. `auto` matches any device or precision."""
        wanted = None if target is None else self._named(target)
        return self._local.unload(lambda loaded: wanted is None or _covers(wanted, loaded))

    def stored(self, target: str | None = None) -> list[StoredModel]:
        everything = list_stored(self._library)
        if target is None:
            return everything
        wanted = self._named(target)
        return [
            stored
            for stored in everything
            if _covers(
                wanted,
                Target(stored.model, "openvino" if stored.precision else AUTO, stored.precision or AUTO),
            )
        ]

    def remove(self, stored: StoredModel) -> None:
        """A download goes from the Hugging Face cache, which other programs share."""
        if stored.kind == "converted":
            self.unload(stored.name)
        remove_stored(self._library, stored)

    def full_name(self, model: str) -> str:
        """The Hub id or absolute path, also of a folder that is no longer there."""
        model = self._presets.load().model(model).model
        is_path = model.startswith((".", "~")) or os.path.isdir(model)  # noqa: PTH112 (pathlib's can raise)
        return os.path.realpath(os.path.expanduser(model)) if is_path else model  # noqa: PTH111

    def _named(self, text: str) -> Target:
        target = Target.parse_local(text)
        return replace(target, model=self.full_name(target.model))


def on_openvino(text: str) -> Target:
    target = Target.parse_local(text)
    return replace(target, device="openvino") if target.device == AUTO else target


def _covers(wanted: Target, actual: Target) -> bool:
    return wanted.model == actual.model and covers_placement(wanted, actual)
