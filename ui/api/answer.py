"""The base of each protocol's answer, which turns the engine's events into one response or a stream."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from tokenpace.engine.core.errors import Cancelled
from tokenpace.engine.core.events import Delta, Event, Finished, Refused, Started
from tokenpace.engine.core.notices import by_severity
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
    """Follows the events of one request. A subclass says what its protocol sends for them."""

    def __init__(self, asked: Body, requests: Sequence[Request], served: ServedTargets) -> None:
        self.requests = requests
        self._asked = asked
        self._served = served
        self._created = int(time.time())
        self._model = served.public_name(requests[0].target)
        self._started: dict[int, Started] = {}
        self._runs: dict[int, Run] = {}

    @property
    def complete(self) -> bool:
        return len(self._runs) == len(self.requests)

    def note(self, event: Event) -> None:
        """Records an event, and raises if a choice has failed, since no protocol can fail only one."""
        if isinstance(event, Refused):
            raise event.error
        if isinstance(event, Started):
            self._model = self._served.public_name(event.target)
            self._started[event.index] = event
        elif isinstance(event, Finished):
            if event.run.finish_reason == "cancelled":
                raise Cancelled
            if event.run.finish_reason == "error":
                message = redact_paths(event.run.error or "The model failed.", self._served.folders())
                raise ApiError(502 if event.run.remote else 500, message)
            self._runs[event.index] = event.run

    @abstractmethod
    def add(self, event: Delta | Finished) -> list[ServerEvent]:
        """Adds an event to the answer, and returns what a stream sends for it, or nothing if there is no stream."""

    @abstractmethod
    def whole(self) -> str: ...

    @abstractmethod
    def ending(self, failure: ApiError | None) -> list[ServerEvent]:
        """Returns the last events of a stream."""

    def _warnings(self, runs: Sequence[Run]) -> list[str]:
        if not runs:
            return []
        of_files = (w for message in self.requests[0].messages for file in message.files for w in file.warnings)
        warnings = by_severity([*self._asked.warnings(), *of_files, *(w for run in runs for w in run.warnings)])
        return [redact_paths(warning, self._served.folders()) for warning in warnings]
