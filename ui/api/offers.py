"""Which targets a request may use. Its name for one is only compared with these, never opened or looked up."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tokenpace.engine.engine import Engine
from tokenpace.engine.errors import InputError, TokenpaceError
from tokenpace.engine.models.offline import OfflineLibrary
from tokenpace.engine.models.placement import choose
from tokenpace.engine.presets import ModelPreset
from tokenpace.engine.target import AUTO, Target
from tokenpace.ui.api.errors import ApiError


class Offers:
    def __init__(self, engine: Engine, named: Sequence[Target]) -> None:
        self._engine = engine
        self._library = OfflineLibrary(engine.router.local.host, engine.home)
        self._named = [(t, t.model if t.remote else engine.models.full_name(t.model)) for t in named]
        self._folders: dict[str, str] = {}
        """A model's folder → the name that callers know it by."""
        self._name_folders(model for _, model in self._named)

    def ids(self) -> list[str]:
        """Those named at start-up come first."""
        presets = self._engine.presets.load()
        named = [replace(target, model=model) for target, model in self._named]
        stored = [
            option.target
            for model in self._stored_models()
            for option, ready in self._library.options(presets.model(model)).items()
            if ready
        ]
        return list(dict.fromkeys(self.public_name(str(target)) for target in named + stored))

    def resolve(self, name: str) -> Target:
        try:
            wanted = Target.parse(name)
        except InputError:
            raise _not_found() from None
        presets = self._engine.presets.load()
        preset = presets.model(wanted.model)
        # What the operator typed after -m works too, even if it is a path.
        named = [(t, m) for t, m in self._named if t.model == preset.model or self._is_called(m, wanted, preset)]
        for target, _ in named:
            if _covers(wanted, target):
                return target
        models = [model for target, model in named if not target.remote] or [
            model for model in self._stored_models() if self._is_called(model, wanted, preset)
        ]
        for model in models:
            # Presets can share a model and differ in template, so one that was asked for keeps its name.
            spelling = wanted.model if wanted.model in presets.models and preset.model == model else model
            options = self._library.options(presets.model(spelling))
            if any(ready and _covers(wanted, option.target) for option, ready in options.items()):
                usable = [o if ready else replace(o, unavailable="not stored") for o, ready in options.items()]
                with contextlib.suppress(TokenpaceError):
                    return replace(choose(wanted, usable).target, model=spelling)
        raise _not_found()

    def preload(self, target: Target) -> None:
        """Loads the target if it is stored. Whatever is wrong with it is reported when it is first used."""
        if target.remote:
            return
        with contextlib.suppress(TokenpaceError):
            options = self._library.options(self._engine.presets.load().model(target.model))
            if options and options[choose(target, list(options))]:
                list(self._engine.models.load(str(target)))

    def public_name(self, full_target: str) -> str:
        model, at, placement = full_target.rpartition("@")
        self._name_folders([model])
        name = f"{self._folders.get(model, model)}{at}{placement}"
        return name.removesuffix(f"/{AUTO}").removesuffix(f"@{AUTO}")

    def folders(self) -> dict[str, str]:
        """What a message must not show, and what it shows instead."""
        from huggingface_hub import constants

        return {str(self._engine.home): "…", constants.HF_HUB_CACHE: "…", **self._folders}

    def _stored_models(self) -> list[str]:
        converted = [conversion.model for conversion, _ in self._library.store.entries()]
        models = sorted({*converted, *(source.name for source in self._library.catalog.known())})
        self._name_folders(models)
        return models

    def _name_folders(self, models: Iterable[str]) -> None:
        for model in models:
            if Path(model).is_absolute() and model not in self._folders:
                name = Path(model).name.replace("@", "-")
                if name in self._folders.values():
                    name += f"-{hashlib.sha256(os.fsencode(model)).hexdigest()[:6]}"
                self._folders = {**self._folders, model: name}  # replaced whole, as other threads read it

    def _is_called(self, model: str, wanted: Target, preset: ModelPreset) -> bool:
        by_preset = preset.model == model and preset.model != wanted.model
        return by_preset or wanted.model == self._folders.get(model, model)


def _covers(wanted: Target, offered: Target) -> bool:
    return wanted.device in (AUTO, offered.device, offered.device_kind) and wanted.precision in (
        AUTO,
        offered.precision,
    )


def _not_found() -> ApiError:
    return ApiError(
        404,
        "This server has no such model. GET /v1/models lists those that it has; "
        "its operator can add one with `tokenpace models convert` or `tokenpace serve -m`.",
        "model",
        "model_not_found",
    )
