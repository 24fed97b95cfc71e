"""What the tabs share."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import gradio as gr

from tokenpace.engine.engine import Engine
from tokenpace.engine.errors import StorageError
from tokenpace.engine.target import DEFAULT_MODEL, Target
from tokenpace.ui.web.live import LiveAreas
from tokenpace.ui.web.palette import Palette


class Site:
    def __init__(self, engine: Engine, targets: Sequence[Target] = ()) -> None:
        self.engine = engine
        presets = engine.presets.load()
        self.targets = [
            engine.router.check(str(t)) if t.remote else Target(presets.model(t.model).model, t.device, t.precision)
            for t in targets
        ]
        self.default_target = self.targets[0] if targets else Target(DEFAULT_MODEL)
        self.palette = Palette()
        with contextlib.suppress(StorageError):  # the History tab reports it
            self.palette = Palette(engine.history.targets())
        self.live = LiveAreas()
        self.withholders: list[Callable[[], set[str]]] = []
        """Each gives the ids of runs that the page must not show yet."""
        self.tab_bar: gr.Tabs | None = None
        self.tabs: dict[str, Any] = {}
        """By title, so that a tab can lead to an earlier one."""
        self._scratch = tempfile.TemporaryDirectory(prefix="tokenpace-")
        self.scratch = Path(self._scratch.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._scratch.cleanup()


class Cancellations:
    """Each visitor's running task in one tab, so that Cancel reaches theirs and no other."""

    def __init__(self) -> None:
        self._running: dict[str, list[Callable[[], None]]] = {}

    @contextlib.contextmanager
    def of(self, visitor: gr.Request, cancel: Callable[[], None]) -> Iterator[None]:
        tasks = self._running.setdefault(visitor.session_hash, [])
        tasks.append(cancel)
        try:
            yield
        finally:
            cancel()
            tasks.remove(cancel)
            if not tasks:
                self._running.pop(visitor.session_hash, None)

    def cancel(self, visitor: gr.Request) -> None:
        for cancel in list(self._running.get(visitor.session_hash, ())):
            cancel()
