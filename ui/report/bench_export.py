"""A report as a file: every run in CSV or JSONL, or the whole in Markdown or HTML."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.files import write_atomically
from tokenpace.engine.core.run import Run
from tokenpace.engine.studies.batch.spreadsheet import csv_cell
from tokenpace.engine.studies.bench.results import BenchReport
from tokenpace.ui.report.bench_document import to_html
from tokenpace.ui.report.bench_tables import sections, setup

SUFFIXES = (".csv", ".jsonl", ".md", ".html")
_OWN_FIELDS = ("phase", "repeat", "threads", "concurrency")
# Markup, and what would become a link or a list of its own accord.
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~#$]|:(?=//)|(?<=www)\.|^[-+]", re.IGNORECASE)
_NUMBERED = re.compile(r"^(\d+)([.)])")


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"Cannot tell the format of {path}. End its name with one of {', '.join(SUFFIXES)}.")
    if os.path.isdir(path) or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():  # noqa: PTH112
        raise InputError(f"Cannot write {path}. Name a file in a folder that exists and can be written to.")


def export(report: BenchReport, path: Path, palette: Palette | None = None) -> None:
    check_destination(path)
    writers: dict[str, Callable[[BenchReport], str]] = {
        ".csv": _to_csv,
        ".jsonl": _to_jsonl,
        ".md": _to_markdown,
        ".html": partial(to_html, palette=palette),
    }
    try:
        write_atomically(path, writers[path.suffix.lower()](report))
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}. The runs are in the history.") from error


def _records(report: BenchReport) -> Iterator[dict[str, Any]]:
    """In the order in which they ran."""
    found: dict[str, tuple[Run, tuple[object, ...]]] = {}
    for result in report.results:
        if cold := result.cold_run:
            found[cold.id] = cold, ("first", None, result.threads, 1)
        for run in result.uncounted_runs:
            found[run.id] = run, ("uncounted", None, result.threads, result.concurrency)
        for number, run in enumerate(result.runs):
            repeat = number * result.repeats // len(result.runs) + 1
            found[run.id] = run, ("warm", repeat, result.threads, result.concurrency)
    for run, own in sorted(found.values(), key=lambda entry: entry[0].created_at):
        yield dict(zip(_OWN_FIELDS, own, strict=True)) | run.model_dump(mode="json")


def _to_jsonl(report: BenchReport) -> str:
    return "".join(json.dumps(record) + "\n" for record in _records(report))


def _to_csv(report: BenchReport) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
    of_a_run = (name for name, field in Run.model_fields.items() if not field.exclude and name != "images")
    writer.writerow(columns := [*_OWN_FIELDS, *of_a_run])
    writer.writerows([csv_cell(record[name]) for name in columns] for record in _records(report))
    return "\ufeff" + text.getvalue()  # the mark makes Excel read UTF-8


def markdown_text(text: str) -> str:
    return _NUMBERED.sub(r"\1\\\2", _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split())))


def _to_markdown(report: BenchReport) -> str:
    blocks = ["# Tokenpace benchmark", *map(markdown_text, setup(report))]
    for section in sections(report):
        rows = [section.columns, ["---"] * len(section.columns), *(map(markdown_text, row) for row in section.rows)]
        table = ["\n".join(f"| {' | '.join(row)} |" for row in rows)] if section.rows else []
        blocks += [f"## {section.title}", *table, *map(markdown_text, section.lines)]
    return "\n\n".join(blocks) + "\n"
