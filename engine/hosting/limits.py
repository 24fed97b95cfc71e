"""What one visitor of a public server may ask for, and how often."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeVar

from pydantic import Field

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.image_files import ImageLimits
from tokenpace.engine.core.units import count
from tokenpace.engine.core.validation import Validated

REMEMBERED_CLIENTS = 10_000
Count = Annotated[int, Field(ge=1, le=10**9)]
Work = TypeVar("Work")


class Limits(Validated):
    """docs/public.md describes them."""

    prompt_characters: Count = 16_000
    reply_tokens: Count = 512
    upload_bytes: Count = 1_000_000
    pictures: Count = 4
    picture_bytes: Count = 5_000_000
    picture_pixels: Count = 16_000_000
    schema_depth: Count = 16
    queue_length: Count = 32
    requests_at_once: Count = 4
    requests_per_minute: Count = 30
    batch_replies: Count = 16
    evaluation_replies: Count = 100
    bench_tokens: Count = 10_000
    measurements: Count = 3  # each takes minutes, and one of quality a gigabyte of disk
    measurements_each: Count = 1
    kept_studies: Count = 1_000
    kept_studies_each: Count = 100
    kept_runs: Count = 200_000
    kept_chats: Count = 50_000
    kept_picture_bytes: Count = 1_000_000_000
    kept_picture_bytes_each: Count = 50_000_000
    history_views_per_minute: Count = 120

    @property
    def for_a_picture(self) -> ImageLimits:
        return ImageLimits(self.picture_bytes, self.picture_pixels, self.pictures)


@dataclass(frozen=True)
class Caller:
    owner: str
    """A hash, under which their runs and chats are stored."""
    client: str
    """What their requests are counted against: a login or an address, since a new cookie costs nothing."""
    name: str | None = None
    """If they have logged in."""


class Busy(TokenpaceError):
    """The same request can succeed later."""

    def __init__(self, message: str, retry_s: int) -> None:
        super().__init__(f"{message} Try again in {retry_s} s.")
        self.retry_s = retry_s


class Rate:
    """A token bucket for each client, which holds a minute's worth."""

    def __init__(self, per_minute: int, what: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._per_minute, self._what, self._clock = per_minute, what, clock
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()
        self._lock = threading.Lock()

    def check(self, client: str) -> float:
        """What the client has left. Raises Busy if that is nothing."""
        now = self._clock()
        left, at = self._buckets.get(client, (self._per_minute, now))
        left = min(self._per_minute, left + (now - at) * self._per_minute / 60)
        if left < 1:
            message = f"You have reached this server's limit of {self._per_minute:,} {self._what} a minute."
            raise Busy(message, math.ceil((1 - left) * 60 / self._per_minute))
        return left

    def charge(self, client: str) -> None:
        with self._lock:
            self._buckets[client] = self.check(client) - 1, self._clock()
            self._buckets.move_to_end(client)
            if len(self._buckets) > REMEMBERED_CLIENTS:
                self._buckets.popitem(last=False)


class _Admitted(NamedTuple):
    client: str
    owner: str | None
    is_over: Callable[[], bool]
    measurement: bool


class Admission:
    """Counts the work that is running or waiting, and starts more only if there is room."""

    RETRY_S = 5

    def __init__(self, limits: Limits) -> None:
        self.rate = Rate(limits.requests_per_minute, "requests")
        self.history_rate = Rate(limits.history_views_per_minute, "views of the history")
        self._limits = limits
        self._open: list[_Admitted] = []
        self._lock = threading.Lock()

    def admit(
        self,
        client: str,
        start: Callable[[], tuple[Work, Callable[[], bool]]],
        measurement: bool = False,
        owner: str | None = None,
    ) -> Work:
        """`start` gives the work, and a way to ask whether it is over."""
        limits = self._limits
        with self._lock:
            self._open = [each for each in self._open if not each.is_over()]
            if sum(each.client == client for each in self._open) >= limits.requests_at_once:
                raise Busy(f"You have reached the limit of {limits.requests_at_once} under way at once.", self.RETRY_S)
            if len(self._open) >= limits.queue_length:
                raise Busy(f"The queue is full: its limit is {limits.queue_length:,}.", self.RETRY_S)
            if measurement:
                self._check_measurements(client, owner)
            self.rate.charge(client)
            work, is_over = start()
            self._open.append(_Admitted(client, owner, is_over, measurement))
        return work

    def _check_measurements(self, client: str, owner: str | None) -> None:
        limits, measuring = self._limits, [each for each in self._open if each.measurement]
        if len(alike := [each for each in measuring if each.client == client]) >= limits.measurements_each:
            limit = count(limits.measurements_each, "measurement")
            if all(each.owner == owner for each in alike):
                raise Busy(f"You can have {limit} under way at a time. Wait for yours, or cancel it.", 60)
            raise Busy(f"Someone at your network address is measuring, and an address can have {limit} at a time.", 60)
        if len(measuring) >= limits.measurements:
            limit = count(limits.measurements, "measurement")
            raise Busy(f"Other visitors are measuring, and this server takes {limit} at a time.", 60)
