"""Finds the report for a stored study, and writes a result to a file in the format that the file's name asks for."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.files import check_writable, write_atomically
from tokenpace.engine.core.run import Run
from tokenpace.engine.studies.batch.spreadsheet import BYTE_ORDER_MARK, csv_cell
from tokenpace.engine.studies.bench.records import BenchReport
from tokenpace.engine.studies.evaluate.records import EvalReport
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.advice import advice_report
from tokenpace.ui.report.batch import batch_report
from tokenpace.ui.report.benchmark import benchmark_report
from tokenpace.ui.report.draw import to_html, to_markdown
from tokenpace.ui.report.evaluation import evaluation_report
from tokenpace.ui.report.model import Report
from tokenpace.ui.report.quality import quality_report
from tokenpace.ui.report.tuning import tuning_report

REPORTS: dict[str, Callable[[Any, Palette, Study[Any]], Report]] = {
    "evaluate": lambda result, palette, study: evaluation_report(result, palette),
    "tune": lambda result, palette, study: tuning_report(result, palette),
    "bench": lambda result, palette, study: benchmark_report(result, palette),
    "quality": lambda result, palette, study: quality_report(result, palette),
    "advice": lambda result, palette, study: advice_report(result, palette, study.request),
    "batch": lambda result, palette, study: batch_report(result, palette, study.request, study.status.state),
}
"""How each kind of study turns its result into a report."""
REPORT_SUFFIXES, RUN_SUFFIXES = (".html", ".htm", ".md"), (".csv", ".jsonl")
_OWN_FIELDS = ("phase", "repeat", "threads", "concurrency")


def report_of(study: Study[Any], palette: Palette, result: Any = None) -> Report:
    """Returns the report of a study's latest result, or of `result` if that is a fuller copy of it."""
    return REPORTS[study.kind](result or study.latest, palette, study)


def whole_result(study: Study[Any]) -> Any:
    """Returns a study's latest result together with an evaluation's replies, which are stored apart from it."""
    result = study.latest
    return result.with_cases(study.items) if isinstance(result, EvalReport) else result


def check_destination(path: Path, suffixes: Sequence[str] = REPORT_SUFFIXES) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot tell the format of {path}. End its name in {', '.join(suffixes)}.", field="output")
    check_writable(path)


def save(result: Any, report: Report, path: Path, palette: Palette) -> None:
    """Writes the report as HTML or Markdown, the result as JSON, or a benchmark's runs as CSV or JSONL."""
    match path.suffix.lower():
        case ".md":
            text = to_markdown(report)
        case ".json":
            text = json.dumps(to_jsonable_python(result), indent=2)
        case ".jsonl":
            text = "".join(json.dumps(record) + "\n" for record in _run_records(result))
        case ".csv":
            text = _runs_as_csv(result)
        case _:
            text = to_html(report, palette)
    try:
        write_atomically(path, text.encode(errors="replace").decode())
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}. The result is kept among the studies.") from error


def export(benchmark: BenchReport, path: Path, palette: Palette | None = None) -> None:
    """Writes a benchmark's report or its runs to a file, for the public `BenchReport.export`."""
    check_destination(path, (*REPORT_SUFFIXES, *RUN_SUFFIXES))
    palette = palette or Palette(result.target for result in benchmark.results)
    save(benchmark, benchmark_report(benchmark, palette), path, palette)


def _run_records(benchmark: BenchReport) -> Iterator[dict[str, Any]]:
    """Yields every run of a benchmark in the order in which they ran, with its phase and its repeat."""
    found: dict[str, tuple[Run, tuple[object, ...]]] = {}
    for result in benchmark.results:
        if cold := result.cold_run:
            found[cold.id] = cold, ("first", None, result.threads, 1)
        for run in result.uncounted_runs:
            found[run.id] = run, ("uncounted", None, result.threads, result.concurrency)
        for number, run in enumerate(result.runs):
            repeat = number * result.repeats // len(result.runs) + 1
            found[run.id] = run, ("warm", repeat, result.threads, result.concurrency)
    for run, own in sorted(found.values(), key=lambda entry: entry[0].created_at):
        yield dict(zip(_OWN_FIELDS, own, strict=True)) | run.model_dump(mode="json")


def _runs_as_csv(benchmark: BenchReport) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
    of_a_run = (name for name, field in Run.model_fields.items() if not field.exclude and name != "images")
    writer.writerow(columns := [*_OWN_FIELDS, *of_a_run])
    writer.writerows([csv_cell(record.get(name)) for name in columns] for record in _run_records(benchmark))
    return BYTE_ORDER_MARK + text.getvalue()
