"""Follows a study in the terminal, and then prints its report, writes its files and sets the exit status."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

import tokenpace
from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.ui.cli.output import follow_study, print_json, print_notices, print_report, print_verdict, say

if TYPE_CHECKING:
    from tokenpace.engine.core.appearance import Palette

log = logging.getLogger(__name__)


def check_outputs(outputs: Sequence[Path] | None, *inputs: Path | None, runs: bool = False) -> None:
    """Refuses an unwritable output file before any work. `runs` also allows a benchmark's .csv and .jsonl."""
    from tokenpace.ui.report.files import REPORT_SUFFIXES, RUN_SUFFIXES, check_destination

    for path in outputs or ():
        check_destination(path, (*REPORT_SUFFIXES, *(RUN_SUFFIXES if runs else ())))
        if any(each and each.resolve() == path.resolve() for each in inputs):
            raise InputError(f"{path} is the input. Choose another file.", field="output")


def show_study(
    engine: "tokenpace.Engine",
    study: "tokenpace.Study[Any]",
    as_json: bool,
    outputs: Sequence[Path] | None = None,
    json_of: Callable[[Any], Any] = lambda result: result,
) -> Any:
    """Waits for a study, shows its result and returns it. `json_of` picks what --json prints."""
    from tokenpace.ui.report.files import report_of, save, whole_result

    early = list(getattr(study.latest, "warnings", ()))
    print_notices(early)
    follow_study(study)
    result, palette = study.result(), palette_of(engine)
    if as_json or outputs:
        result = whole_result(study)
    report = report_of(study, palette, result)
    if as_json:
        print_json(json_of(result))
        print_verdict(report.verdict, aside=True)
    else:
        print_report(report)
    print_notices(report.notices, said=early)
    for path in outputs or ():
        if path.exists() and report.verdict.outcome == "incomplete":
            path = path.with_stem(f"{path.stem}.incomplete")  # so that it does not replace a complete report
        save(result, report, path, palette)
        say(f"Wrote {path}")
    return result


def finish(study: "tokenpace.Study[Any]") -> None:
    """Exits with the status of a study's result, after printing the limits that were missed and how to go on."""
    result: Any = study.latest
    for line in getattr(result, "missed", ()):
        say(f"Missed: {line}")
    if study.status.resumable:
        say(f"To go on: tokenpace studies resume {study.id[:8]}")
    elif study.kind == "evaluate" and result.takes_votes and len(result.votes) < result.case_count:
        say(f"To judge the replies yourself: tokenpace studies vote {study.id[:8]}")
    if status := result.exit_status:
        raise typer.Exit(status)


def palette_of(engine: "tokenpace.Engine") -> "Palette":
    """Returns the colours that the page gives to targets, or new ones if the history cannot be read."""
    from tokenpace.engine.core.appearance import Palette

    try:
        return Palette(engine.history.targets())
    except StorageError:  # each run has warned of it already
        log.info("The history cannot give the targets' colours", exc_info=True)
        return Palette()
