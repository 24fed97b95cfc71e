"""How many people a target can serve: requests a second, and how long they wait, at each number of users."""

import itertools
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tokenpace.engine.core.policy import LOAD
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.statistics import percentile
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.units import count
from tokenpace.engine.serving.router import Router
from tokenpace.engine.studies.bench.load import latency_s, send_all

MIN_REQUESTS = 20
"""With fewer, no request lies beyond the 95th percentile."""
REQUESTS_PER_USER = 4


@dataclass(frozen=True)
class Capacity:
    users: int
    requests: int
    requests_per_s: float | None
    p50_s: float | None
    p95_s: float | None
    """Of the whole reply, with the wait for the device."""
    ttft_p95_s: float | None


def requests_needed(users: Sequence[int]) -> int:
    """With the warm-ups."""
    return sum(level + _counted(level) for level in set(users))


def measure_capacity(router: Router, job: Job, requests: Sequence[Request], users: Sequence[int]) -> list[Capacity]:
    """The requests are for one target. Those with a `reuse_key` share their common start, as they would in service."""
    endless, clock, levels = _unrepeated(requests), router.local.recorder.clock, []
    for level in sorted(set(users)):
        job.report("bench", f"Serving {count(level, 'user')} at once on {requests[0].target}")
        send_all(router, job, list(itertools.islice(endless, level)), level, LOAD)
        counted, began = list(itertools.islice(endless, _counted(level))), clock()
        runs = send_all(router, job, counted, level, LOAD)
        seconds, waits = clock() - began, [latency_s(run) for run in runs]
        firsts = [run.queue_s + run.ttft_s for run in runs if run.ttft_s is not None]
        rate = len(runs) / seconds if seconds else None
        levels.append(
            Capacity(level, len(runs), rate, percentile(waits, 50), percentile(waits, 95), percentile(firsts, 95))
        )
    return levels


def users_held(levels: Sequence[Capacity], max_p95_s: float) -> int:
    """The most that stay within the limit, as all fewer do. 0 if none does."""
    rising = sorted(levels, key=lambda level: level.users)
    within = itertools.takewhile(lambda level: level.p95_s is not None and level.p95_s <= max_p95_s, rising)
    return max((level.users for level in within), default=0)


def _counted(users: int) -> int:
    return max(MIN_REQUESTS, REQUESTS_PER_USER * users)


def _unrepeated(requests: Sequence[Request]) -> Iterator[Request]:
    """Each in turn, with a number put where they begin to differ, so that no cache holds more than they share."""
    texts = [request.conversation()[-1].content for request in requests]
    shared = os.path.commonprefix(texts) if len(set(texts)) > 1 else ""  # noqa: RUF071 (these are no paths)
    start = len(re.sub(r"\S{1,40}\Z", "", shared))
    numbers = itertools.count(secrets.randbelow(10**4))  # a remote server remembers earlier measurements too
    for request, text in itertools.cycle(zip(requests, texts, strict=True)):
        marked = f"{text[:start]}[{next(numbers)}] {text[start:]}"
        if request.prompt is not None:
            yield request.model_copy(update={"prompt": marked})
        else:
            *earlier, last = request.messages
            yield request.model_copy(update={"messages": (*earlier, last.model_copy(update={"content": marked}))})
