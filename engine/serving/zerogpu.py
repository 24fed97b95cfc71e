"""Runs GPU work on Hugging Face's ZeroGPU, which lends a GPU to a forked process for one call at a time.

The fork starts its own local server and scheduler, and sends their events back to the parent.
"""

import contextvars
import logging
import os
import queue
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil

from tokenpace.engine.backends.registry import hosted_gpu, provider_of
from tokenpace.engine.core.devices import Device
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import Cancelled, ModelError, TokenpaceError, brief
from tokenpace.engine.core.events import Event, Finished
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import POLL_S, Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.models.placer import Placer
from tokenpace.engine.presets import PresetStore
from tokenpace.engine.serving.local import LocalServer, Prepared
from tokenpace.engine.serving.recorder import Recorder

log = logging.getLogger(__name__)

USABLE_SHARE = 0.9  # of the GPU's time limit, whose clock starts just before the call and then kills the fork


@dataclass(frozen=True)
class Setup:
    """The settings of the server's engine, from which the fork makes its own."""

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


def is_lent(target: Target) -> bool:
    return target.traits.hosted_gpu


class ZeroGpuServer(LocalServer):
    """A local server whose GPU work runs in a fork. Downloads, conversions and the storing of runs stay here."""

    def __init__(self, home: Path, placer: Placer, presets: PresetStore, recorder: Recorder) -> None:
        import spaces

        super().__init__(placer, presets, recorder)
        self._setup = Setup(home, placer.memory_budget, placer.library.trust_remote_code, recorder.session)
        self._seconds = environment().gpu_seconds
        os.environ["TOKENPACE_COMPILE"] = "0"
        # Otherwise each fork would import transformers on a visitor's GPU time.
        provider_of(hosted_gpu()).import_library()
        self._serve = spaces.GPU(duration=self._seconds)(_serve_in_fork)
        # The Hub stops a Space that never calls this. `spaces` calls it in Blocks.launch, which a mounted page skips.
        spaces.zero.startup()

    def generate(self, job: Job, prepared: Prepared, policy: RunPolicy, warm_up: bool = False) -> None:
        if not is_lent(prepared.placed.option.target):
            return super().generate(job, prepared, policy, warm_up)
        self._borrow(job.part(partial(self.recorder.emit, job, policy)), "generate", prepared, policy, warm_up)

    def inspect(self, job: Job, run: Run) -> None:
        if not is_lent(Target.parse(run.target)):
            return super().inspect(job, run)
        self.placer.place_again(job, run)
        self._borrow(job, "inspect", run)

    def _borrow(self, job: Job, method: str, *arguments: Any) -> None:
        job.check_cancelled()
        job.report("wait", "Waiting for a GPU")
        inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with tempfile.TemporaryDirectory(prefix="tokenpace-") as folder:
            wanted = Path(folder, "wanted")
            wanted.touch()
            call = ForkCall(
                self._setup, self.placer.devices(), method, arguments, wanted, time.monotonic(), self._seconds
            )
            # On a thread, since the wait for a GPU cannot be interrupted. Context variables say whose quota is used.
            threading.Thread(target=contextvars.copy_context().run, args=(self._read, call, inbox), daemon=True).start()
            answered = False
            while True:
                if job.cancelled.is_set():
                    wanted.unlink(missing_ok=True)
                    if not answered and inbox.empty():
                        raise Cancelled
                try:
                    item = inbox.get(timeout=POLL_S)
                except queue.Empty:
                    continue
                answered = True
                if item is None:
                    return
                if isinstance(item, TokenpaceError):
                    raise item
                job.emit(item)

    def _read(self, call: ForkCall, inbox: "queue.SimpleQueue[Any]") -> None:
        try:
            for items in self._serve(call):
                for item in items:
                    inbox.put(item)
        except Exception as error:  # no quota left, no GPU free, or the fork was killed
            log.info("ZeroGPU did not run a call", exc_info=True)
            reason = str(getattr(error, "message", "")) or brief(error)
            inbox.put(ModelError(f"ZeroGPU did not run this: {reason.strip().rstrip('.')}. Try again later."))
        else:
            inbox.put(None)


def _serve_in_fork(call: ForkCall) -> Iterator[list[Event | TokenpaceError]]:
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
            was_cut = is_late and item.run.finish_reason == "cancelled"
            cut = [Notice(late, "gpu_time_ran_out", severity="serious")] if was_cut else []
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
