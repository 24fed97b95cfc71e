"""The limits of a public server, and the rate limiters and counters that enforce them."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeVar

from pydantic import Field

from tokenpace.engine.core.attachments import FILE_LIMITS, FileLimits
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.images import ImageLimits
from tokenpace.engine.core.units import count
from tokenpace.engine.core.validation import Validated

REMEMBERED_CLIENTS = 10_000
UNPACKED_TIMES = 8  # a compressed upload may decompress to this many times `upload_bytes`
FILE_READING_S = 3  # reading a PDF takes processor time from everyone's replies
TOKEN_COUNTS_PER_REQUEST = 20  # the page counts a message several times while it is typed
_REFUSALS = {
    "prompt_characters": "The prompt has {amount:,} characters, with any earlier turns, stops and schema; this "
    "server's limit is {limit:,}. Shorten it, or start a new chat.",
    "reply_tokens": "A reply can have {limit:,} tokens on this server, not {amount:,}. Ask for fewer.",
    "schema_depth": "The schema is nested {amount} deep; this server's limit is {limit}.",
    "batch_replies": "This server writes at most {limit:,} replies to one request. Ask for fewer.",
    "evaluation_replies": "An evaluation can have {limit:,} replies on this server: cases times targets times prompts. "
    "Choose fewer.",
    "bench_tokens": "{work} would read and write about {amount:,} tokens; this server's limit is {limit:,}. {way_out}",
}
Count = Annotated[int, Field(ge=1, le=10**9)]
Work = TypeVar("Work")


class Limits(Validated):
    """The limits of a public server. A client is a login, or else a network address."""

    prompt_characters: Count = 16_000
    """The most characters in a prompt, with its earlier turns, system prompt, tools, stops and schema."""
    reply_tokens: Count = 512
    """The most tokens in one reply."""
    upload_bytes: Count = 1_000_000
    """The largest file. A compressed one, such as .xlsx or .gz, may unpack to 8 times as much."""
    pictures: Count = 4
    """The most pictures in a prompt, with its earlier turns. Each counts as 1,000 of `bench_tokens`."""
    picture_bytes: Count = 5_000_000
    """The largest picture in bytes, which also bounds all the pictures of one message together."""
    picture_pixels: Count = 16_000_000
    """The most pixels in one picture."""
    schema_depth: Count = 16
    """The deepest nesting of objects and lists in a JSON schema or a tool's parameters."""
    queue_length: Count = 32
    """The most requests that are running or waiting, of all clients together."""
    requests_at_once: Count = 4
    """The most requests of one client that are running or waiting."""
    requests_per_minute: Count = 30
    """The most messages, comparisons, batches, measurements, uploads and exports of one client in a minute."""
    batch_replies: Count = 16
    """The most replies in a batch, a quality measurement or one API request."""
    evaluation_replies: Count = 100
    """The most replies in an evaluation: its cases times its targets times its prompts."""
    bench_tokens: Count = 10_000
    """The most tokens that a benchmark, or any request for several replies, may read and write."""
    measurements: Count = 3
    """The most benchmarks, quality measurements and evaluations that are running or waiting, of all clients."""
    measurements_each: Count = 1
    """The most measurements of one client that are running or waiting."""
    kept_studies: Count = 1_000
    """How many stored results of visitors are kept. The one that changed longest ago is deleted first."""
    kept_studies_each: Count = 100
    """How many results one client keeps of those since the server started, so that nobody pushes out the others'."""
    kept_runs: Count = 200_000
    """How many runs of visitors are kept. The oldest are deleted first."""
    kept_chats: Count = 50_000
    """How many chats of visitors are kept. The oldest are deleted first."""
    kept_picture_bytes: Count = 1_000_000_000
    """How many bytes of visitors' pictures are kept. The oldest go, with the runs, chats and results that hold them."""
    kept_picture_bytes_each: Count = 50_000_000
    """How many bytes of pictures are kept for one visitor."""
    history_views_per_minute: Count = 120
    """The most plots and groupings of History that one client can ask for in a minute."""

    def check(self, name: str, amount: int, field: str | None = None, **words: str) -> None:
        """Raises an InputError if the amount is over the limit of this name. The `words` fill in its message."""
        if amount > (limit := getattr(self, name)):
            raise InputError(_REFUSALS[name].format(amount=amount, limit=limit, **words), "over_limit", field=field)

    @property
    def for_a_picture(self) -> ImageLimits:
        return ImageLimits(self.picture_bytes, self.picture_pixels, self.pictures)

    @property
    def unpacked_bytes(self) -> int:
        return UNPACKED_TIMES * self.upload_bytes

    @property
    def for_a_file(self) -> FileLimits:
        return FileLimits(
            min(self.upload_bytes, FILE_LIMITS.bytes),
            min(self.unpacked_bytes, FILE_LIMITS.unpacked_bytes),
            min(self.prompt_characters, FILE_LIMITS.characters),
            FILE_READING_S,
        )


@dataclass(frozen=True)
class Caller:
    """The sender of a request to the server."""

    owner: str
    """The hash under which this caller's runs and chats are stored."""
    client: str
    """The login or network address that limits are counted against, since a new cookie costs nothing."""
    name: str | None = None
    """The user's name, if they have logged in."""


class Busy(TokenpaceError):
    """The server is refusing the request for the moment, and may accept it after `retry_s` seconds."""

    code = "busy"

    def __init__(self, message: str, retry_s: int) -> None:
        super().__init__(f"{message} Try again in {retry_s} s.")
        self.retry_s = retry_s


class Rate:
    """Limits how often each client may do something, with a token bucket that holds one minute's allowance."""

    def __init__(self, per_minute: int, what: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._per_minute, self._what, self._clock = per_minute, what, clock
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()
        self._lock = threading.Lock()

    def check(self, client: str) -> float:
        """Returns the allowance that the client has left, or raises Busy if there is none."""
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
        self.counting_rate = Rate(TOKEN_COUNTS_PER_REQUEST * limits.requests_per_minute, "token counts")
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
        """Calls `start`, or raises Busy. `start` returns the work, and a function that says whether it has ended."""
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

    @contextmanager
    def admitted(self, client: str) -> Iterator[None]:
        """Counts the block as one of the client's requests for as long as it runs, or raises Busy."""
        ended = threading.Event()
        self.admit(client, lambda: (None, ended.is_set))
        try:
            yield
        finally:
            ended.set()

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
