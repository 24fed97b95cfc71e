"""The stress script's long use: a chat that fills the context, a huge prompt, each signal, and two servers."""

import importlib
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from benchmarks.stress_server import START_S, Server, public_server
from tokenpace import Engine

STOP_S = 5
ROOMY = {"prompt_characters": 4_000_000, "requests_per_minute": 10_000, "requests_at_once": 8, "reply_tokens": 2_000}
TURN = "Turn {0}. A lighthouse keeper counts {0} ships, {1} gulls and {2} waves before the fog comes in. What is next?"
HUGE_CHARACTERS = 3_900_000


def long_chat(home: Path, target: str, turns: int) -> list[str]:
    with public_server(home, target, **ROOMY) as server:
        page, sizes = _page(server), []
        for turn in range(turns):
            page.ask(TURN.format(turn, 7 * turn, 131 * turn), **_sampling(max_tokens=12))
            sizes.append((home / "tokenpace.db").stat().st_size)
        faults = _huge_prompt(server)
    with Engine(home) as engine:
        runs = engine.history.list(kind="chat")[::-1]
        lengths = [len(engine.conversations.open(title.id).messages) for title in engine.conversations.list()]
    full = [run for run in runs if any(warning.code == "turns_dropped" for warning in run.warnings)]
    slow = [run for run in full if run.cached_tokens < run.prompt_tokens / 2]
    span = turns // 5
    early, late = ((sizes[end] - sizes[end - span]) / span / 1000 for end in (span, turns - 1))
    print(f"{len(runs)} turns; {len(full)} with a full context, of which {len(slow)} read their prompt again")
    print(f"The database grew by {early:.1f} kB a turn in the first fifth, and {late:.1f} kB in the last")
    faults += [f"The chat has {lengths} messages, not {2 * turns}"] * (lengths != [2 * turns])
    faults += [f"{len(slow)} of {len(full)} turns were slow"] * (len(slow) > 1 + len(full) // 20)
    return faults + ["A turn's storage grows with the chat"] * (late > 2 * early)


def _huge_prompt(server: Server) -> list[str]:
    body = {"model": server.model, "messages": [{"role": "user", "content": "ab c" * (HUGE_CHARACTERS // 4)}]}
    with _http(server) as http, ThreadPoolExecutor() as pool:
        began, waits = time.perf_counter(), [0.0]
        asked = pool.submit(http.post, "/v1/chat/completions", json=body)
        while not asked.done():
            waits.append(http.get("/health").elapsed.total_seconds())
        took, answer = time.perf_counter() - began, asked.result()
    print(f"{HUGE_CHARACTERS:,} characters were refused in {took:.2f} s; /health took at most {max(waits):.2f} s")
    return [f"The huge prompt got {answer.text[:200]}"] * ("context_length_exceeded" not in answer.text)


def stopped_by(number: signal.Signals, home: Path, target: str) -> list[str]:
    """With two chats and three API requests in flight."""
    with public_server(home, target, **ROOMY) as server, _http(server) as http, ThreadPoolExecutor(8) as pool:
        body = {"model": server.model, "prompt": "Count: 1, 2,", "max_tokens": 2_000, "ignore_eos": True}
        http.post("/v1/completions", json=body | {"max_tokens": 1}).raise_for_status()  # waits for the load
        for page in (_page(server), _page(server)):
            sent = page.fire(
                "Send", values={"Message": "Count to 900.", **_sampling(max_tokens=2_000, ignore_eos=True)}
            )
            pool.submit(page.watch, sent)
        calls = [pool.submit(http.post, "/v1/completions", json=body | {"stream": on}) for on in (True, True, False)]
        time.sleep(5)
        began = time.perf_counter()
        server.process.send_signal(number)
        while server.process.status() != "zombie" and time.perf_counter() - began < START_S:
            time.sleep(0.02)
        took = time.perf_counter() - began
    with Engine(home) as engine:
        runs = engine.history.count(kind="chat") + engine.history.count(kind="api") - 1
        chats = [len(engine.conversations.open(title.id).messages) for title in engine.conversations.list()]
    print(f"{number.name}: ended in {took:.1f} s, with {runs} of 5 runs stored, and chats of {chats} messages")
    if number == signal.SIGKILL:
        return ["SIGKILL lost a message"] * (chats != [1, 1])
    told = [(call.result().status_code, "shutting down" in call.result().text) for call in calls]
    faults = [f"{number.name} told the callers {told}"] * (told != [(200, True), (200, True), (503, True)])
    faults += [f"{number.name} took {took:.1f} s"] * (took > STOP_S)
    return faults + [f"{number.name} lost work"] * ((runs, chats) != (5, [2, 2]))


def two_servers(home: Path, target: str, turns: int = 10) -> list[str]:
    """Each has two visitors, who all write at once."""

    def visit(server: Server) -> None:
        page = _page(server)
        for turn in range(turns):
            page.ask(f"Name {turn + 2} birds.", **_sampling(max_tokens=4))

    with (
        public_server(home, target, **ROOMY) as one,
        public_server(home, target, **ROOMY) as other,
        ThreadPoolExecutor() as pool,
    ):
        list(pool.map(visit, (one, one, other, other)))
    with Engine(home) as engine:
        runs = engine.history.count(kind="chat")
        chats = [len(engine.conversations.open(title.id).messages) for title in engine.conversations.list()]
    print(f"Two servers on one folder stored {runs} of {4 * turns} runs, and chats of {chats} messages")
    return ["Two servers lost work"] * ((runs, chats) != (4 * turns, [2 * turns] * 4))


def _page(server: Server) -> Any:
    return importlib.import_module("tests.support.page").PageClient(server.url)


def _http(server: Server) -> httpx.Client:
    return httpx.Client(base_url=server.url, timeout=START_S, trust_env=False)


def _sampling(**settings: object) -> dict[str, str]:
    return {"Sampling settings": json.dumps({"temperature": 0, **settings})}
