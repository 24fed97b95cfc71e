"""A batch sends many prompts to one target, and writes the results in input order while memory stays flat.

A short copy of each record is stored as a study item. A resume sends only the prompts that are missing or failed.
"""

import hashlib
import itertools
import json
import logging
import os
import statistics
import threading
import uuid
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from filelock import FileLock, Timeout

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import Cancelled, InputError, StorageError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.policy import BATCH
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import SEED_LIMIT, Settings, new_seed
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.datasets.reader import PromptSurvey, read_items
from tokenpace.engine.datasets.table import TOTALS_SKIPPED
from tokenpace.engine.grid.gateway import Gateway, PreparedTarget, ResolvedTarget
from tokenpace.engine.grid.sending import Dialogue, send, with_own_defaults
from tokenpace.engine.history.study_items import StudyItem, StudyItems
from tokenpace.engine.studies.batch.output import OutputFile, Written, check_output, read_rows
from tokenpace.engine.studies.batch.records import (
    DEFAULT_BATCH_TOKENS,
    Batch,
    BatchRecord,
    BatchResult,
    ConcurrencyPoint,
)
from tokenpace.engine.studies.kind import StudyContext, StudyKind

log = logging.getLogger(__name__)

SEED_STRIDE = 1_000_003  # so that batches with the seeds 0, 1, 2… share no samples
SHOWN_CHARACTERS = 600
_NETWORK = Notice("The target is remote, so timings include the network.", "remote_timing", severity="info")
_ESTIMATED = Notice("The server gave no token counts for some results, so rates are estimates.", "estimated_counts")
_CHATS = Notice(
    "Rows that are chats get the chat template, though the others go as raw text.", "chat_rows", field="raw"
)
_EQUAL_SAMPLES = Notice(
    "At temperature 0, all samples of a prompt are the same.", "equal_samples", field="settings.temperature"
)
_AS_BEGUN = Notice("This goes on with the settings that its output was begun with.", "resumed_settings")

Entry = tuple[int, Item]


@dataclass(frozen=True)
class Plan:
    """A batch with its defaults filled in."""

    batch: Batch
    chat: bool
    settings: Settings
    greedy: bool
    """Whether a row that says nothing of sampling is answered greedily."""

    def job_id(self, resolved: ResolvedTarget) -> str:
        """Returns a hash of what must match for a resume. Output files store it, so its formula must not change."""
        batch, settings = self.batch, self._sampled(self.settings)
        facts = [
            str(resolved.target),
            resolved.source.revision if resolved.source else resolved.target.task and resolved.method.digest,
            settings.model_dump(exclude={"seed", "kv_cache", "speculate", "draft"}, exclude_defaults=True),
            batch.model_dump(include={"system", "template", "tokenizer"}) | {"chat": self.chat},
            batch.samples_per_prompt,
            *(tool.model_dump() for tool in batch.tools),
        ]
        return "job-" + hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]

    def dialogue(self, item: Item, seed: int, reuse_key: str) -> Dialogue:
        common = {name: getattr(self.batch, name) for name in ("system", "template", "tokenizer", "tools")}
        try:
            request = item.request(self.settings, raw=not self.chat, reuse_key=reuse_key, **common)
        except InputError as error:
            return Dialogue(None, error=error)
        settings = self._sampled(request.settings).replace(seed=seed)
        return Dialogue(request.model_copy(update={"settings": settings}), item.follow_ups)

    def seed(self, batch_seed: int, index: int, item: Item) -> int:
        """Returns the seed of result number `index`. A row's own seed wins over the batch's."""
        if "seed" in item.settings:
            return (item.settings["seed"] + index % self.batch.samples_per_prompt * SEED_STRIDE) % SEED_LIMIT
        return (batch_seed + index * SEED_STRIDE) % SEED_LIMIT

    def _sampled(self, settings: Settings) -> Settings:
        samples = settings.temperature is not None or settings.top_k or settings.top_p or settings.min_p
        return settings.model_copy(update={"temperature": 0.0}) if self.greedy and not samples else settings


