"""A batch as a study. Each record is also an item, in short; a resumed batch goes on where its output file ends."""

import logging
from dataclasses import replace

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import Cancelled, StorageError
from tokenpace.engine.core.events import Progress
from tokenpace.engine.history.study_items import StudyItem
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
        try:
            for event in runner:
                if isinstance(event, Progress):
                    context.job.emit(event)
                    continue
                records.extend([] if batch.output else [event])
                context.items.put(_item(event))
                context.publish(_copy(result))
                context.job.report("batch", _outcome(result), result.done / result.total)
                if result.done % batch.batch_size == 0:
                    _keep_up_with_the_file(context)
        finally:
            context.publish(replace(_copy(result), records=records))
        if result.cancelled:
            raise Cancelled

    return work


def _keep_up_with_the_file(context: StudyContext[BatchResult]) -> None:
    try:
        context.items.flush()
    except StorageError:
        log.info("A batch's rows wait for the database", exc_info=True)


def _copy(result: BatchResult) -> BatchResult:
    return replace(result, warnings=list(result.warnings), by_concurrency=list(result.by_concurrency))


def _item(record: BatchRecord) -> StudyItem:
    """Marked "failed", or "noted" if it has any other message."""
    content = {
        "context": _clipped(record.context),
        "text": _clipped(record.text),
        "length": record.length,
        "finish_reason": record.run.finish_reason if record.run else None,
        "duration_seconds": record.duration_seconds,
        "message": record.message,
    }
    return StudyItem(record.index, 0, content, mark="failed" if record.failed else "noted" if record.message else "")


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
