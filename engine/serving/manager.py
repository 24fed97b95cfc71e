"""This is `engine.models`, which checks, converts, loads, lists and removes models."""

import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.registry import DEFAULT_CONVERTER, provider_named, providers
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.devices import traits_of
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.precision import FP16, FP32
from tokenpace.engine.core.stream import Job, Jobs, Stream
from tokenpace.engine.core.target import AUTO, Target, covers_placement, without_url
from tokenpace.engine.models.inventory import StoredModel, check_destination, copy_out, list_stored, remove_stored
from tokenpace.engine.models.placement import Option, choose
from tokenpace.engine.serving.local import LocalServer
from tokenpace.engine.serving.pool import Resident

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelCheck:
    model: str
    revision: str
    parameters: int | None
    context_length: int | None
    download_bytes: int | None
    """The size of the weights, downloaded or not. It is None for a folder, or if the Hub does not say."""
    has_weights: bool
    """This is False for a model that is published only as an export, such as a GGUF file."""
    options: list[Option]
    stored: list[Target]
    """The options that need no download or conversion."""
    sampling: dict[str, Any] = field(default_factory=dict)
    """The contents of the model's generation_config.json, if it has one."""
    has_chat_template: bool = False
    """The model has a chat template of its own, or its preset names one."""
    base: str | None = None
    """For an adapter, the model that it is merged into."""
    quantised_with: str | None = None
    """The method of quantisation, if the weights were published quantised."""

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

    def is_encoder(self, model: str) -> bool:
        """Returns whether a stored model is a sentence encoder, which cannot write a reply. Nothing is fetched."""
        return self._placer.offline_library.find(model).is_encoder

    def check(self, model: str) -> ModelCheck:
        """Lists every device and precision for a model, without downloading its weights."""
        preset = self._presets.load().model(Target(model).model)
        source = self._library.find(preset.model)
        options = self._placer.options(source)
        stored = [o.target for o in options if not o.unavailable and self._library.is_stored(source, o.target)]
        return ModelCheck(
            source.name,
            source.revision,
            source.parameters,
            source.context_length,
            sum(_download_bytes(origin) for origin in source.origins if origin.on_hub) or None,
            bool(source.weight_files),
            options,
            stored,
            self._library.generation_config(source),
            bool(preset.template) or self._library.has_chat_template(source, preset.tokenizer),
            source.merged_from[0].name if source.merged_from else None,
            source.quantisation.label if source.quantisation else None,
        )

    def known(self) -> list[str]:
        """Returns the models that have been looked up or converted on this machine."""
        converted = (conversion.model for conversion, _ in self._library.store.entries())
        return sorted({*converted, *(source.name for source in self._library.catalog.known()), *self.elsewhere()})

    @staticmethod
    def elsewhere() -> list[str]:
        """Returns the models that other programs, such as Ollama, have stored here. They run without being copied."""
        return [name for provider in providers() for name in provider.stored_elsewhere()]

    @staticmethod
    def installable() -> dict[str, str]:
        """Returns each optional backend that is missing, with what it is for and what installing it takes."""
        return {provider.name: about for provider in providers() if (about := provider.installation())}

    def install(self, backend: str) -> Stream:
        """Installs an optional backend. If it is installed already, it is checked and repaired."""
        if not (provider := provider_named(backend)):
            raise InputError(
                f"There is no backend {backend!r}. Missing here: {', '.join(self.installable()) or 'none'}."
            )
        return self._jobs.start(provider.install)

    def ready(self, model: str) -> dict[Option, bool]:
        """Maps each option of a model on this machine to whether it can load with no download or conversion."""
        library, preset = self._placer.offline_library, self._presets.load().model(model)

        def is_ready(target: Target) -> bool:
            try:
                if is_stored := library.is_stored(source, target):
                    library.prepare(Job(), source, target, preset.tokenizer)  # it raises if a file is missing
                return is_stored
            except (TokenpaceError, OSError):
                log.debug("%s is not ready", target, exc_info=True)
                return False

        try:
            source = library.find(preset.model)
        except (TokenpaceError, OSError):
            log.debug("A model is not on this machine", exc_info=True)
            return {}
        return {option: option.problem is None and is_ready(option.target) for option in self._placer.options(source)}

    @staticmethod
    def for_conversion(text: str) -> Target:
        """Returns the target that `convert` and `export` take this text to mean."""
        target = Target.parse_local(text)
        has_it = target.precision == AUTO or traits_of(DEFAULT_CONVERTER).precision(target.precision)
        return replace(target, device=DEFAULT_CONVERTER) if target.device == AUTO and has_it else target

    def convert(self, target: str, *, tokenizer: str | None = None, update: bool = False) -> Stream:
        """Downloads and converts a model without loading it. `update` asks the Hub for a newer revision first."""
        wanted = self.for_conversion(target)
        return self._jobs.start(lambda job: self._placer.place(job, str(wanted), tokenizer, update=update))

    def load(self, target: str, *, tokenizer: str | None = None) -> Stream:
        wanted = Target.parse_local(target)
        return self._jobs.start(lambda job: self._local.load(job, self._placer.place(job, str(wanted), tokenizer)))

    def export(self, target: str, destination: str | os.PathLike[str]) -> Stream:
        """Copies a converted model to a folder that its runtime can open, converting it first if need be."""
        wanted = self.for_conversion(target)
        if not wanted.traits.converts:
            raise InputError(f"Only converted models are exported. Try {wanted.model}@{DEFAULT_CONVERTER}/int8.")
        check_destination(Path(destination))

        def work(job: Job) -> None:
            placed = self._placer.place(job, str(wanted))
            files = placed.ready.files
            if files.weights[0] in placed.ready.source.exports.values():  # one file, in a folder that holds others too
                raise InputError(f"{files.folder / files.weights[0]} is ready as it is, and needs no export. Copy it.")
            copy_out(placed.ready, Path(destination))

        return self._jobs.start(work)

    def loaded(self) -> list[Resident]:
        return self._local.residents()

    def unload(self, target: str | None = None) -> list[Target]:
        """Unloads the models that match the target, or all of them. `auto` matches any device or precision."""
        wanted = None if target is None else self._named(target)
        return self._local.unload(lambda loaded: wanted is None or _covers(wanted, loaded))

    def release(self, target: str) -> None:
        """Unloads a model that a study has finished with, unless a chat, a program or `load` has also asked for it."""
        wanted = self._named(target)
        self._local.release(lambda loaded: _covers(wanted, loaded))

    def stored(self, target: str | None = None) -> list[StoredModel]:
        everything = list_stored(self._library)
        if target is None:
            return everything
        wanted = self._named(target)
        return [
            stored
            for stored in everything
            if _covers(wanted, Target.recorded(stored.name) if stored.precision else Target(stored.model))
        ]

    def remove(self, stored: StoredModel) -> None:
        """Deletes a stored model. A download is deleted from the Hugging Face cache, which other programs share."""
        if stored.kind == "converted":
            converted = Target.recorded(stored.name)
            self._local.unload(lambda loaded: _covers(converted, loaded))
        remove_stored(self._library, stored)

    def full_name(self, model: str) -> str:
        """Returns the model's Hub id or absolute path, even if its folder has been deleted."""
        model = without_url(self._presets.load().model(model).model)
        if os.path.isfile(file := os.path.expanduser(model)):  # noqa: PTH111, PTH113
            return str(Path(file).parent.resolve() / Path(file).name)
        is_path = model.startswith((".", "~")) or os.path.isdir(model)  # noqa: PTH112 (pathlib's can raise)
        return os.path.realpath(os.path.expanduser(model)) if is_path else model  # noqa: PTH111

    def _named(self, text: str) -> Target:
        target = Target.parse_local(text)
        return replace(target, model=self.full_name(target.model))


def _download_bytes(source: Source) -> int:
    names = source.weight_files or source.adapter_files
    full = (source.config.get("dtype") or source.config.get("torch_dtype") or "float32") == "float32"
    listed = sum(source.files[name] or 0 for name in names)
    return listed or (source.weight_bytes(FP32 if full else FP16) if names else 0) or 0


def _covers(wanted: Target, actual: Target) -> bool:
    return wanted.model == actual.model and covers_placement(wanted, actual)
