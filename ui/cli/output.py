"""All that a command prints goes through here: results to standard output, and the rest to standard error.

Text from a model or a file stays text. No markup is read, and control characters are shown instead of obeyed.
"""

import dataclasses
import json
import re
import signal
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

import click
from rich import table as rich_table
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.text import Text

from tokenpace.engine.core.notices import by_severity
from tokenpace.ui.wording.problems import worded_problems

if TYPE_CHECKING:
    from tokenpace.engine.analysis.verdict import Verdict
    from tokenpace.engine.core.events import Delta, Event
    from tokenpace.engine.core.stream import Stream
    from tokenpace.engine.studies.study import Study
    from tokenpace.ui.report.model import Report, Table

Result = TypeVar("Result")
HINTS = {
    "output_exists": "Add --resume or --overwrite.",
    "task_name_in_use": "To replace it, add --overwrite.",
    "no_such_task": "`tokenpace tasks list` shows those that there are.",
    "remote_code": "The flag for that is --trust-remote-code.",
    "unknown_device": "A remote server is named first, with --endpoint NAME=URL.",
}
"""The way out that a command offers for the code of an error or a notice."""
_PARAMETERS = {
    "target": "model",
    "targets": "model",
    "methods": "method",
    "workloads": "workload",
    "prompts": "prompt",
    "prompt_template": "prompt",
    "format": "file_format",
    "evaluation": "cases",
    "max_p95_s": "max_p95",
    "max_ttft_s": "max_ttft",
    "pause_s": "pause",
    "stop_tokens": "stop_token",
    "kv_cache": "no_kv_cache",
    "images": "image",
}
"""The command's parameter for each field of a request that has another name."""
_flags: dict[str, str] = {}
_CONTROL = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_ESCAPE = re.compile(r"[\x1b\x80-\x9f]")
_SEVERITY_WORDS = {"serious": "Important", "warning": "Warning", "info": "Note"}
_VERDICT_STYLES = {"use": "bold green", "reject": "bold red", "undecided": "bold yellow", "incomplete": "bold yellow"}


def use_flags_of(command: click.Command) -> None:
    """Remembers the running command's flags, so that no message names a flag that it lacks."""
    own = {
        flag.name: max(flag.opts, key=len) for flag in command.params if isinstance(flag, click.Option) and flag.name
    }
    _flags.clear()
    _flags.update({field: own[name] for field, name in _PARAMETERS.items() if name in own} | own)


def in_command_words(problem: object) -> str:
    """Returns an error or a notice with the flag that it is about: in front for an error, and behind for a notice."""
    parts = []
    for each in worded_problems(problem, _flags, HINTS):
        is_named = each.label in ("", "--model") or each.label in each.message
        parts.append(
            each.message if is_named else f"{each.message} ({each.label})" if isinstance(problem, str) else each
        )
    return " ".join(map(str, parts))


def for_terminal(text: str) -> str:
    """Spells out the control characters that a terminal would obey. --json gives the exact text."""
    return _CONTROL.sub(_spelled_out, text)


def _spelled_out(character: re.Match[str]) -> str:
    return f"\\x{ord(character[0]):02x}"


def say(message: str, end: str = "\n") -> None:
    print(for_terminal(message), end=end, file=sys.stderr, flush=True)


def print_text(text: str) -> None:
    print(for_terminal(text), end="", flush=True)


def print_reply(text: str) -> None:
    """A reply in a pipe is data, so there only the characters that start an escape sequence are spelled out."""
    print(for_terminal(text) if sys.stdout.isatty() else _ESCAPE.sub(_spelled_out, text), end="", flush=True)


def print_notices(notices: Iterable[str], said: Collection[str] = ()) -> None:
    """Prints each once, with the most serious last, where the eye falls. Of those `said`, only they come again."""
    for notice in sorted(by_severity(notices), key=lambda notice: notice.severity == "serious"):
        if notice not in said or notice.severity == "serious":
            say(f"{_SEVERITY_WORDS[notice.severity]}: {in_command_words(notice)}")


class ReplyPrinter:
    """Prints a reply as it comes: the answer to standard output, and the thoughts before it to standard error."""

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
        print_reply(delta.text)


def print_json(value: Any) -> None:
    def plain(item: Any) -> Any:
        if hasattr(item, "model_dump"):
            return item.model_dump(mode="json")
        return dataclasses.asdict(item) if dataclasses.is_dataclass(item) and not isinstance(item, type) else str(item)

    text = json.dumps(value, default=plain, ensure_ascii=False, indent=2)
    # JSON allows these as they are, but a terminal obeys the first kind, and UTF-8 cannot hold the second.
    print(re.sub(r"[\x7f-\x9f\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", text), flush=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], aside: bool = False) -> None:
    """With `aside`, the table goes to standard error."""
    table = rich_table.Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(Text(for_terminal(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(for_terminal(str(cell))) for cell in row))
    _console(aside).print(table)


def print_section(table: "Table", aside: bool = False) -> None:
    """Prints a report's table with its title and its notes."""
    _console(aside).print(Text(for_terminal(table.title), "bold"), soft_wrap=True)
    print_table(table.columns, table.rows, aside)
    for note in table.notes:
        _console(aside).print(Text(for_terminal(note), "dim"), soft_wrap=True)


def print_verdict(verdict: "Verdict", aside: bool = False) -> None:
    style = _VERDICT_STYLES.get(verdict.outcome, "bold")
    _console(aside).print(Text(for_terminal(verdict.headline), style), soft_wrap=True)
    for line in (*verdict.evidence, *verdict.next_steps):
        _console(aside).print(Text(for_terminal(in_command_words(line))), soft_wrap=True)


def print_report(report: "Report") -> None:
    """Prints the verdict and the tables. On a terminal, where they may scroll it away, the verdict comes again."""
    print_verdict(report.verdict)
    for table in (tables := sorted((table for table in report.tables if table.rows), key=lambda table: table.detail)):
        print_text("\n")
        print_section(table)
    if tables[1:] and sys.stdout.isatty():
        print_text("\n")
        print_verdict(report.verdict)


def _console(aside: bool = False) -> Console:
    return Console(stderr=aside, width=None if (sys.stderr if aside else sys.stdout).isatty() else 100_000)


class Status:
    """Shows progress as a bar on a terminal, and elsewhere as a line for each new message or tenth of the way."""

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
    """Shows a stream's progress, and returns the other events."""
    from tokenpace.engine.core.events import Progress

    others: list[Event] = []
    with stream, Status() as status, cancel_on_interrupt(stream.cancel):
        for event in stream:
            if isinstance(event, Progress):
                status.show(event.message, event.fraction)
            else:
                others.append(event)
    return others


def follow_study(study: "Study[Result]") -> Result:
    """Shows a study's progress and returns its result, which after Ctrl-C is the part that was done."""
    with Status() as status, cancel_on_interrupt(study.cancel):
        for progress in study.progress():
            status.show(progress.message, progress.fraction)
    return study.result()
