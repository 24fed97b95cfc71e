"""A batch as a study. Each record is also an item, in short; a resumed batch goes on where its output file ends."""

import itertools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import Cancelled, StorageError
from tokenpace.engine.core.events import Progress
from tokenpace.engine.history.study_items import StudyItem
from tokenpace.engine.studies.batch.output import read_rows
from tokenpace.engine.studies.batch.records import BatchRecord
from tokenpace.engine.studies.batch.result import BatchResult
from tokenpace.engine.studies.batch.runner import BatchRunner
from tokenpace.engine.studies.batch.spec import Batch
from tokenpace.engine.studies.kind import StudyContext, StudyKind, Work

log = logging.getLogger(__name__)
SHOWN_CHARACTERS = 600


def _prepare(batch: Batch, context: StudyContext[BatchResult]) -> Work:
    # Until a record is written, the file is still the one that was to be replaced.
    if context.earlier and batch.output and (context.earlier.done or not batch.overwrite):
        batch = batch.model_copy(update={"resume": True, "overwrite": False})
    runner = BatchRunner(context, batch)
    result, records = runner.result, list[BatchRecord]()
    context.on_cancel.append(runner.cancel)
    context.publish(context.earlier or _copy(result))

    def work() -> None:
        if context.earlier and batch.resume and batch.output:
            _catch_up_with(batch.output, context)
        try:
            for event in runner:
                if isinstance(event, Progress):
                    context.job.emit(event)
                    continue
                records.extend([] if batch.output else [event])
                context.items.put(_item(event.index, event.to_dict()))
                context.publish(_copy(result))
                context.job.report("batch", _outcome(result), result.done / result.total)
        finally:
            context.publish(replace(_copy(result), records=records))
        if result.cancelled:
            raise Cancelled

    return work


def _catch_up_with(output: Path, context: StudyContext[BatchResult]) -> None:
    """Items are saved every few seconds, so a kill can leave records in the file that have none."""
    try:
        saved = context.stored_items.count()
    except StorageError:
        log.info("A batch's saved rows cannot be counted", exc_info=True)
        return
    for index, row in itertools.islice(enumerate(read_rows(output)), saved, None):
        context.items.put(_item(index, row))


def _copy(result: BatchResult) -> BatchResult:
    return replace(result, warnings=list(result.warnings), by_concurrency=list(result.by_concurrency))


def _item(index: int, row: dict[str, Any]) -> StudyItem:
    """From a record as its file has it, where a CSV's values are text. Marked "failed", or "noted" for a message."""
    seconds, message, ending = row.get("duration_seconds"), row.get("message") or None, row.get("finish_reason")
    content = {
        "context": _clipped(row.get("context") or ""),
        "text": _clipped(row.get("text") or ""),
        "length": int(row.get("length") or 0),
        "finish_reason": ending,
        "duration_seconds": None if seconds in (None, "") else float(seconds),
        "message": message,
    }
    return StudyItem(index, 0, content, mark="failed" if ending == "error" else "noted" if message else "")


def _clipped(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "…"


def _title(batch: Batch) -> str:
    source = batch.file.name if batch.file else "Samples" if batch.unconditional else "Typed prompts"
    return f"{source} on {short_name(batch.target)}"


def _outcome(result: BatchResult) -> str:
    return f"{result.done:,} of {result.total:,}" + (f", {result.failed:,} failed" if result.failed else "")


BATCH = StudyKind(
    name="batch",
    request=Batch,
    result=BatchResult,
    activity="a batch",
    title=_title,
    outcome=_outcome,
    prepare=_prepare,
)
