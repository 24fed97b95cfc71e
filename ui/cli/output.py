"""All that a command prints goes through here: results to standard output, and the rest to standard error.

Text from a model or a file is printed as plain text: no markup is parsed, and control characters are escaped.
"""

import dataclasses
import json
import re
import signal
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Self

import click
from rich import table as rich_table
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.text import Text

import tokenpace
from tokenpace.engine.core.notices import by_severity
from tokenpace.ui.wording.problems import worded_problems

if TYPE_CHECKING:
    from tokenpace.ui.report.model import Report, Table

HINTS = {
    "output_exists": "Add --resume or --overwrite.",
    "task_name_in_use": "To replace it, add --overwrite.",
    "no_such_task": "`tokenpace tasks list` shows those that there are.",
    "remote_code": "The flag for that is --trust-remote-code.",
    "unknown_device": "A remote server is named first, with --endpoint NAME=URL.",
}
"""The hint that a command adds to an error or a notice, by its code."""
_OTHER_FLAGS = {
    "target": "--model",
    "targets": "--model",
    "prompts": "--prompts",
    "prompt_template": "--prompt",
    "evaluation": "--cases",
    "stop_tokens": "--stop-token",
    "kv_cache": "--no-kv-cache",
}
"""The flag for a request's field, in a command that has no parameter of that name."""
_flags: dict[str, str] = {}
_CONTROL = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_ESCAPE = re.compile(r"[\x1b\x80-\x9f]")
_SEVERITY_WORDS = {"serious": "Important", "warning": "Warning", "info": "Note"}
_VERDICT_STYLES = {"use": "bold green", "reject": "bold red", "undecided": "bold yellow", "incomplete": "bold yellow"}


def use_flags_of(command: click.Command) -> None:
    """Remembers the running command's flags, so that no message names a flag that the command lacks."""
    own = {each.name or "": max(each.opts, key=len) for each in command.params if isinstance(each, click.Option)}
    _flags.clear()
    _flags.update({field: flag for field, flag in _OTHER_FLAGS.items() if flag in own.values()} | own)


def in_command_words(problem: object) -> str:
    """Returns an error or a notice with the flag that it is about: in front for an error, and behind for a notice."""
    layout = "{message} ({flag})" if isinstance(problem, str) else "{flag}: {message}"
    return " ".join(
        message if flag in ("", "--model") else layout.format(flag=flag, message=message)
        for flag, message in worded_problems(problem, _flags, HINTS)
    )


def for_terminal(text: str) -> str:
    """Escapes the control characters that a terminal would obey. --json gives the exact text."""
    return _CONTROL.sub(_spelled_out, text)


def _spelled_out(character: re.Match[str]) -> str:
    return f"\\x{ord(character[0]):02x}"


def say(message: str, end: str = "\n") -> None:
    print(for_terminal(message), end=end, file=sys.stderr, flush=True)


def print_text(text: str) -> None:
    print(for_terminal(text), end="", flush=True)


def print_reply(text: str) -> None:
    """Prints a model's text. In a pipe it is data, so only characters that start an escape sequence are escaped."""
    print(for_terminal(text) if sys.stdout.isatty() else _ESCAPE.sub(_spelled_out, text), end="", flush=True)


def print_notices(notices: Iterable[str], said: Collection[str] = ()) -> None:
    """Prints each notice once, the serious ones last. A notice in `said` is repeated only if it is serious."""
    for notice in sorted(by_severity(notices), key=lambda notice: notice.severity == "serious"):
        if notice not in said or notice.severity == "serious":
            say(f"{_SEVERITY_WORDS[notice.severity]}: {in_command_words(notice)}")


def print_json(value: Any) -> None:
    def plain(item: Any) -> Any:
        if hasattr(item, "model_dump"):
            return item.model_dump(mode="json")
        return dataclasses.asdict(item) if dataclasses.is_dataclass(item) and not isinstance(item, type) else str(item)

    text = json.dumps(value, default=plain, ensure_ascii=False, indent=2)
    # Escapes C1 control characters, which a terminal obeys, and lone surrogates, which UTF-8 cannot encode.
    print(re.sub(r"[\x7f-\x9f\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", text), flush=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], aside: bool = False) -> None:
    """Prints a table, with `aside` to standard error. It is wrapped only to fit a terminal."""
    table = rich_table.Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(Text(for_terminal(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(for_terminal(str(cell))) for cell in row))
    console = Console(stderr=aside, width=None if (sys.stderr if aside else sys.stdout).isatty() else 100_000)
    for segments in console.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()  # rich pads the last column too
        console.print(line, soft_wrap=True)


def _print_line(text: str, style: str = "", aside: bool = False) -> None:
    Console(stderr=aside).print(Text(for_terminal(text), style), soft_wrap=True)


def print_section(table: "Table", aside: bool = False) -> None:
    """Prints a report's table with its title and its notes."""
    _print_line(table.title, "bold", aside)
    print_table(table.columns, table.rows, aside)
    for note in table.notes:
        _print_line(note, "dim", aside)


def print_verdict(verdict: "tokenpace.Verdict", aside: bool = False) -> None:
    _print_line(verdict.headline, _VERDICT_STYLES.get(verdict.outcome, "bold"), aside)
    for line in (*verdict.evidence, *verdict.next_steps):
        _print_line(in_command_words(line), aside=aside)


def print_report(report: "Report") -> None:
    """Prints the verdict and the tables. On a terminal the verdict is repeated, as the tables may scroll it away."""
    print_verdict(report.verdict)
    for table in (tables := sorted((table for table in report.tables if table.rows), key=lambda table: table.detail)):
        print_text("\n")
        print_section(table)
    if tables[1:] and sys.stdout.isatty():
        print_text("\n")
        print_verdict(report.verdict)


class Status:
    """Shows progress as a bar on a terminal, and elsewhere as a line for each new message or each 10%."""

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
def _cancel_on_interrupt(cancel: Callable[[], None]) -> Iterator[None]:
    """Makes the first Ctrl-C call `cancel`, which keeps the work that is done. A second one interrupts."""

    def interrupted(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cancel()

    previous = signal.signal(signal.SIGINT, interrupted)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def follow(stream: "tokenpace.Stream", letters: str = "") -> Iterator["tokenpace.Event"]:
    """Shows a stream's progress, and yields its other events. `letters` has a name for each of several requests."""
    from tokenpace.engine.core.events import Progress, Started

    with stream, Status() as status, _cancel_on_interrupt(stream.cancel):
        for event in stream:
            if isinstance(event, Progress):
                status.show(f"{letters[event.index]}: {event.message}" if letters else event.message, event.fraction)
                continue
            if isinstance(event, Started):
                status.clear()
            yield event


def wait_for(stream: "tokenpace.Stream") -> None:
    """Shows the progress of work that has no other events, until it ends."""
    list(follow(stream))


def follow_study(study: "tokenpace.Study[Any]", stoppable: bool = True) -> None:
    """Shows a study's progress until it ends. If it is `stoppable`, Ctrl-C ends it, and it keeps what was done."""
    with Status() as status, _cancel_on_interrupt(study.cancel) if stoppable else nullcontext():
        for progress in study.progress():
            status.show(progress.message, progress.fraction)
