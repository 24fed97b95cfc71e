"""`engine.guide`: what a model would be like on this machine, with nothing downloaded."""

import logging
from dataclasses import dataclass
from functools import cache

from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.target import Target
from tokenpace.engine.history.history import History
from tokenpace.engine.models.placement import Option, choose
from tokenpace.engine.models.placer import Placer
from tokenpace.engine.models.recommended import Listing, recommended
from tokenpace.engine.models.search import search_hub
from tokenpace.engine.studies.advice.speeds import ExpectedSpeed, MemoryBandwidth, Speeds

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outlook:
    model: str
    about: str
    parameters: int | None
    download_bytes: int | None
    option: Option | None
    """What `auto` would choose, or else the smallest that is too large. None if it cannot run here at all."""
    speed: ExpectedSpeed | None


class ModelGuide:
    def __init__(self, placer: Placer, history: History) -> None:
        self._placer, self._history = placer, history
        self._bandwidth = MemoryBandwidth()

    def recommended(self) -> list[Outlook]:
        """It needs no network."""
        return self._outlooks(recommended())

    def search(self, words: str) -> list[Outlook]:
        return self._outlooks(search_hub(words))

    def speeds(self, model: str) -> dict[Target, ExpectedSpeed]:
        """For each way in which a model that has been checked can run here."""
        if (source := self._known(model)) is None:
            return {}
        speeds = self._speeds()
        usable = (option.target for option in self._placer.options(source) if not option.problem)
        return {target: speed for target in usable if (speed := speeds.of(source, target))}

    def _outlooks(self, listings: list[Listing]) -> list[Outlook]:
        speeds, outlooks = self._speeds(), []
        for each in listings:
            source = each.source
            option = _best(source.name, self._placer.options(source))
            speed = speeds.of(source, option.target) if option and option.fits else None
            outlooks.append(Outlook(source.name, each.about, source.parameters, each.download_bytes, option, speed))
        return outlooks

    def _speeds(self) -> Speeds:
        def parameters_of(model: str) -> int | None:
            source = self._known(model)
            return source.parameters if source and not source.experts else None

        return Speeds(self._history, cache(parameters_of), cache(self._bandwidth))

    def _known(self, model: str) -> Source | None:
        try:
            return self._placer.offline_library.find(model)
        except (TokenpaceError, OSError):
            log.debug("A model is no longer on this machine", exc_info=True)
            return None


def _best(model: str, options: list[Option]) -> Option | None:
    try:
        return choose(Target(model), options)
    except TokenpaceError:
        log.debug("%s cannot run here", model, exc_info=True)
        too_large = [option for option in options if not option.unavailable and option.fits is False]
        return min(too_large, key=lambda option: option.memory_bytes or 0, default=None)