def possible_plans(batch: Batch, gateway: Gateway, resolved: ResolvedTarget) -> list[Plan]:
    """Returns the plan for a new batch, then the plans with other defaults that an older output may have used."""
    settings = batch.settings
    if settings.temperature is None and (batch.unconditional or batch.samples_per_prompt > 1):
        settings = settings.replace(temperature=1.0)  # greedy samples would all be the same
    short = settings.replace(max_tokens=settings.max_tokens or DEFAULT_BATCH_TOKENS)
    continued = Plan(batch, chat=False, settings=short, greedy=False)
    if batch.unconditional:
        return [continued]
    suits_chat = gateway.has_chat_template(resolved) or batch.system or batch.template or batch.tools
    chat = bool(suits_chat if batch.chat == "auto" else batch.chat) and not batch.raw
    plans = [Plan(batch, chat, settings, greedy=True), replace(continued, chat=chat)]
    return [*plans, continued] if batch.chat == "auto" else plans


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


def recount(batch: Batch, result: BatchResult, items: StudyItems) -> BatchResult:
    """Counts the output file again, since the result and the items are saved less often and lag after a kill."""
    try:
        saved = items.count()
    except StorageError:
        log.info("A batch's saved rows cannot be counted", exc_info=True)
        return result
    if batch.overwrite and not (saved or result.done):  # the file may still be the one that was to be replaced
        return result
    result = replace(result, done=0, failed=0, completion_tokens=0)
    for item in itertools.starmap(item_of, enumerate(read_rows(batch.output))) if batch.output else items.each():
        result.done, result.failed = result.done + 1, result.failed + (item.mark == "failed")
        result.completion_tokens += item.content["length"]
        if item.row >= saved or item.mark == "failed":
            items.put(item)
    return result


def item_of(index: int, row: dict[str, Any]) -> StudyItem:
    """Returns the item for a record as its file has it. In a CSV, all values are text."""
    seconds, message, ending = row.get("duration_seconds"), row.get("message") or None, row.get("finish_reason")
    content: dict[str, Any] = {name: _shortened(row.get(name) or "") for name in ("context", "text")}
    content |= {"length": int(row.get("length") or 0), "finish_reason": ending, "message": message}
    content["duration_seconds"] = None if seconds in (None, "") else float(seconds)
    return StudyItem(index, 0, content, mark="failed" if ending == "error" else "noted" if message else "")


def _shortened(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}…"


