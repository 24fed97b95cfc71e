"""Requests that run together on one worker, and that others can join between two steps."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from tokenpace.engine.decoding.model import LoadedModel
from tokenpace.engine.decoding.step import step
from tokenpace.engine.serving.generation import Generation, settle

MAX_SHARED_REPLIES = 32


@dataclass(eq=False)
class Ticket:
    replies: int
    state_bytes: int
    """An estimate of their KV cache."""
    is_loaded: Callable[[], bool]
    start: Callable[[], Generation]
    future: "Future[None]" = field(default_factory=Future)


class SharedTurn:
    def __init__(self, spare_bytes: Callable[[], int]) -> None:
        self._spare_bytes = spare_bytes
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
            ticket = self._waiting[0]
            if self._running and not ticket.future.cancelled() and not self._has_room(ticket):
                self.full = True
                return
            if not self._waiting.popleft().future.set_running_or_notify_cancel():
                continue
            try:
                self._running[ticket] = ticket.start()
            except BaseException as error:  # a panic in a Rust library is no Exception
                ticket.future.set_exception(error)
            for generation in self._running.values():  # even a request that was refused has held the others up
                generation.contended |= generation is not self._running.get(ticket) or len(self._running) > 1

    def _has_room(self, ticket: Ticket) -> bool:
        """Loading a model would freeze the running replies, so a request that needs one waits for them."""
        replies = ticket.replies + sum(len(generation.tracks) for generation in self._running.values())
        state_bytes = ticket.state_bytes + sum(other.state_bytes for other in self._running)
        # A pool that grows is there twice for a moment.
        return replies <= MAX_SHARED_REPLIES and 2 * state_bytes <= self._spare_bytes() and ticket.is_loaded()

    def _step(self) -> None:
        by_model: dict[LoadedModel, list[Generation]] = {}
        for generation in self._running.values():
            by_model.setdefault(generation.turn.model, []).append(generation)
        for model, generations in by_model.items():
            step(model, [track for generation in generations for track in generation.tracks])
            settle([generation for generation in generations if generation.tracks])
        for ticket in [ticket for ticket, generation in self._running.items() if not generation.tracks]:
            del self._running[ticket]
            ticket.future.set_result(None)
