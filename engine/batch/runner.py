"""Runs a batch: some prompts at a time, with results in input order and memory that stays flat."""

import hashlib
import itertools
import json
import os
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from tokenpace.engine.batch.items import Item, to_item
from tokenpace.engine.batch.output import OutputFile
from tokenpace.engine.batch.reader import PromptFile
from tokenpace.engine.batch.records import BatchRecord
from tokenpace.engine.batch.spec import DEFAULT_BATCH_TOKENS, Batch
from tokenpace.engine.errors import Cancelled, InputError
from tokenpace.engine.events import Finished, Progress, Refused
from tokenpace.engine.request import Request
from tokenpace.engine.settings import SEED_LIMIT, new_seed
from tokenpace.engine.stream import Stream
from tokenpace.engine.target import Target

if TYPE_CHECKING:
    from tokenpace.engine.engine import Engine

SEED_STRIDE = 1_000_003  # so that batches with seeds 0, 1, 2… share no samples


@dataclass
class BatchResult:
    """The counts cover the whole output. The speed covers this call only, without loading and waiting."""

    total: int
    output: Path | None
    seed: int
    done: int = 0
    resumed: int = 0
    failed: int = 0
    completion_tokens: int = 0
    duration_seconds: float = 0.0
    tokens_per_second: float | None = None
    cancelled: bool = False
    warnings: list[str] = field(default_factory=list)
    records: list[BatchRecord] = field(default_factory=list)
    """Filled by `Engine.batch` when there is no output file."""


class BatchRunner:
    """Making one checks the whole input, so that an ambiguous file is refused before any work."""

    def __init__(self, engine: "Engine", batch: Batch) -> None:
        self._engine = engine
        self._batch = batch
        self._cancelled = threading.Event()
        self._stream: Stream | None = None
        self._items, notes = _open_input(batch)
        self._settings = batch.settings.replace(max_tokens=batch.settings.max_tokens or DEFAULT_BATCH_TOKENS)
        if batch.unconditional or batch.samples_per_prompt > 1:
            if self._settings.temperature is None:  # a greedy default would make every sample the same
                self._settings = self._settings.replace(temperature=1.0)
            elif self._settings.temperature == 0 and batch.samples_per_prompt > 1:
                notes.append("At temperature 0, all samples of a prompt are the same.")
        seed = new_seed() if batch.settings.seed is None else batch.settings.seed
        self.result = BatchResult(self._count() * batch.samples_per_prompt, batch.output, seed, warnings=notes)
        self._check_output()
        self._job = self._fingerprint()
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
                while chunk := list(itertools.islice(todo, self._batch.batch_size)):
                    for event in self._run(chunk):
                        if isinstance(event, BatchRecord):
                            if output:
                                output.write(event)
                            self._tally(event.length, event.failed)
                        yield event
            except Cancelled:
                self.result.cancelled = True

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
            self._stream = self._engine.stream_batch(list(requests.values()))
            if self._cancelled.is_set():
                self._stream.cancel()
            with self._stream as stream:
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

    def _check_output(self) -> None:
        batch, path = self._batch, self._batch.output
        if path is None:
            return
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"Cannot write {path}. Name a file in a folder that exists and can be written.")
        if path.suffix.lower() in (".xlsx", ".xls", ".tsv"):
            raise InputError(f"Results are written as JSONL or CSV. End {path.name} in .jsonl or .csv.")
        if path.exists() and batch.file and path.samefile(batch.file):
            raise InputError(f"{path} is the input. Choose another file for the output.")
        if path.exists() and not (batch.resume or batch.overwrite):
            raise InputError(f"{path} exists. Go on with --resume, replace it with --overwrite, or name another.")

    def _fingerprint(self) -> str:
        batch, target = self._batch, Target.parse(self._batch.target)
        if batch.template:
            self._engine.presets.load().template(batch.template)
        check = self._engine.models.check(target.model)
        facts = [
            str(check.choose(target.device, target.precision).target),
            check.revision,
            self._settings.model_dump(exclude={"seed", "kv_cache"}, exclude_defaults=True),
            batch.model_dump(include={"chat", "system", "template", "tokenizer"}),
            batch.samples_per_prompt,
        ]
        return "job-" + hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]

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
        self._check_output()  # again, now that no other batch can create it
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
