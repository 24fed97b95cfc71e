"""The stress script's clients. Each prompt repeats a number of its own, so the model's reply shows whose it is."""

import asyncio
import json
import random
import re
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.stress_server import Server, public_server
from tokenpace import Engine, Run

WHOLE_TOKENS, UNFINISHED_TOKENS, DROP_AFTER_CHUNKS = 32, 400, 12
QUEUE_SHARE = 0.9  # of the clients, so that some are refused
REFUSED_PAUSE_S = 15
HANG_S = 180
PERIODS = 10
FLAT = 1.05
_NUMBER = re.compile(r"\d{6}")


@dataclass
class Call:
    number: str
    outcome: str = "broken"
    text: str = ""
    tokens: int | None = None

    @property
    def prompt(self) -> str:
        return f"Ticket {self.number}. " * 4 + "Ticket"


def many_clients(home: Path, target: str, clients: int, seconds: float, seed: int) -> list[str]:
    with Engine() as own:
        list(own.models.load(target))  # converts it if need be, into the user's store
    home.mkdir()
    (own.home / "models").mkdir(parents=True, exist_ok=True)
    (home / "models").symlink_to(own.home / "models")
    limits = {"queue_length": max(1, int(clients * QUEUE_SHARE)), "requests_per_minute": 60}
    with public_server(home, target, **limits) as server:
        crowd = Crowd(server, seconds, seed)
        asyncio.run(crowd.run(clients))
    with Engine(home) as engine:
        stored = {run.prompt: run for run in engine.history.list()}
    calls, numbers = crowd.calls, {call.number for call in crowd.calls}
    faults = [f"{fault}: {call}" for call in calls if (fault := judge(call, stored.get(call.prompt), numbers))]
    counts = Counter(call.outcome for call in calls)
    faults += [f"No request was {outcome}" for outcome in ("whole", "dropped") if not counts[outcome]]
    print(f"{clients} clients for {seconds:g} s on {target}, limits {limits}: {len(calls)} requests, {dict(counts)}")
    dropped = [run for call in calls if call.outcome == "dropped" and (run := stored.get(call.prompt))]
    lengths = sorted(run.completion_tokens for run in dropped) or [0]
    print(f"Dropped replies ended at token {statistics.median(lengths):g} (median), {lengths[-1]} at most")
    if "Traceback" in (log := server.log.read_text()):
        faults.append(f"The server logged an error: {log[log.index('Traceback') :][:3000]}")
    return faults + report_memory(crowd.samples)


def judge(call: Call, run: Run | None, issued: set[str]) -> str | None:
    if call.outcome == "refused":
        return "Refused, but run" if run else None
    if call.outcome == "broken":
        return "Neither a whole reply nor a clear refusal"
    if set(_NUMBER.findall(call.text)) & issued != {call.number}:
        return "Lacks its own number, or has another's"
    if run is None:
        return "Not in the history"
    if call.outcome == "dropped":
        return None if run.finish_reason == "cancelled" and run.text.startswith(call.text) else "Not cancelled"
    return None if (call.text, call.tokens) == (run.text, WHOLE_TOKENS) else "Not whole"


def report_memory(samples: list[tuple[int, int, int]]) -> list[str]:
    print("\n| tenth | memory, median MB | highest MB | most threads | most open files |\n|---|---|---|---|---|")
    medians = []
    for n in range(PERIODS):
        period = samples[n * len(samples) // PERIODS : (n + 1) * len(samples) // PERIODS]
        memory, threads, files = zip(*period, strict=True)
        medians.append(statistics.median(memory))
        print(f"| {n + 1} | {medians[-1] / 1e6:.0f} | {max(memory) / 1e6:.0f} | {max(threads)} | {max(files)} |")
    growth = medians[-1] / medians[2]  # by the third, the caches have filled
    print(f"From the third tenth to the last, memory changed by {growth - 1:+.1%}\n")
    return [f"Memory grew by {growth - 1:.1%}"] if growth > FLAT else []


class Crowd:
    def __init__(self, server: Server, seconds: float, seed: int) -> None:
        self.calls: list[Call] = []
        self.samples: list[tuple[int, int, int]] = []
        self._server, self._seconds, self._random = server, seconds, random.Random(seed)
        self._numbers = iter(self._random.sample(range(10**5, 10**6), 9 * 10**5))
        self._end = time.monotonic() + seconds

    async def run(self, clients: int) -> None:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=self._server.url, timeout=HANG_S, limits=limits, trust_env=False) as http:
            await asyncio.gather(self._watch(), *(self._client(http, n) for n in range(clients)))

    async def _watch(self) -> None:
        process = self._server.process
        while time.monotonic() < self._end or len(self.samples) < PERIODS:
            self.samples.append((process.memory_info().rss, process.num_threads(), process.num_fds()))
            await asyncio.sleep(min(1, self._seconds / 100))

    async def _client(self, http: httpx.AsyncClient, n: int) -> None:
        while time.monotonic() < self._end:
            self.calls.append(call := Call(str(next(self._numbers))))
            try:
                await self._ask(http, call, n)
            except (httpx.HTTPError, ValueError, KeyError) as error:
                call.outcome, call.text = "broken", f"{call.text} {error!r}"
            await asyncio.sleep(self._random.uniform(0, 2) + (REFUSED_PAUSE_S if call.outcome == "refused" else 0))

    async def _ask(self, http: httpx.AsyncClient, call: Call, n: int) -> None:
        drops, chunks = n % 3 == 0, 0
        body = {"model": self._server.model, "prompt": call.prompt, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "max_tokens": UNFINISHED_TOKENS if drops else WHOLE_TOKENS}
        visitor = {"X-Forwarded-For": f"2001:db8:{n:x}::1"}  # only a label, as a proxy would give it
        async with http.stream("POST", "/v1/completions", json=body, headers=visitor) as response:
            if response.status_code != 200:
                call.text = json.loads(await response.aread())["error"]["message"]
                if response.status_code == 429 and call.text and "retry-after" in response.headers:
                    call.outcome = "refused"
                return
            async for line in response.aiter_lines():
                if line == "data: [DONE]":
                    call.outcome = "whole"
                elif line.startswith("data: "):
                    (choice,) = json.loads(line.removeprefix("data: "))["choices"]
                    call.text, call.tokens = call.text + choice["text"], choice.get("completion_tokens")
                    if drops and (chunks := chunks + 1) == DROP_AFTER_CHUNKS:
                        call.outcome = "dropped"
                        return
