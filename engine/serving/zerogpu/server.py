"""The server's side of ZeroGPU. It sends GPU work to a forked process, and passes the events on."""

import contextvars
import logging
import os
import queue
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.registry import hosted_gpu, provider_of
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import Cancelled, ModelError, TokenpaceError, brief
from tokenpace.engine.core.events import Event, Finished
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import POLL_S, Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.models.placer import Placer
from tokenpace.engine.presets import PresetStore
from tokenpace.engine.serving.local import LocalServer, Prepared
from tokenpace.engine.serving.recorder import Recorder
from tokenpace.engine.serving.zerogpu import fork

log = logging.getLogger(__name__)


def is_lent(target: Target) -> bool:
    return target.traits.hosted_gpu


class ZeroGpuServer(LocalServer):
    """A local server whose GPU work runs in a fork. Downloads, conversions and the storing of runs stay here."""

    def __init__(self, home: Path, placer: Placer, presets: PresetStore, recorder: Recorder) -> None:
        import spaces

        super().__init__(placer, presets, recorder)
        self._setup = fork.Setup(home, placer.memory_budget, placer.library.trust_remote_code, recorder.session)
        self._seconds = environment().gpu_seconds
        os.environ["TOKENPACE_COMPILE"] = "0"
        # Now, or each fork would import transformers on a visitor's GPU time.
        provider_of(hosted_gpu()).import_library()

        self._serve = spaces.GPU(duration=self._seconds)(fork.serve)
        # The Hub stops a Space that does not report in. `spaces` does so in Blocks.launch, which a mounted page skips.
        spaces.zero.startup()

    def generate(self, job: Job, prepared: Prepared, policy: RunPolicy, warm_up: bool = False) -> None:
        if not is_lent(prepared.placed.option.target):
            return super().generate(job, prepared, policy, warm_up)

        def store(event: Event) -> None:
            if isinstance(event, Finished):
                self.recorder.store(event.run, policy)
            job.emit(event)

        self._borrow(job.part(store), "generate", prepared, policy, warm_up)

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
            call = fork.ForkCall(
                self._setup, self.placer.devices(), method, arguments, wanted, time.monotonic(), self._seconds
            )
            # On a thread, since the wait for a GPU cannot be interrupted. The context says whose quota pays.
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

    def _read(self, call: fork.ForkCall, inbox: "queue.SimpleQueue[Any]") -> None:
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
