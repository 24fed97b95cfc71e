"""Runs a batch: some prompts at a time, with results in input order and memory that stays flat."""

import hashlib
import itertools
import os
import threading
import uuid
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout

from tokenpace.engine.core.errors import Cancelled, InputError
from tokenpace.engine.core.events import Finished, Progress, Refused
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.settings import SEED_LIMIT, new_seed
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.datasets.dialogue import Dialogue, Outcome
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.datasets.reader import PromptSurvey, read_items
from tokenpace.engine.presets import PresetStore
from tokenpace.engine.serving.manager import ModelManager
from tokenpace.engine.serving.router import Router
from tokenpace.engine.studies.batch.fingerprint import fingerprint
from tokenpace.engine.studies.batch.output import OutputFile, check_output
from tokenpace.engine.studies.batch.records import BatchRecord
from tokenpace.engine.studies.batch.result import BatchResult
from tokenpace.engine.studies.batch.spec import DEFAULT_BATCH_TOKENS, Batch
from tokenpace.engine.studies.batch.window import SendWindow, share_out

SEED_STRIDE = 1_000_003  # so that batches with seeds 0, 1, 2… share no samples
_NETWORK = "The target is remote, so timings include the network."
_ESTIMATED = "The server gave no token counts for some results, so totals and rates are estimates."
_RAW_TO_INSTRUCT = (
    "This model is made for chat, and the prompts go to it as raw text, which it may answer with nothing. "
    "Add --chat to ask them as questions, or --raw if you mean it to continue them."
)
_CHATS_NOT_RAW = "Rows that are chats get the chat template, even when the others go as raw text."


class BatchHost(Protocol):
    """What a batch needs of an Engine, or of a study's context."""

    @property
    def home(self) -> Path: ...
    @property
    def router(self) -> Router: ...
    @property
    def models(self) -> ModelManager: ...
    @property
    def presets(self) -> PresetStore: ...
    def stream_batch(self, requests: Sequence[Request]) -> Stream: ...


