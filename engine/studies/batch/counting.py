"""Counts what a batch has written: its speed while it runs, and its rows again after a kill."""

import itertools
import logging
import statistics
import threading
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.core.run import Run
from tokenpace.engine.history.study_items import ItemWriter, StudyItem, StudyItems
from tokenpace.engine.studies.batch.output import read_rows
from tokenpace.engine.studies.batch.results import BatchResult, ConcurrencyPoint
from tokenpace.engine.studies.batch.spec import Batch

log = logging.getLogger(__name__)

SHOWN_CHARACTERS = 600


class Meter:
    """Adds up the tokens of runs as they end, and the time during which any of them was being written."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.tokens = self.requests = self.failed = 0
        self.seconds = 0.0
        self._clock, self._lock, self._last_end = clock, threading.Lock(), float("-inf")
        self._latencies_s, self._first_tokens_s = array("d"), array("d")

    def add(self, run: Run) -> None:
        if run.finish_reason == "cancelled":
            return
        waited_s = run.queue_s if run.remote else 0.0
        with self._lock:
            now = self._clock()
            self.seconds += min(waited_s + (run.total_s or 0.0), now - self._last_end)
            self.tokens, self._last_end = self.tokens + run.completion_tokens, now
            if run.remote and run.total_s is not None and run.ttft_s is not None:
                self._latencies_s.append(waited_s + run.total_s)
                self._first_tokens_s.append(waited_s + run.ttft_s)

    def point(self, concurrency: int) -> ConcurrencyPoint:
        medians = (statistics.median(each) if each else None for each in (self._latencies_s, self._first_tokens_s))
        rate = self.tokens / self.seconds if self.seconds else None
        return ConcurrencyPoint(concurrency, self.requests, self.failed, rate, *medians)


def recount(batch: Batch, result: BatchResult, items: ItemWriter, stored: StudyItems) -> BatchResult:
    """Makes the result and the items agree with the output file. They are saved less often, so a kill parts them."""
    try:
        saved = stored.count()
    except StorageError:
        log.info("A batch's saved rows cannot be counted", exc_info=True)
        return result
    if batch.overwrite and not (saved or result.done):  # the file may still be the one that was to be replaced
        return result
    result = replace(result, done=0, failed=0, completion_tokens=0)
    for item in itertools.starmap(item_of, enumerate(read_rows(batch.output))) if batch.output else stored.each():
        result.done, result.failed = result.done + 1, result.failed + (item.mark == "failed")
        result.completion_tokens += item.content["length"]
        if item.row >= saved or item.mark == "failed":
            items.put(item)
    return result


def item_of(index: int, row: dict[str, Any]) -> StudyItem:
    """Returns the item for a record as its file has it. In a CSV, all values are text."""
    seconds, message, ending = row.get("duration_seconds"), row.get("message") or None, row.get("finish_reason")
    texts = {name: row.get(name) or "" for name in ("context", "text")}
    content = {name: text[:SHOWN_CHARACTERS] + "…" * (len(text) > SHOWN_CHARACTERS) for name, text in texts.items()}
    content |= {"length": int(row.get("length") or 0), "finish_reason": ending, "message": message}
    content["duration_seconds"] = None if seconds in (None, "") else float(seconds)
    return StudyItem(index, 0, content, mark="failed" if ending == "error" else "noted" if message else "")