class BatchRun:
    """Runs a batch when it is called. Creating one reads the whole input, so a bad file is refused before any work."""

    def __init__(self, batch: Batch, context: StudyContext[BatchResult]) -> None:
        # Until a record is written, the file is still the one that was to be replaced.
        if context.earlier and batch.output and (context.earlier.done or not batch.overwrite):
            batch = batch.model_copy(update={"resume": True, "overwrite": False})
        batch = batch.with_prompt_of(context.gateway.method_of(batch.target))
        self._batch, self._context, gateway = batch, context, context.gateway
        self._items, self._contents = _open_input(batch)
        check_output(batch)
        if batch.template:
            gateway.presets.template(batch.template)
        self._resolved = gateway.resolve(batch.target)
        self._plans = possible_plans(batch, gateway, self._resolved)
        self._plan, remote = self._plans[0], self._resolved.target.remote
        applies = {
            _CHATS: batch.raw and self._contents.chats,
            _NETWORK: remote,
            _EQUAL_SAMPLES: batch.settings.temperature == 0 and batch.samples_per_prompt > 1,
        }
        notices = [*self._contents.notes, *filter(applies.get, applies)]
        seed = new_seed() if batch.settings.seed is None else batch.settings.seed
        total = self._contents.total * batch.samples_per_prompt
        self._result = BatchResult(total, batch.output, seed, warnings=notices)
        """Published results are shallow copies of this one, so its lists must be replaced, never changed in place."""
        self._levels = batch.concurrency or (batch.batch_size,)
        if len(self._levels) > 1 and self._result.total < sum(self._levels):
            raise InputError(
                f"These concurrencies need {sum(self._levels):,} results or more between them, and the batch has "
                f"{self._result.total:,}. Add prompts or samples, or choose lower ones.",
                field="concurrency",
            )
        # The prompts' shared prefix is cached, under a key that only this batch uses.
        self._reuse_key = "" if remote and gateway.owner is None else f"batch:{uuid.uuid4().hex}"
        self._failed_lengths: dict[int, int] = {}
        self._records: list[BatchRecord] = []
        context.publish(context.earlier or replace(self._result))

    def __call__(self) -> None:
        batch, context, result = self._batch, self._context, self._result
        todo: Iterator[Entry] = enumerate(item for item in self._items for _ in range(batch.samples_per_prompt))
        try:
            with ExitStack() as stack:
                output = self._open_output(stack)
                if output and batch.resume:
                    todo = itertools.chain(self._failed_in(output, todo), todo)
                    if context.earlier:
                        recount(batch, context.earlier, context.items)
                left = result.total - result.resumed
                if left:
                    target = context.gateway.prepare(context.job, self._resolved, batch.tokenizer, batch.settings.draft)
                    # Each concurrency gets its share of the results, so that each runs about as many rounds.
                    ends = [left * reached // sum(self._levels) for reached in itertools.accumulate(self._levels)]
                    for level, (start, end) in zip(self._levels, itertools.pairwise([0, *ends]), strict=True):
                        self._send(target, itertools.islice(todo, end - start), level, output)
        except Cancelled:
            result.cancelled = True
            raise
        finally:
            context.publish(replace(result, records=self._records))

    def _send(self, target: PreparedTarget, entries: Iterable[Entry], level: int, output: OutputFile | None) -> None:
        result, context, meter = self._result, self._context, Meter(self._context.gateway.clock)
        under_way, before = deque[Entry](), (result.timed_tokens, result.duration_seconds)

        def dialogues() -> Iterator[Dialogue]:
            for index, item in entries:
                under_way.append((index, item))
                yield self._plan.dialogue(item, self._seed(index, item), self._reuse_key)

        users, size = (level, 1) if target.target.remote else (1, level)
        policy, job = with_own_defaults(BATCH, self._batch.settings), self._plan.job_id(self._resolved)
        answered = send(context.job, target, dialogues(), policy, users=users, batch_size=size, on_run=meter.add)
        with closing(answered):
            for dialogue in answered:
                record = self._record(*under_way.popleft(), dialogue, job)
                output.write(record) if output else self._records.append(record)
                context.items.put(item_of(record.index, record.to_dict()))
                self._count(record)
                meter.requests, meter.failed = meter.requests + 1, meter.failed + record.failed
                result.timed_tokens, result.duration_seconds = before[0] + meter.tokens, before[1] + meter.seconds
                if result.duration_seconds:
                    result.tokens_per_second = result.timed_tokens / result.duration_seconds
                context.publish(replace(result))
                context.job.report("batch", _outcome(result), result.done / result.total)
        if target.target.remote and meter.requests >= level:
            result.by_concurrency = [*result.by_concurrency, meter.point(level)]

    def _seed(self, index: int, item: Item) -> int:
        return self._plan.seed(self._result.seed, index, item)

    def _record(self, index: int, item: Item, dialogue: Dialogue, job: str) -> BatchRecord:
        redact = self._context.redactor.redact  # the output file is downloaded as it is
        turns = [(request.conversation()[-1].content, redact(run)) for request, run in dialogue.turns]
        was_refused = dialogue.error and not (turns and turns[-1][1].error)
        run, problem = (None, str(redact(dialogue.error))) if was_refused else (turns.pop()[1], None)
        of_row = (item.id, item.expected, item.columns, tuple(turns))
        return BatchRecord(index, item.line, item.context, self._seed(index, item), job, run, problem, *of_row)

    def _count(self, record: BatchRecord | Written) -> None:
        result, replaced = self._result, self._failed_lengths.pop(record.index, None)
        result.done += replaced is None
        result.failed += record.failed - (replaced is not None)
        result.completion_tokens += record.length - (replaced or 0)
        if isinstance(record, BatchRecord) and record.run and record.run.counts_estimated:
            result.warnings = list(dict.fromkeys([*result.warnings, _ESTIMATED]))

    def _open_output(self, stack: ExitStack) -> OutputFile | None:
        if (path := self._batch.output) is None:
            return None
        name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
        try:
            stack.enter_context(FileLock(self._context.gateway.home / "locks" / name, timeout=0))
        except Timeout as error:
            raise InputError(f"Another batch is writing {path}. Wait for it, or name another file.") from error
        check_output(self._batch)  # again, since another batch may have created the file before we had the lock
        return stack.enter_context(closing(OutputFile(self._batch, self._contents)))

    def _failed_in(self, output: OutputFile, todo: Iterator[Entry]) -> list[Entry]:
        """Advances `todo` past the records that the output already has, and returns the entries that failed."""
        result, failed, seed_is_known = self._result, [], self._batch.settings.seed is not None
        plans = {plan.job_id(self._resolved): plan for plan in reversed(self._plans)}
        has_totals = any(note.code == TOTALS_SKIPPED for note in self._contents.notes)
        for written in output.read_back():
            if has_totals and 0 <= written.index - result.total < self._batch.samples_per_prompt:
                continue  # a stored output may have answered the row of totals too
            index, item = next(todo, (-1, Item(None)))
            # An older output may have trimmed its prompts, and may have used the batch's seed for a row with its own.
            prompts = map(output.as_written, (item.context, item.context.strip()))
            if written.index != index or written.context not in prompts:
                raise InputError(
                    f"{output.path}, record {result.done + 1}: it is for another prompt, so the input has changed. "
                    "Restore the input, or name another output file."
                )
            has_own_seed = "seed" in item.settings and written.seed == self._seed(index, item)
            if not (has_own_seed or seed_is_known):
                result.seed, seed_is_known = (written.seed - index * SEED_STRIDE) % SEED_LIMIT, True
            if written.job not in plans or not (has_own_seed or written.seed == self._seed(index, Item(None))):
                advice = "Use those, or name another file."
                raise InputError(f"{output.path} was begun with another model, seed or settings. {advice}")
            self._plan = plans[written.job]
            plans = {written.job: self._plan}
            self._count(written)
            if written.failed:
                self._failed_lengths[index] = written.length
                failed.append((index, item))
        result.resumed = result.done - len(failed)
        if self._plan != self._plans[0]:
            result.warnings = [*result.warnings, _AS_BEGUN]
        return failed


def _open_input(batch: Batch) -> tuple[Iterable[Item], PromptSurvey]:
    if batch.unconditional:
        return [Item(None, prompt="")], PromptSurvey(total=1)
    try:
        items = read_items(
            batch.prompts, batch.file, batch.column, file_format=batch.format, template=batch.prompt_template
        )
        return items, items.survey()
    except InputError as error:
        if batch.prompt_template and error.field == "prompts":  # that is an evaluation's name for its templates
            error.field = "prompt_template"
        raise


def _title(batch: Batch) -> str:
    source = batch.file.name if batch.file else "Samples" if batch.unconditional else "Typed prompts"
    return f"{source} on {short_name(batch.target)}"


def _outcome(result: BatchResult) -> str:
    return f"{result.done:,} of {result.total:,}" + (f", {result.failed:,} failed" if result.failed else "")


BATCH_STUDY = StudyKind(
    name="batch",
    request=Batch,
    result=BatchResult,
    activity="a batch",
    title=_title,
    outcome=_outcome,
    prepare=BatchRun,
    recover=recount,
)
