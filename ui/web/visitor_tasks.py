"""Each visitor's latest long task in one tab. It goes on through a reload, and is shown again after it."""

import threading
from collections import Counter
from collections.abc import Iterator
from typing import Generic, TypeVar

import gradio as gr

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.events import Progress
from tokenpace.engine.studies.task import Task
from tokenpace.ui.web.site import caller_of

Result = TypeVar("Result")
# Drawing takes the model's processor, so the page draws in a pause before each timed step.
DRAWING_PAUSE_S = 0.3
MAX_KEPT = 32
MAX_WATCHERS = 8  # of one task, since each holds one of Gradio's threads


class VisitorTasks(Generic[Result]):
    def __init__(self) -> None:
        self._tasks: dict[str, Task[Result]] = {}
        self._watchers: dict[str, object] = {}
        self._watching: Counter[Task[Result]] = Counter()
        self._lock = threading.Lock()

    def of(self, visitor: gr.Request) -> Task[Result] | None:
        return self._tasks.get(caller_of(visitor).owner)

    def adopt(self, visitor: gr.Request, task: Task[Result]) -> None:
        with self._lock:
            if (earlier := self.of(visitor)) and not earlier.done:
                task.cancel()
                raise InputError("Your earlier measurement is still running. Wait for it, or cancel it.")
            self._tasks.pop(caller_of(visitor).owner, None)
            self._tasks[caller_of(visitor).owner] = task
            for key in [key for key, old in self._tasks.items() if old.done][:-MAX_KEPT]:
                del self._tasks[key]

    def cancel(self, visitor: gr.Request) -> None:
        if task := self.of(visitor):
            task.cancel()

    def watch(self, visitor: gr.Request, task: Task[Result]) -> Iterator[Progress]:
        """Ends with the task, or when a newer call draws it in the same page."""
        with self._lock:
            if self._watching[task] >= MAX_WATCHERS:
                return
            self._watching[task] += 1
        self._watchers[visitor.session_hash] = watcher = object()
        try:
            for progress in task.progress():
                if self._watchers.get(visitor.session_hash) is not watcher:
                    return
                yield progress
        finally:
            with self._lock:
                self._watching -= Counter([task])
            if self._watchers.get(visitor.session_hash) is watcher:
                del self._watchers[visitor.session_hash]
