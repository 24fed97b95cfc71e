"""Requests that run together on one worker, and that others can join between two steps."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tokenpace.engine.decoding import step
from tokenpace.engine.loaded import LoadedModel

if TYPE_CHECKING:
    from tokenpace.engine.generation import Generation

MAX_SHARED_REPLIES = 32


@dataclass(eq=False)
class Ticket:
    replies: int
    fits: Callable[[list[LoadedModel]], bool]
    """Whether its models can be had without unloading these."""
    start: Callable[[list[LoadedModel]], "Generation"]
    """Loads what it needs, sparing these models."""
    future: "Future[None]" = field(default_factory=Future)


class SharedTurn:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[Ticket] = deque()
        self._running: dict[Ticket, Generation] = {}
        self._open = True
        self.full = False

    def join(self, ticket: Ticket) -> bool:
        """False once the turn is over."""
        with self._lock:
            if self._open:
                self._waiting.append(ticket)
            return self._open

    def run(self) -> None:
        """On the worker, until nobody is left."""
        while self._goes_on():
            try:
                self._admit()
                self._step()
            except BaseException as error:  # a fault of ours; no request may be left waiting for ever
                for ticket in list(self._running):
                    self._running.pop(ticket).abandon()
                    ticket.future.set_exception(error)

    def _goes_on(self) -> bool:
        with self._lock:
            self._open = bool(self._waiting or self._running)
            return self._open

    def _admit(self) -> None:
        """In order of arrival."""
        self.full = False
        while self._waiting:
            ticket, running = self._waiting[0], list(self._running.values())
            in_use = [model for other in running for model in other.turn.models]
            replies = ticket.replies + sum(len(other.tracks) for other in running)
            if running and not ticket.future.cancelled() and (replies > MAX_SHARED_REPLIES or not ticket.fits(in_use)):
                self.full = True
                return
            if not self._waiting.popleft().future.set_running_or_notify_cancel():
                continue
            for other in running:  # even a request that is then refused may have held them up
                other.contended = True
            try:
                self._running[ticket] = generation = ticket.start(in_use)
            except Exception as error:
                ticket.future.set_exception(error)
            else:
                generation.contended |= bool(running)

    def _step(self) -> None:
        by_model: dict[LoadedModel, list[Generation]] = {}
        for generation in self._running.values():
            by_model.setdefault(generation.turn.model, []).append(generation)
        for model, generations in by_model.items():
            step(model, [track for generation in generations for track in generation.tracks])
            delays = model.backend.take_delays()
            for generation in generations:
                if generation.tracks:
                    generation.settle(delays)
        for ticket in [ticket for ticket, generation in self._running.items() if not generation.tracks]:
            del self._running[ticket]
            ticket.future.set_result(None)
