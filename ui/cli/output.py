"""Results go to standard output, and everything else to standard error."""

import dataclasses
import json
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from tokenpace.engine.core.events import Delta, Event
    from tokenpace.engine.core.stream import Stream
    from tokenpace.engine.studies.study import Study

Result = TypeVar("Result")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def for_terminal(text: str) -> str:
    """Shows control characters, which a terminal would obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(message: str) -> None:
    print(for_terminal(message), file=sys.stderr, flush=True)


def print_text(text: str) -> None:
    print(for_terminal(text) if sys.stdout.isatty() else text, end="", flush=True)


class ReplyPrinter:
    """The answer goes to standard output, and the thoughts before it to standard error."""

    def __init__(self) -> None:
        self._is_thinking = False

    def show(self, delta: "Delta") -> None:
        if delta.reasoning:
            lead = "" if self._is_thinking else "Thinking: "
            print(lead + for_terminal(delta.reasoning), end="", file=sys.stderr, flush=True)
            self._is_thinking = True
        if delta.text and self._is_thinking:
            self._is_thinking = False
            say("")
        print_text(delta.text)


def print_json(value: Any) -> None:
    def plain(item: Any) -> Any:
        if hasattr(item, "model_dump"):
            return item.model_dump(mode="json")
        return dataclasses.asdict(item) if dataclasses.is_dataclass(item) and not isinstance(item, type) else str(item)

    print(json.dumps(value, default=plain, ensure_ascii=sys.stdout.isatty(), indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text(for_terminal(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


class Status:
    """A progress bar on a terminal; elsewhere, a line for each new message or tenth of the way."""

    def __init__(self) -> None:
        columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
        self._bar = Bar(
            *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4
        )
        self._task = self._bar.add_task("", total=None)
        self._last: object = None

    def show(self, message: str, fraction: float | None = None) -> None:
        if sys.stderr.isatty():
            self._bar.start()
            self._bar.tasks[0].total = None if fraction is None else 1.0
            self._bar.update(self._task, description=for_terminal(message), completed=fraction or 0)
        elif (step := message if fraction is None else int(fraction * 10)) != self._last:
            self._last = step
            say(message)

    def clear(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()


@contextmanager
def cancel_on_interrupt(cancel: Callable[[], None]) -> Iterator[None]:
    """The first Ctrl-C ends the work in order, keeping what is done; a second one interrupts."""

    def interrupted(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cancel()

    previous = signal.signal(signal.SIGINT, interrupted)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def follow(stream: "Stream") -> list["Event"]:
    """Shows the progress, and returns the other events."""
    from tokenpace.engine.core.events import Progress

    others: list[Event] = []
    with stream, Status() as status, cancel_on_interrupt(stream.cancel):
        for event in stream:
            if isinstance(event, Progress):
                status.show(event.message, event.fraction)
            else:
                others.append(event)
    return others


def follow_task(task: "Study[Result]") -> Result:
    """Shows the progress. After Ctrl-C, the result is what had been done."""
    with Status() as status, cancel_on_interrupt(task.cancel):
        for progress in task.progress():
            status.show(progress.message, progress.fraction)
    return task.result()
