"""ZeroGPU, from the server's side: work for the GPU goes to a fork, and its events come back."""

import contextvars
import os
import queue
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import Cancelled, ModelError, TokenpaceError, brief
from tokenpace.engine.core.events import Finished
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import POLL_S, Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.decoding.orders import Order
from tokenpace.engine.serving.dispatch import Dispatcher
from tokenpace.engine.serving.host import Placed
from tokenpace.engine.serving.zerogpu import fork

LENT_DEVICE = "cuda"


class ZeroGpuDispatcher(Dispatcher):
    """Takes another's place. Models are found, downloaded and converted here, and runs are stored here."""

    def __init__(self, plain: Dispatcher, home: Path) -> None:
        import spaces

        vars(self).update(vars(plain))
        self._setup = fork.Setup(home, self.host.memory_budget, self.host.library.trust_remote_code, self.session)
        self._seconds = environment().gpu_seconds
        os.environ["TOKENPACE_COMPILE"] = "0"
        # Now, or each fork would import transformers on a visitor's GPU time.
        import tokenpace.engine.backends.pytorch.open  # noqa: F401

        self._serve = spaces.GPU(duration=self._seconds)(fork.serve)
        # The Hub stops a Space that does not report in. `spaces` does so in Blocks.launch, which a mounted page skips.
        spaces.zero.startup()

    def generate(self, job: Job, placed: Placed, orders: Sequence[Order], kind: str, warm_up: bool = False) -> None:
        if placed.option.target.device_kind != LENT_DEVICE:
            return super().generate(job, placed, orders, kind, warm_up)
        self._with_draft(job, placed, orders)  # fetched before the GPU is taken
        self._borrow(job, "generate", placed, list(orders), kind, warm_up)

    def inspect(self, job: Job, run: Run) -> None:
        if Target.parse(run.target).device_kind != LENT_DEVICE:
            return super().inspect(job, run)
        self.place_again(job, run)
        self._borrow(job, "inspect", run)

    def _borrow(self, job: Job, method: str, *arguments: Any) -> None:
        job.check_cancelled()
        job.report("wait", "Waiting for a GPU")
        inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with tempfile.TemporaryDirectory(prefix="tokenpace-") as folder:
            wanted = Path(folder, "wanted")
            wanted.touch()
            call = fork.Call(
                self._setup, self.host.devices(), method, arguments, wanted, time.monotonic(), self._seconds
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
                if isinstance(item, Finished) and method == "generate":
                    self.store(item.run)
                job.emit(item)

    def _read(self, call: fork.Call, inbox: "queue.SimpleQueue[Any]") -> None:
        try:
            for items in self._serve(call):
                for item in items:
                    inbox.put(item)
        except Exception as error:  # no quota left, no GPU free, or the fork was killed
            reason = str(getattr(error, "message", "")) or brief(error)
            inbox.put(ModelError(f"ZeroGPU did not run this: {reason.strip().rstrip('.')}. Try again later."))
        else:
            inbox.put(None)
