"""Feeds the same tokens to a reference and a target.

The reference's logits wait on disk, a bounded amount at a time, so that only one model need be in memory.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from tokenpace.engine.dispatch import Dispatcher
from tokenpace.engine.errors import InputError, StorageError
from tokenpace.engine.events import Measured
from tokenpace.engine.host import Placed, Turn
from tokenpace.engine.loaded import read_tokenizer
from tokenpace.engine.models.placement import choose
from tokenpace.engine.quality.passages import Passages
from tokenpace.engine.quality.report import QualityRequest
from tokenpace.engine.quality.tally import Passage, Tally
from tokenpace.engine.scoring import score
from tokenpace.engine.stream import Job
from tokenpace.engine.target import Target

ROUND_BYTES = 10**9
_HIGHEST_FIRST = ("fp32", "bf16", "fp16", "int8", "int4")


class Measurement:
    def __init__(self, dispatcher: Dispatcher, job: Job, scratch: Path) -> None:
        self._dispatcher = dispatcher
        self._host = dispatcher.host
        self._job = job
        self._scratch = scratch
        self._tally = Tally()
        self._width = 0  # of the reference's logits

    def run(self, request: QualityRequest) -> None:
        job, passages = self._job, Passages(request)
        reference_name = request.reference or self._default_reference(request.target)
        self._check_vocabularies(request.target, reference_name, request.tokenizer)
        target, reference = (
            self._dispatcher.place(job, name, request.tokenizer) for name in (request.target, reference_name)
        )
        todo, done = passages.make(self._dispatcher, job, reference), 0
        try:
            self._scratch.mkdir(parents=True, exist_ok=True)
            while True:
                # Not in the system's temporary folder, which may be memory.
                with tempfile.TemporaryFile(dir=self._scratch) as file:
                    waiting = self._fill(file, todo, reference, done, passages.total)
                    if not waiting:
                        break
                    file.seek(0)
                    for passage in waiting:
                        job.report(
                            "score",
                            f"The target is reading text {done + 1:,} of {passages.total:,}",
                            done / passages.total,
                        )
                        self._host.use(job, target, partial(self._compare, passage, file))
                        done += 1
        except OSError as error:
            raise StorageError(
                f"Cannot write to {self._scratch}: {error.strerror}. About 1 GB of disk is needed."
            ) from None
        if not self._tally.tokens:
            raise InputError(" ".join(["No prompt gave any tokens to measure.", *passages.warnings[:3]]))
        warnings = list(dict.fromkeys([*target.warnings, *reference.warnings, *passages.warnings]))
        if reference.option.target.precision != "fp32":
            warnings.append(f"The reference is {reference.option.target.precision}, so its own loss is not counted.")
        job.emit(Measured(self._tally.report(str(target.option.target), str(reference.option.target), warnings)))

    def _fill(
        self, file: IO[bytes], todo: Iterator[Passage], reference: Placed, done: int, total: int
    ) -> list[Passage]:
        waiting: list[Passage] = []
        while file.tell() < ROUND_BYTES and (passage := next(todo, None)):
            number = done + len(waiting)
            self._job.report("score", f"The reference is reading text {number + 1:,} of {total:,}", number / total)
            self._host.use(self._job, reference, partial(self._write, passage, file))
            waiting.append(passage)
        return waiting

    def _write(self, passage: Passage, file: IO[bytes], turn: Turn) -> None:
        for logits in score(turn.model, passage.prompt, passage.reply, self._job.cancelled):
            self._width = logits.shape[1]
            file.write(logits.tobytes())

    def _compare(self, passage: Passage, file: IO[bytes], turn: Turn) -> None:
        model, start = turn.model, 0
        length = len(passage.prompt) + len(passage.reply)
        if model.context_length and length > model.context_length:
            raise InputError(
                f"The text of {passage.source} has {length:,} tokens, and the target's context holds "
                f"{model.context_length:,}. Shorten the prompt or the reply."
            )
        for logits in score(model, passage.prompt, passage.reply, self._job.cancelled):
            stored = np.frombuffer(file.read(len(logits) * self._width * 4), dtype=np.float32)
            self._tally.add(passage, start, stored.reshape(len(logits), -1), logits, model.tokenizer)
            start += len(logits)

    def _default_reference(self, name: str) -> str:
        target = Target.parse(name)
        library = self._host.library
        source = library.find(self._dispatcher.presets.load().model(target.model).model)
        options = self._host.options(source)
        choose(target, options)  # its own refusal comes first
        usable = [o.target for o in options if o.problem is None and not o.target.device.startswith("openvino:")]
        # Among equals: one that is stored, and else one that needs no conversion.
        best = min(
            usable,
            key=lambda t: (_HIGHEST_FIRST.index(t.precision), not library.is_stored(source, t), t.device == "openvino"),
        )
        return str(Target(target.model, best.device, best.precision))

    def _check_vocabularies(self, target: str, reference: str, tokenizer: str | None) -> None:
        presets, library = self._dispatcher.presets.load(), self._host.library
        sources = [library.find(presets.model(Target.parse(name).model).model) for name in (target, reference)]
        if sources[0].name == sources[1].name:
            return
        vocabularies = []
        for name, source in zip((target, reference), sources, strict=True):
            # A model's own tokenizer is a small download, so the refusal need not wait for its weights.
            folder = (
                library.own_tokenizer(self._job, source)
                or self._dispatcher.place(self._job, name, tokenizer).ready.tokenizer_folder
            )
            vocabularies.append(read_tokenizer(folder, library.trust_remote_code).vocabulary())
        if vocabularies[0] != vocabularies[1]:
            raise InputError(
                f"{sources[0].name} and {sources[1].name} have different vocabularies ({len(vocabularies[0]):,} and "
                f"{len(vocabularies[1]):,} tokens), so their probabilities cannot be compared. Choose a reference "
                "with the same tokenizer, or compare their replies instead."
            )
