"""Each contender lives in a process of its own, which is suspended between its turns so that it cannot spin."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import psutil

from benchmarks.peers.task import Unavailable


class Contender:
    """Calls the methods of `build(*arguments)` in a child process, which `start` or the first call begins."""

    def __init__(self, build: Callable[..., Any], *arguments: Any) -> None:
        self._recipe = build, arguments
        self._process: psutil.Process | None = None
        self._failure: str | None = None

    def start(self) -> None:
        with contextlib.suppress(Unavailable):  # the first call will say so
            self.call("__repr__")

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        if self._failure:
            raise Unavailable(self._failure)
        if self._process is None:
            spawn = multiprocessing.get_context("spawn")
            self._pipe, far_end = spawn.Pipe()
            child = spawn.Process(target=_serve, args=(far_end, *self._recipe))
            child.start()
            far_end.close()
            self._process = psutil.Process(child.pid)
        self._tell(psutil.Process.resume)
        try:
            self._pipe.send((method, arguments, options))
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._failure = "failed: its process ended, perhaps for lack of memory"
            raise Unavailable(self._failure) from None
        self._tell(psutil.Process.suspend)
        if isinstance(answer, Unavailable):
            raise answer
        return answer

    def peak_memory(self) -> int:
        from benchmarks.common import peak_memory  # It imports SciPy, which must not count in a contender's memory.

        assert self._process
        return peak_memory(self._process)

    def close(self) -> None:
        self._tell(psutil.Process.kill)
        self._process = None

    def _tell(self, action: Callable[[psutil.Process], None]) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)] if self._process else []:
                with contextlib.suppress(psutil.NoSuchProcess):
                    action(process)


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    """Keeps one core busy, from a moment before the block begins."""
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as process:
        try:
            time.sleep(0.2)
            yield
        finally:
            process.kill()


def _serve(pipe: Connection, build: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    os.dup2(2, 1)  # libraries print, and standard output is the table's
    built = None
    with contextlib.suppress(EOFError):
        while True:
            method, given, options = pipe.recv()
            try:
                built = built or build(*arguments)
                answer = getattr(built, method)(*given, **options)
            except Unavailable as error:
                answer = error
            except Exception as error:
                answer = Unavailable(f"failed: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
            pipe.send(answer)
