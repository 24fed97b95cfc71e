"""A batch on a remote target: so many requests under way at all times, and what that gave."""

import itertools
import queue
import statistics
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from tokenpace.engine.core.errors import Cancelled, InputError
from tokenpace.engine.core.events import Finished, Progress, Refused
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.stream import POLL_S, Stream
from tokenpace.engine.datasets.dialogue import Dialogue, Outcome
from tokenpace.engine.serving.remote.failures import EndpointFault

# Results leave in order, so later ones wait in memory for a slow one. This many rounds may, before sending pauses.
ROUNDS_AHEAD = 32


@dataclass(frozen=True)
class ConcurrencyPoint:
    concurrency: int
    requests: int
    failed: int
    tokens_per_second: float | None
    """From the first request's start to the last one's end."""
    latency_s: float | None
    """The median from sending a request, waits included, to its last text."""
    ttft_s: float | None


def share_out(total: int, levels: Sequence[int]) -> list[int]:
    """How many results each concurrency gets: in proportion, so that each runs about as many rounds."""
    if len(levels) > 1 and total < sum(levels):
        raise InputError(
            f"These concurrencies need {sum(levels):,} results or more between them, and the batch has {total:,}. "
            "Add prompts or samples, or choose lower ones."
        )
    ends = [total * reached // sum(levels) for reached in itertools.accumulate(levels)]
    return [end - start for start, end in itertools.pairwise([0, *ends])]


class SendWindow:
    """Sends the next request as soon as any one ends."""

    def __init__(self, start: Callable[[Request], Stream], concurrency: int, cancelled: threading.Event) -> None:
        self._start = start
        self._concurrency = concurrency
        self._cancelled = cancelled
        self._lock = threading.Lock()
        self._streams: set[Stream] = set()
        self._closed = False
        self._fault: BaseException | None = None
        self._progress: queue.SimpleQueue[Progress] = queue.SimpleQueue()
        self._latencies_s, self._first_tokens_s = array("d"), array("d")
        self._began = 0.0
        self._requests = self._failed = 0
        self.tokens = 0
        self.seconds = 0.0

    def run(self, dialogues: Iterable[Dialogue | InputError]) -> Generator[Progress | Outcome, None, None]:
        """The last outcome of each, in order."""
        with ThreadPoolExecutor(self._concurrency, "tokenpace-batch") as threads:
            futures = (threads.submit(self._converse, dialogue) for dialogue in dialogues)
            ahead: deque[Future[Outcome]] = deque()
            try:
                while True:
                    ahead.extend(itertools.islice(futures, self._concurrency * ROUNDS_AHEAD - len(ahead)))
                    if not ahead:
                        return
                    if self._cancelled.is_set():
                        raise Cancelled
                    while not self._progress.empty():
                        yield self._progress.get()
                    try:
                        ahead[0].exception(POLL_S)
                    except TimeoutError:
                        continue
                    yield ahead.popleft().result()
            finally:
                self.cancel()

    def cancel(self) -> None:
        with self._lock:
            self._closed = True
            for stream in self._streams:
                stream.cancel()

    def point(self) -> ConcurrencyPoint | None:
        """None if there were too few requests to reach the concurrency."""
        if self._requests < self._concurrency:
            return None
        latency_s, ttft_s = (statistics.median(s) if s else None for s in (self._latencies_s, self._first_tokens_s))
        rate = self.tokens / self.seconds if self.seconds else None
        return ConcurrencyPoint(self._concurrency, self._requests, self._failed, rate, latency_s, ttft_s)

    def _converse(self, dialogue: Dialogue | InputError) -> Outcome:
        if isinstance(dialogue, InputError):
            return Refused(dialogue)
        while dialogue.go_on(outcome := self._send(dialogue.request)):
            pass
        return outcome

    def _send(self, request: Request) -> Outcome:
        with self._lock:
            if self._closed or self._fault:
                raise self._fault or Cancelled
            self._streams.add(stream := self._start(request))
        try:
            for event in stream:
                self._began = self._began or time.perf_counter()  # not sooner: libraries load before the first event
                if isinstance(event, Finished | Refused):
                    outcome = event
                elif isinstance(event, Progress) and event.stage != "resolve":
                    self._progress.put(event)
        finally:
            with self._lock:
                self._streams.remove(stream)
        if isinstance(outcome, Refused) and isinstance(outcome.error, EndpointFault):
            self._fault = outcome.error  # those before it still finish, and no more are sent
            raise outcome.error
        if isinstance(outcome, Finished) and outcome.run.finish_reason == "cancelled":
            raise Cancelled
        self._tally(outcome)
        return outcome

    def _tally(self, outcome: Outcome) -> None:
        run = outcome.run if isinstance(outcome, Finished) else None
        with self._lock:
            self.seconds = time.perf_counter() - self._began
            self._requests += 1
            self.tokens += run.completion_tokens if run else 0
            if run is None or run.error:
                self._failed += 1
            elif run.total_s is not None and run.ttft_s is not None:
                self._latencies_s.append(run.queue_s + run.total_s)
                self._first_tokens_s.append(run.queue_s + run.ttft_s)