class BatchRunner:
    """Making one checks the whole input, so that an ambiguous file is refused before any work."""

    def __init__(self, engine: BatchHost, batch: Batch) -> None:
        self._engine = engine
        self._cancelled = threading.Event()
        self._stream: Stream | SendWindow | None = None
        target, revision = engine.router.check(batch.target), None
        self._remote = target.remote
        self._items, self._contents = _open_input(batch)
        notes = self._contents.notes
        self._settings = batch.settings.replace(max_tokens=batch.settings.max_tokens or DEFAULT_BATCH_TOKENS)
        if batch.unconditional or batch.samples_per_prompt > 1:
            if self._settings.temperature is None:  # a greedy default would make every sample the same
                self._settings = self._settings.replace(temperature=1.0)
            elif self._settings.temperature == 0 and batch.samples_per_prompt > 1:
                notes.append("At temperature 0, all samples of a prompt are the same.")
        seed = new_seed() if batch.settings.seed is None else batch.settings.seed
        self.result = BatchResult(self._contents.total * batch.samples_per_prompt, batch.output, seed, warnings=notes)
        check_output(batch)
        if batch.template:
            engine.presets.load().template(batch.template)
        instruct = False
        if not target.remote:
            check = engine.models.check(target.model)
            target, revision = check.choose(target.device, target.precision).target, check.revision
            instruct = check.has_chat_template
        if batch.chat == "auto":
            chat = instruct or target.remote or bool(batch.system or batch.template)
            batch = batch.model_copy(update={"chat": chat and not batch.unconditional})
        notes += [_RAW_TO_INSTRUCT] if instruct and self._contents.texts and not (batch.chat or batch.raw) else []
        notes += [_CHATS_NOT_RAW] if batch.raw and self._contents.chats else []
        notes += [_NETWORK] if self._remote else []
        self._batch, self._job = batch, fingerprint(target, revision, batch, self._settings)
        levels = batch.concurrency or (batch.batch_size,)
        self._shares = dict(zip(levels, share_out(self.result.total, levels), strict=True))
        self._reuse_key = "" if self._remote else f"batch:{uuid.uuid4().hex}"  # what the rows share is read once
        self._new_tokens = 0

    def cancel(self) -> None:
        """Safe from any thread. Prompts that were under way are left for a resume."""
        self._cancelled.set()
        if self._stream:
            self._stream.cancel()

    def __iter__(self) -> Generator[Progress | BatchRecord, None, None]:
        todo = enumerate(item for item in self._items for _ in range(self._batch.samples_per_prompt))
        with ExitStack() as stack:
            output = self._open_output(stack, todo)
            try:
                for event in stack.enter_context(closing(self._send(todo) if self._remote else self._decode(todo))):
                    if isinstance(event, BatchRecord):
                        if output:
                            output.write(event)
                        self._tally(event.length, event.failed)
                    yield event
            except Cancelled:
                self.result.cancelled = True

    def _decode(self, todo: Iterator[tuple[int, Item]]) -> Generator[Progress | BatchRecord, None, None]:
        while chunk := list(itertools.islice(todo, self._batch.batch_size)):
            yield from self._run(chunk)

    def _send(self, todo: Iterator[tuple[int, Item]]) -> Generator[Progress | BatchRecord, None, None]:
        result, sent = self.result, dict[int, tuple[Item, Dialogue | InputError]]()

        def dialogues(count: int) -> Iterator[Dialogue | InputError]:
            for index, item in itertools.islice(todo, max(count, 0)):
                sent[index] = item, self._dialogue(index, item)
                yield sent[index][1]

        for level, end in zip(self._shares, itertools.accumulate(self._shares.values()), strict=True):
            window = SendWindow(lambda request: self._engine.stream_batch([request]), level, self._cancelled)
            self._stream, before_s, timed = window, result.duration_seconds, 0
            with closing(window.run(dialogues(end - result.done))) as events:
                for event in events:
                    if isinstance(event, Progress):
                        yield event
                        continue
                    tokens = window.tokens  # of later results too, since the time is theirs as well
                    self._time(before_s + window.seconds, tokens - timed)
                    timed = tokens
                    record = self._record(result.done, *sent.pop(result.done), event)
                    if record.run and record.run.counts_estimated and _ESTIMATED not in result.warnings:
                        result.warnings.append(_ESTIMATED)
                    yield record
            if point := window.point():
                result.by_concurrency.append(point)

    def _run(self, chunk: list[tuple[int, Item]]) -> Iterator[Progress | BatchRecord]:
        items = dict(chunk)
        ready: dict[int, BatchRecord] = {}
        unfinished: dict[int, Dialogue] = {}
        for index, item in chunk:
            if isinstance(dialogue := self._dialogue(index, item), Dialogue):
                unfinished[index] = dialogue
            else:
                ready[index] = self._record(index, item, dialogue, Refused(dialogue))

        def in_order() -> Iterator[BatchRecord]:
            while self.result.done in ready:
                yield ready.pop(self.result.done)

        while indexes := list(unfinished):
            with closing(self._together([dialogue.request for dialogue in unfinished.values()])) as events:
                for event in events:
                    if isinstance(event, Progress):
                        yield event
                    elif not unfinished[index := indexes[event.index]].go_on(event):
                        ready[index] = self._record(index, items[index], unfinished.pop(index), event)
                        yield from in_order()
        yield from in_order()

    def _together(self, requests: list[Request]) -> Generator[Progress | Outcome, None, None]:
        before_s, queue_s = self.result.duration_seconds, None
        self._stream = stream = self._engine.stream_batch(requests)
        if self._cancelled.is_set():
            stream.cancel()
        with stream:
            for event in stream:
                if isinstance(event, Finished) and event.run.finish_reason != "cancelled":
                    # Prompts that cannot share a batch wait for each other, which is still work.
                    queue_s = event.run.queue_s if queue_s is None else queue_s
                    work_s = event.run.queue_s - queue_s + (event.run.total_s or 0.0)
                    self._time(before_s + work_s, event.run.completion_tokens)
                if isinstance(event, Finished | Refused) or (isinstance(event, Progress) and event.stage != "resolve"):
                    yield event

    def _dialogue(self, index: int, item: Item) -> Dialogue | InputError:
        batch = self._batch
        try:
            request = item.request(
                self._settings,
                target=batch.target,
                system=batch.system,
                raw=not batch.chat,
                template=batch.template,
                tokenizer=batch.tokenizer,
                reuse_key=self._reuse_key,
            )
        except InputError as error:
            return error
        settings = request.settings.replace(seed=self._seed(index, item))
        return Dialogue(request.model_copy(update={"settings": settings}), item.follow_ups)

    def _seed(self, index: int, item: Item) -> int:
        if "seed" in item.settings:
            return (item.settings["seed"] + index % self._batch.samples_per_prompt * SEED_STRIDE) % SEED_LIMIT
        return (self.result.seed + index * SEED_STRIDE) % SEED_LIMIT

    def _record(self, index: int, item: Item, dialogue: Dialogue | InputError, outcome: Outcome) -> BatchRecord:
        run, problem = (outcome.run, None) if isinstance(outcome, Finished) else (None, str(outcome.error))
        earlier = tuple(dialogue.earlier) if isinstance(dialogue, Dialogue) else ()
        of_row = (item.id, item.expected, item.columns, earlier)
        return BatchRecord(index, item.line, item.context, self._seed(index, item), self._job, run, problem, *of_row)

    def _tally(self, tokens: int, failed: bool) -> None:
        self.result.done += 1
        self.result.failed += failed
        self.result.completion_tokens += tokens

    def _time(self, seconds: float, tokens: int) -> None:
        self._new_tokens += tokens
        self.result.duration_seconds = seconds = max(seconds, self.result.duration_seconds)
        self.result.tokens_per_second = self._new_tokens / seconds if seconds else None

    def _open_output(self, stack: ExitStack, todo: Iterator[tuple[int, Item]]) -> OutputFile | None:
        path = self._batch.output
        if path is None:
            return None
        name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
        try:
            # The page may run each step of this generator on another thread.
            stack.enter_context(FileLock(self._engine.home / "locks" / name, timeout=0, thread_local=False))
        except Timeout as error:
            raise InputError(f"Another batch is writing {path}. Wait for it, or name another file.") from error
        check_output(self._batch)  # again, now that no other batch can create it
        output = OutputFile(self._batch, self._contents)
        stack.callback(output.close)
        if self._batch.resume:
            self._skip_written(output, todo)
        return output

    def _skip_written(self, output: OutputFile, todo: Iterator[tuple[int, Item]]) -> None:
        seed_is_known = self._batch.settings.seed is not None
        for written in output.read_back():
            index, item = next(todo, (-1, Item(None)))
            # The first release trimmed every cell.
            contexts = map(output.as_written, (item.context, item.context.strip()))
            if written.index != index or written.context not in contexts:
                raise InputError(
                    f"{output.path}, record {self.result.done + 1}: it is for another prompt, so the input has "
                    "changed, or was misread by an earlier release. Restore the input, or name another output file."
                )
            # It also seeded every row from the batch's seed, so either is right for a row that has its own.
            if "seed" not in item.settings or written.seed != self._seed(index, item):
                if not seed_is_known:
                    self.result.seed, seed_is_known = (written.seed - index * SEED_STRIDE) % SEED_LIMIT, True
                if written.seed != self._seed(index, Item(None)):
                    raise _begun_otherwise(output)
            if written.job != self._job:
                raise _begun_otherwise(output)
            self._tally(written.length, written.failed)
        self.result.resumed = self.result.done


def _begun_otherwise(output: OutputFile) -> InputError:
    return InputError(f"{output.path} was begun with another model, seed or settings. Use those, or name another file.")


def _open_input(batch: Batch) -> tuple[Iterable[Item], PromptSurvey]:
    if batch.unconditional:
        return [Item(None, prompt="")], PromptSurvey(total=1)
    items = read_items(batch.prompts, batch.file, batch.column, file_format=batch.format)
    return items, items.survey()
