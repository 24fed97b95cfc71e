"""Which targets a request may use. Its name for one is only compared with these, never opened or looked up."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.target import AUTO, Target, covers_placement
from tokenpace.engine.engine import Engine
from tokenpace.engine.hosting.menu import Menu, NotOffered
from tokenpace.engine.hosting.redaction import FolderNames
from tokenpace.engine.models.placement import choose
from tokenpace.engine.presets import ModelPreset
from tokenpace.engine.serving.offline import OfflineLibrary
from tokenpace.ui.api.errors import ApiError


class Offers:
    def __init__(self, engine: Engine, named: Sequence[Target], menu: Menu | None = None) -> None:
        """The `menu` is preparing those that were named."""
        self._engine, self._preparing = engine, menu
        self._library = OfflineLibrary(engine.router.local.placer, engine.home)
        self._named = [(t, t.model if t.remote else engine.models.full_name(t.model)) for t in named]
        self._names = FolderNames(engine.home)
        self._names.add(model for _, model in self._named)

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
            if covers_placement(wanted, target):
                self._check_ready(target)
                is_preset = wanted.model in presets.models and not target.remote
                return replace(target, model=wanted.model) if is_preset else target
        models = [model for target, model in named if not target.remote] or [
            model for model in self._stored_models() if self._is_called(model, wanted, preset)
        ]
        for model in models:
            # Presets can share a model and differ in template, so one that was asked for keeps its name.
            spelling = wanted.model if wanted.model in presets.models and preset.model == model else model
            options = self._library.options(presets.model(spelling))
            if any(ready and covers_placement(wanted, option.target) for option, ready in options.items()):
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
        self._names.add([model])
        name = f"{self._names.of(model)}{at}{placement}"
        return name.removesuffix(f"/{AUTO}").removesuffix(f"@{AUTO}")

    def folders(self) -> dict[str, str]:
        return self._names.replacements()

    def _check_ready(self, named: Target) -> None:
        if menu := self._preparing:
            model = named.model if named.model in self._engine.presets.load().models else dict(self._named)[named]
            menu.resolve(menu.name_of(replace(named, model=model)))

    def _stored_models(self) -> list[str]:
        converted = [conversion.model for conversion, _ in self._library.store.entries()]
        models = sorted({*converted, *(source.name for source in self._library.catalog.known())})
        self._names.add(models)
        return models

    def _is_called(self, model: str, wanted: Target, preset: ModelPreset) -> bool:
        by_preset = preset.model == model and preset.model != wanted.model
        return by_preset or wanted.model == self._names.of(model)


class PublicOffers(Offers):
    """Only the operator's targets, whatever else is stored."""

    def __init__(self, engine: Engine, menu: Menu) -> None:
        super().__init__(engine, [])
        self._menu, self._names = menu, menu.names

    def ids(self) -> list[str]:
        return [offer.name for offer in self._menu.offers if offer.ready]

    def resolve(self, name: str) -> Target:
        try:
            self._menu.resolve(name)
        except NotOffered:
            raise _not_found() from None
        return Target.parse(self._menu.find(name).name)


def _not_found() -> ApiError:
    return ApiError(
        404,
        "This server has no such model. GET /v1/models lists those that it has; "
        "its operator can add one with `tokenpace models convert` or `tokenpace serve -m`.",
        "model",
        "model_not_found",
    )
