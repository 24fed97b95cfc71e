"""A batch sends many prompts to one target, and writes the results in input order while memory stays flat.

Each record is also an item of the study, in short. A resumed batch asks for what its output lacks or has as failed.
"""

import hashlib
import itertools
import os
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

from filelock import FileLock, Timeout

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import Cancelled, InputError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.policy import BATCH
from tokenpace.engine.core.settings import SEED_LIMIT, new_seed
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.datasets.reader import PromptSurvey, read_items
from tokenpace.engine.grid.gateway import PreparedTarget
from tokenpace.engine.grid.sending import Dialogue, send, with_own_defaults
from tokenpace.engine.studies.batch.counting import Meter, item_of, recount
from tokenpace.engine.studies.batch.output import OutputFile, Written, check_output
from tokenpace.engine.studies.batch.plan import SEED_STRIDE, possible_plans
from tokenpace.engine.studies.batch.records import BatchRecord
from tokenpace.engine.studies.batch.results import BatchResult
from tokenpace.engine.studies.batch.spec import Batch
from tokenpace.engine.studies.kind import StudyContext, StudyKind

_NETWORK = Notice("The target is remote, so timings include the network.", "remote_timing", severity="info")
_ESTIMATED = Notice("The server gave no token counts for some results, so rates are estimates.", "estimated_counts")
_CHATS = Notice(
    "Rows that are chats get the chat template, though the others go as raw text.", "chat_rows", field="raw"
)
_AS_BEGUN = Notice("This goes on with the settings that its output was begun with.", "resumed_settings")

Entry = tuple[int, Item]


class BatchRun:
    """Making one reads the whole input, so that an ambiguous file is refused before any work. Calling it runs it."""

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
        notices = [*self._contents.notes, *[_CHATS] * bool(batch.raw and self._contents.chats), *[_NETWORK] * remote]
        if batch.settings.temperature == 0 and batch.samples_per_prompt > 1:
            same = "At temperature 0, all samples of a prompt are the same."
            notices.append(Notice(same, "equal_samples", field="settings.temperature"))
        seed = new_seed() if batch.settings.seed is None else batch.settings.seed
        self._result = BatchResult(
            self._contents.total * batch.samples_per_prompt, batch.output, seed, warnings=notices
        )
        self._levels = batch.concurrency or (batch.batch_size,)
        if len(self._levels) > 1 and self._result.total < sum(self._levels):
            raise InputError(
                f"These concurrencies need {sum(self._levels):,} results or more between them, and the batch has "
                f"{self._result.total:,}. Add prompts or samples, or choose lower ones.",
                field="concurrency",
            )
        # What the rows share is read once, and for this batch alone.
        self._reuse_key = "" if remote and context.owner is None else f"batch:{uuid.uuid4().hex}"
        self._failed_lengths: dict[int, int] = {}
        self._records: list[BatchRecord] = []
        context.publish(context.earlier or self._snapshot())

    def __call__(self) -> None:
        batch, context, result = self._batch, self._context, self._result
        todo: Iterator[Entry] = enumerate(item for item in self._items for _ in range(batch.samples_per_prompt))
        try:
            with ExitStack() as stack:
                output = self._open_output(stack)
                if output and batch.resume:
                    todo = itertools.chain(self._failed_in(output, todo), todo)
                    if context.earlier:
                        recount(batch, context.earlier, context.items, context.stored_items)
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
            context.publish(replace(self._snapshot(), records=self._records))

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
                result.tokens_per_second = (
                    result.timed_tokens / seconds if (seconds := result.duration_seconds) else None
                )
                context.publish(self._snapshot())
                context.job.report("batch", _outcome(result), result.done / result.total)
        if target.target.remote and meter.requests >= level:
            result.by_concurrency.append(meter.point(level))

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
            result.warnings += [] if _ESTIMATED in result.warnings else [_ESTIMATED]

    def _snapshot(self) -> BatchResult:
        result = self._result
        return replace(result, warnings=list(result.warnings), by_concurrency=list(result.by_concurrency))

    def _open_output(self, stack: ExitStack) -> OutputFile | None:
        if (path := self._batch.output) is None:
            return None
        name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
        try:
            stack.enter_context(FileLock(self._context.home / "locks" / name, timeout=0))
        except Timeout as error:
            raise InputError(f"Another batch is writing {path}. Wait for it, or name another file.") from error
        check_output(self._batch)  # again, since no other batch can create it any more
        return stack.enter_context(closing(OutputFile(self._batch, self._contents)))

    def _failed_in(self, output: OutputFile, todo: Iterator[Entry]) -> list[Entry]:
        """Takes from `todo` all that the output has already, and returns the entries whose records failed."""
        result, failed, seed_is_known = self._result, [], self._batch.settings.seed is not None
        plans = {plan.job_id(self._resolved): plan for plan in reversed(self._plans)}
        for written in output.read_back():
            index, item = next(todo, (-1, Item(None)))
            # A stored output may have trimmed its prompts, and may have seeded a row that has a seed from the batch's.
            if written.index != index or written.context not in map(
                output.as_written, (item.context, item.context.strip())
            ):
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
        result.warnings += [_AS_BEGUN] * (self._plan != self._plans[0])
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
