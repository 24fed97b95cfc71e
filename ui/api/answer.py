"""From the engine's events to one response, whole or as server-sent events."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from tokenpace.engine.core.errors import Cancelled
from tokenpace.engine.core.events import Delta, Event, Finished, Refused, Started
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.hosting.redaction import redact_paths
from tokenpace.engine.hosting.served import ServedTargets
from tokenpace.ui.api.bodies import Body
from tokenpace.ui.api.errors import ApiError


class ServerEvent(NamedTuple):
    data: str
    name: str | None = None


class Answer(ABC):
    """Each protocol says what to send for the events that this has noted."""

    def __init__(self, asked: Body, requests: Sequence[Request], served: ServedTargets) -> None:
        self.requests = requests
        self._asked = asked
        self._served = served
        self._created = int(time.time())
        self._model = served.public_name(requests[0].target)
        self._prompts: dict[int, str] = {}
        self._runs: dict[int, Run] = {}

    @property
    def complete(self) -> bool:
        return len(self._runs) == len(self.requests)

    def note(self, event: Event) -> None:
        """Raises if a choice has failed: the protocol has no way to fail only one."""
        if isinstance(event, Refused):
            raise event.error
        if isinstance(event, Started):
            self._model = self._served.public_name(event.target)
            self._prompts[event.index] = event.prompt
        elif isinstance(event, Finished):
            if event.run.finish_reason == "cancelled":
                raise Cancelled
            if event.run.finish_reason == "error":
                message = redact_paths(event.run.error or "The model failed.", self._served.folders())
                raise ApiError(502 if event.run.remote else 500, message)
            self._runs[event.index] = event.run

    @abstractmethod
    def add(self, event: Delta | Finished) -> list[ServerEvent]:
        """What a stream sends for it; nothing, if the request is not streamed."""

    @abstractmethod
    def whole(self) -> str: ...

    @abstractmethod
    def ending(self, failure: ApiError | None) -> list[ServerEvent]:
        """The last that a stream sends."""

    def _warnings(self, runs: Sequence[Run]) -> list[str]:
        if not runs:
            return []
        warnings = dict.fromkeys([*self._asked.warnings(), *(warning for run in runs for warning in run.warnings)])
        return [redact_paths(warning, self._served.folders()) for warning in warnings]
