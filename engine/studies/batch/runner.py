"""Runs a batch: some prompts at a time, with results in input order and memory that stays flat."""

import hashlib
import itertools
import os
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from tokenpace.engine.core.errors import Cancelled, InputError
from tokenpace.engine.core.events import Finished, Progress, Refused
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.settings import SEED_LIMIT, new_seed
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.studies.batch.fingerprint import fingerprint
from tokenpace.engine.studies.batch.output import OutputFile, check_output
from tokenpace.engine.studies.batch.records import BatchRecord
from tokenpace.engine.studies.batch.result import BatchResult
from tokenpace.engine.studies.batch.spec import DEFAULT_BATCH_TOKENS, Batch
from tokenpace.engine.studies.batch.window import Window, share_out
from tokenpace.engine.studies.prompts.items import Item, to_item
from tokenpace.engine.studies.prompts.reader import PromptFile

if TYPE_CHECKING:
    from tokenpace.engine.engine import Engine

SEED_STRIDE = 1_000_003  # so that batches with seeds 0, 1, 2… share no samples
_NETWORK = "The target is remote, so timings include the network."
_ESTIMATED = "The server gave no token counts for some results, so totals and rates are estimates."


class BatchRunner:
    """Making one checks the whole input, so that an ambiguous file is refused before any work."""

    def __init__(self, engine: "Engine", batch: Batch) -> None:
        self._engine = engine
        self._batch = batch
        self._cancelled = threading.Event()
        self._stream: Stream | Window | None = None
        self._remote = engine.router.check(batch.target).remote
        self._items, notes = _open_input(batch)
        self._settings = batch.settings.replace(max_tokens=batch.settings.max_tokens or DEFAULT_BATCH_TOKENS)
        if batch.unconditional or batch.samples_per_prompt > 1:
            if self._settings.temperature is None:  # a greedy default would make every sample the same
                self._settings = self._settings.replace(temperature=1.0)
            elif self._settings.temperature == 0 and batch.samples_per_prompt > 1:
                notes.append("At temperature 0, all samples of a prompt are the same.")
        seed = new_seed() if batch.settings.seed is None else batch.settings.seed
        self.result = BatchResult(self._count() * batch.samples_per_prompt, batch.output, seed, warnings=notes)
        check_output(batch)
        self._job = fingerprint(engine, batch, self._settings)
        levels = batch.concurrency or (batch.batch_size,)
        self._shares = dict(zip(levels, share_out(self.result.total, levels), strict=True))
        notes += [_NETWORK] if self._remote else []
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
        result, sent = self.result, dict[int, Item]()

        def requests(count: int) -> Iterator[Request | InputError]:
            for index, item in itertools.islice(todo, max(count, 0)):
                sent[index] = item
                try:
                    yield self._request(index, item)
                except InputError as error:
                    yield error

        for level, end in zip(self._shares, itertools.accumulate(self._shares.values()), strict=True):
            self._stream = window = Window(lambda request: self._engine.stream_batch([request]), level, self._cancelled)
            before_s, timed = result.duration_seconds, 0
            with closing(window.run(requests(end - result.done))) as events:
                for event in events:
                    if isinstance(event, Progress):
                        yield event
                        continue
                    tokens = window.tokens  # of later results too, since the time is theirs as well
                    self._time(before_s + window.seconds, tokens - timed)
                    timed = tokens
                    record = self._record(result.done, sent.pop(result.done), event)
                    if record.run and record.run.counts_estimated and _ESTIMATED not in result.warnings:
                        result.warnings.append(_ESTIMATED)
                    yield record
            if point := window.point():
                result.by_concurrency.append(point)

    def _run(self, chunk: list[tuple[int, Item]]) -> Iterator[Progress | BatchRecord]:
        items = dict(chunk)
        ready: dict[int, BatchRecord] = {}
        requests: dict[int, Request] = {}
        for index, item in chunk:
            try:
                requests[index] = self._request(index, item)
            except InputError as error:
                ready[index] = self._record(index, item, Refused(error))

        def in_order() -> Iterator[BatchRecord]:
            while self.result.done in ready:
                yield ready.pop(self.result.done)

        if requests:
            indexes, before_s, queue_s = list(requests), self.result.duration_seconds, None
            self._stream = stream = self._engine.stream_batch(list(requests.values()))
            if self._cancelled.is_set():
                stream.cancel()
            with stream:
                for event in stream:
                    if isinstance(event, Progress) and event.stage != "resolve":
                        yield event
                    elif isinstance(event, Finished | Refused):
                        if isinstance(event, Finished):
                            if event.run.finish_reason == "cancelled":
                                raise Cancelled
                            # Prompts that cannot share a batch wait for each other, which is still work.
                            queue_s = event.run.queue_s if queue_s is None else queue_s
                            work_s = event.run.queue_s - queue_s + (event.run.total_s or 0.0)
                            self._time(before_s + work_s, event.run.completion_tokens)
                        index = indexes[event.index]
                        ready[index] = self._record(index, items[index], event)
                        yield from in_order()
        yield from in_order()

    def _request(self, index: int, item: Item) -> Request:
        if item.problem:
            raise InputError(item.problem)
        batch = self._batch
        return Request(
            target=batch.target,
            prompt=item.prompt,
            messages=item.messages,
            system=None if item.has_system else batch.system,
            raw=not (batch.chat or item.messages),
            template=batch.template,
            tokenizer=batch.tokenizer,
            settings=self._settings.replace(seed=self._seed(index)),
        )

    def _seed(self, index: int) -> int:
        return (self.result.seed + index * SEED_STRIDE) % SEED_LIMIT

    def _record(self, index: int, item: Item, outcome: Finished | Refused) -> BatchRecord:
        run, problem = (outcome.run, None) if isinstance(outcome, Finished) else (None, str(outcome.error))
        return BatchRecord(index, item.line, item.context, self._seed(index), self._job, run, problem)

    def _tally(self, tokens: int, failed: bool) -> None:
        self.result.done += 1
        self.result.failed += failed
        self.result.completion_tokens += tokens

    def _time(self, seconds: float, tokens: int) -> None:
        self._new_tokens += tokens
        self.result.duration_seconds = seconds = max(seconds, self.result.duration_seconds)
        self.result.tokens_per_second = self._new_tokens / seconds if seconds else None

    def _count(self) -> int:
        total, usable, first_bad = 0, False, None
        for item in self._items:
            total, usable = total + 1, usable or item.problem is None
            first_bad = first_bad or (item if item.problem else None)
        if not usable:
            name = self._batch.file.name if self._batch.file else "The list"
            where = f"Line {first_bad.line}: " if first_bad and first_bad.line else ""
            why = f"{where}{first_bad.problem}" if first_bad else "Add some, or give no input to sample from no prompt."
            raise InputError(f"{name} has no usable prompts. {why}")
        return total

    def _open_output(self, stack: ExitStack, todo: Iterator[tuple[int, Item]]) -> OutputFile | None:
        path = self._batch.output
        if path is None:
            return None
        name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
        try:
            # The page may run each step of this generator on another thread.
            stack.enter_context(FileLock(self._engine.home / "locks" / name, timeout=0, thread_local=False))
        except Timeout:
            raise InputError(f"Another batch is writing {path}. Wait for it, or name another file.") from None
        check_output(self._batch)  # again, now that no other batch can create it
        output = OutputFile(path)
        stack.callback(output.close)
        if self._batch.resume and path.exists():
            self._skip_written(output, todo)
        return output

    def _skip_written(self, output: OutputFile, todo: Iterator[tuple[int, Item]]) -> None:
        for written in output.read_back():
            index, item = next(todo, (-1, None))
            if index == 0 and self._batch.settings.seed is None:
                self.result.seed = written.seed
            if item is None or (written.index, written.context) != (index, output.as_written(item.context)):
                raise InputError(
                    f"{output.path}, record {self.result.done + 1}: it is for another prompt, so the input has "
                    "changed. Restore the input, or name another output file."
                )
            if (written.job, written.seed) != (self._job, self._seed(index)):
                raise InputError(
                    f"{output.path} was begun with another model, seed or settings. Use those, or name another file."
                )
            self._tally(written.length, written.failed)
        self.result.resumed = self.result.done


def _open_input(batch: Batch) -> tuple[Iterable[Item], list[str]]:
    if batch.file is not None:
        file = PromptFile(batch.file, batch.format, batch.column)
        return file, list(file.notes)
    if batch.prompts is None:
        return [Item(None, prompt="")], []
    return [to_item(prompt, None) for prompt in batch.prompts], []
