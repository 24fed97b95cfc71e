"""Measures how long replies take, alone or with several users at once, and how many users a target can serve."""

import itertools
import os
import re
import secrets
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean

from tokenpace.engine.core.machine import CpuWatch
from tokenpace.engine.core.policy import LOAD, RunPolicy
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.statistics import percentile
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.units import count
from tokenpace.engine.grid.gateway import PreparedTarget
from tokenpace.engine.grid.sending import Dialogue, send
from tokenpace.engine.text.tokenizer import Tokenizer

FIGURES = {
    "ttft_s": "First token",
    "total_s": "Total time",
    "prefill_tps": "Prefill",
    "decode_tps": "Decode",
    "latency_s": "Latency",
    "throughput_tps": "Throughput",
}
MIN_REQUESTS = 20
"""With fewer requests, none lies beyond the 95th percentile."""
REQUESTS_PER_USER = 4
# These are common words, each one token in nearly every vocabulary.
_FILLER = (
    "the old man went down to the sea at first light and saw that the boat was gone so he sat on a rock to think "
    "about what he would tell his son who had come home from the city for the summer and how "
)


@dataclass(frozen=True)
class Timing:
    """One timed pass over some requests: their runs, and the wall time of the whole pass."""

    runs: list[Run]
    seconds: float
    busy: bool

    def values(self, figure: str) -> list[float | None]:
        """Returns one of FIGURES for each request. Only the whole timing has a throughput."""
        if figure == "latency_s":
            return [None if run.total_s is None else run.queue_s + run.total_s for run in self.runs]
        return [] if figure == "throughput_tps" else [getattr(run, figure) for run in self.runs]

    def mean(self, figure: str) -> float | None:
        """Returns the mean over the requests, so that repeats differ by noise and not by prompt."""
        if figure == "throughput_tps":
            return sum(run.completion_tokens for run in self.runs) / self.seconds if self.seconds else None
        return mean_of_known(self.values(figure))


@dataclass(frozen=True)
class Capacity:
    """A target's throughput and latency while this many users each send one request after another."""

    users: int
    requests: int
    requests_per_s: float | None
    p50_s: float | None
    p95_s: float | None
    """These times include the wait for the device."""
    ttft_p95_s: float | None


def time_requests(
    job: Job,
    target: PreparedTarget,
    requests: Iterable[Request],
    users: int,
    policy: RunPolicy,
    on_run: Callable[[Run], None] = lambda run: None,
) -> Timing:
    """Sends the requests as that many users would. The first failure stops the rest, and is raised."""
    cpu, clock, traits = CpuWatch(), target.gateway.clock, target.target.traits
    began = clock()
    with closing(send(job, target, map(Dialogue, requests), policy, users=users, on_run=on_run)) as answered:
        runs = [dialogue.last_run() for dialogue in answered]
    seconds, others_were_busy = clock() - began, cpu.others_were_busy() and traits.is_cpu
    return Timing(runs, seconds, others_were_busy or (users == 1 and any(run.contended for run in runs)))


def measure_capacity(
    job: Job, target: PreparedTarget, requests: Sequence[Request], users: Iterable[int], policy: RunPolicy = LOAD
) -> list[Capacity]:
    """Runs a load test at each number of users. Requests with a `reuse_key` use the prefix cache, as in production."""
    endless, levels = _unrepeated(requests), []
    for level in sorted(set(users)):
        job.report("bench", f"Serving {count(level, 'user')} at once on {target.target}")
        time_requests(job, target, itertools.islice(endless, level), level, policy)
        counted = list(itertools.islice(endless, max(MIN_REQUESTS, REQUESTS_PER_USER * level)))
        timing = time_requests(job, target, counted, level, policy)
        firsts = [run.queue_s + run.ttft_s for run in timing.runs if run.ttft_s is not None]
        waits, rate = timing.values("latency_s"), len(counted) / timing.seconds if timing.seconds else None
        levels.append(
            Capacity(level, len(counted), rate, percentile(waits, 50), percentile(waits, 95), percentile(firsts, 95))
        )
    return levels


def users_served(levels: Sequence[Capacity], alone_p95_s: float | None, max_p95_s: float) -> int:
    """Returns the most users tried for whom p95 is within the limit, as it must also be for every smaller number."""
    waits = {1: alone_p95_s} | {level.users: level.p95_s for level in levels}
    within = itertools.takewhile(lambda users: (wait := waits[users]) is not None and wait <= max_p95_s, sorted(waits))
    return max(within, default=0)


def exact_prompt(tokens: int, tokenizer: Tokenizer | None) -> str:
    """Returns a text of this many tokens, the start token included. With no tokenizer it has this many words."""
    words = list(itertools.islice(itertools.cycle(_FILLER.split()), tokens))
    if tokenizer is None:
        return " ".join(words)

    def length(text: str) -> int:
        return len(tokenizer.encode(text, True))

    text = " ".join(words[: bisect_right(range(1, tokens + 1), tokens, key=lambda n: length(" ".join(words[:n])))])
    for piece in (" a", ".", "a", "1"):  # the next word was several tokens long
        while length(text) < length(text + piece) <= tokens:
            text += piece
    return text


def numbered(request: Request, turn: int = 0, start: int = 0) -> Request:
    """Returns the request with a random number in one message, so that no prompt cache holds what follows it."""
    messages = request.conversation()
    text = messages[turn].content
    marked = f"{text[:start]}[{secrets.randbelow(10**6):06}] {text[start:]}"
    if request.prompt is not None and not request.system:
        return request.model_copy(update={"prompt": marked})
    messages[turn] = messages[turn].model_copy(update={"content": marked})
    return request.model_copy(update={"prompt": None, "system": None, "images": (), "messages": tuple(messages)})


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _unrepeated(requests: Sequence[Request]) -> Iterator[Request]:
    """Cycles through the requests, with a random number after their shared prefix so that only that gets cached."""
    texts = {request.conversation()[-1].content for request in requests}
    shared = os.path.commonprefix(list(texts)) if len(texts) > 1 else ""  # noqa: RUF071 (these are no paths)
    start = len(re.sub(r"\S{1,40}\Z", "", shared))
    return (numbered(request, -1, start) for request in itertools.cycle(requests))
