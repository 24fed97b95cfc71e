"""The code that runs in ZeroGPU's forked process, where it starts a local server and a scheduler of its own."""

import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from tokenpace.engine.core.devices import Device
from tokenpace.engine.core.errors import Cancelled, ModelError, TokenpaceError, brief
from tokenpace.engine.core.events import Event, Finished
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.stream import POLL_S, Job
from tokenpace.engine.models.placer import Placer
from tokenpace.engine.presets import PresetStore
from tokenpace.engine.serving.local import LocalServer
from tokenpace.engine.serving.recorder import Recorder

USABLE_SHARE = 0.9  # of the GPU's time, which began a little before the call; at its end the fork is killed


@dataclass(frozen=True)
class Setup:
    """What the fork needs to know of the server's engine."""

    home: Path
    memory_budget: int
    trust_remote_code: bool
    session: str


@dataclass(frozen=True)
class ForkCall:
    """A call of one of the local server's methods, which is pickled and sent to the fork."""

    setup: Setup
    devices: list[Device]
    method: str
    arguments: tuple[Any, ...]
    wanted: Path
    """A file whose removal cancels the call. Closing the generator instead would lose the reply's run."""
    asked_at: float
    seconds: int


def serve(call: ForkCall) -> Iterator[list[Event | TokenpaceError]]:
    """Yields the call's events in lists, some 20 times a second, so that pickling does not slow the model."""
    began, job, seconds = time.monotonic(), Job(), call.seconds
    if not call.wanted.exists():
        yield [Cancelled()]
        return
    local, placer = _local_server(call.setup)
    placer.known_devices = call.devices
    late = f"ZeroGPU lends its GPU for {seconds} s at a time, and that ran out. Ask for less."
    is_late = False

    def for_the_server(item: Event | BaseException) -> Event | TokenpaceError:
        if isinstance(item, Finished) and call.method == "generate":
            cut = (
                [Notice(late, "gpu_time_ran_out", severity="serious")]
                if is_late and item.run.finish_reason == "cancelled"
                else []
            )
            changes = {"queue_s": item.run.queue_s + began - call.asked_at, "warnings": [*item.run.warnings, *cut]}
            return replace(item, run=item.run.model_copy(update=changes))
        if isinstance(item, Cancelled) and is_late:
            return ModelError(late)
        if isinstance(item, BaseException) and not isinstance(item, TokenpaceError):
            return ModelError(f"The work on the GPU failed ({brief(item)}). Try again.")
        return item

    thread = threading.Thread(target=job.run, args=(lambda job: getattr(local, call.method)(job, *call.arguments),))
    thread.start()
    try:
        while thread.is_alive() or not job.outbox.empty():
            thread.join(POLL_S)
            is_late = time.monotonic() - began > seconds * USABLE_SHARE
            if is_late or not call.wanted.exists():
                job.cancelled.set()
            if items := [job.outbox.get() for _ in range(job.outbox.qsize())]:
                yield [for_the_server(item) for item in items if item is not None]
    finally:
        job.cancelled.set()
        thread.join()


class _ForkPlacer(Placer):
    known_devices: list[Device]

    def devices(self) -> list[Device]:
        return self.known_devices  # looking again would start OpenVINO, whose threads did not survive the fork


@cache
def _local_server(setup: Setup) -> tuple[LocalServer, _ForkPlacer]:
    """Returns this fork's one server. ZeroGPU reuses a fork while its GPU is idle, and the model stays loaded."""
    _close_inherited_sockets()
    presets = PresetStore(setup.home / "presets")
    placer = _ForkPlacer(setup.home, presets, setup.memory_budget, setup.trust_remote_code)
    recorder = Recorder(lambda run: None, time.perf_counter)  # the server stores the runs
    recorder.session = setup.session
    return LocalServer(placer, presets, recorder), placer


def _close_inherited_sockets() -> None:
    """Closes the fork's copies of the server's sockets, which would keep finished connections open."""
    with Path(os.devnull).open() as nothing:
        for connection in psutil.Process().net_connections("tcp"):
            os.dup2(nothing.fileno(), connection.fd)
