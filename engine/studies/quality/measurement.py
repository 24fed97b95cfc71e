"""Feeds the same tokens to a reference and a target.

The reference's logits wait on disk, a bounded amount at a time, so that only one model need be in memory.
"""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from tokenpace.engine.backends.files import precision_of
from tokenpace.engine.core.errors import InputError, ModelError, StorageError, TokenpaceError
from tokenpace.engine.core.events import Measured
from tokenpace.engine.core.quality import QualityReport
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.decoding.model import Lease
from tokenpace.engine.decoding.scoring import score
from tokenpace.engine.models.loading import read_tokenizer
from tokenpace.engine.models.placement import choose
from tokenpace.engine.models.placer import Placed
from tokenpace.engine.serving.local import LocalServer
from tokenpace.engine.studies.footprint import measure_local_footprint
from tokenpace.engine.studies.quality.drift import judged
from tokenpace.engine.studies.quality.passages import Passages
from tokenpace.engine.studies.quality.spec import QualityRequest
from tokenpace.engine.studies.quality.tally import Passage, Tally

log = logging.getLogger(__name__)

ROUND_BYTES = 10**9


@dataclass
class _Scored:
    placed: Placed
    tally: Tally = field(default_factory=Tally)
    error: TokenpaceError | None = None


class Measurement:
    def __init__(self, local: LocalServer, job: Job, scratch: Path) -> None:
        self._local = local
        self._placer = local.placer
        self._job = job
        self._scratch = scratch
        self._width = 0  # of the reference's logits

    def run(self, request: QualityRequest) -> None:
        (outcome,) = self.measure(request, [request.target])
        if isinstance(outcome, TokenpaceError):
            raise outcome
        sizes = [
            measure_local_footprint(self._local, self._job, name, tokenizer=request.tokenizer)
            for name in (outcome.target, outcome.reference)
        ]
        unknown = dict.fromkeys(f"Memory could not be measured: {size.problem}" for size in sizes if size.problem)
        report = replace(outcome, warnings=[*outcome.warnings, *unknown])
        self._job.emit(Measured(judged(report, sizes[0].bytes, sizes[1].bytes)))

    def measure(self, request: QualityRequest, names: Sequence[str]) -> list[QualityReport | TokenpaceError]:
        """Several targets, against one reading by the reference. One that fails leaves the others."""
        job, passages = self._job, Passages(request)
        reference_name = request.reference or default_reference(self._local, request.target)
        for name in names:
            self._check_vocabularies(name, reference_name, request.tokenizer)
        targets = [_Scored(self._local.placer.place(job, name, request.tokenizer)) for name in names]
        reference = self._local.placer.place(job, reference_name, request.tokenizer)
        todo, done = passages.make(self._local, job, reference), 0
        try:
            self._scratch.mkdir(parents=True, exist_ok=True)
            while live := [target for target in targets if target.error is None]:
                # Not in the system's temporary folder, which may be memory.
                with tempfile.TemporaryFile(dir=self._scratch) as file:
                    waiting = self._fill(file, todo, reference, done, passages.total)
                    if not waiting:
                        break
                    for target in live:
                        who = "The target" if len(targets) == 1 else str(target.placed.option.target)
                        self._read(target, who, file, enumerate(waiting, done), passages.total)
                    done += len(waiting)
        except OSError as error:
            raise StorageError(
                f"Cannot write to {self._scratch}: {error.strerror}. About 1 GB of disk is needed."
            ) from error
        return [target.error or _report(target, reference, passages) for target in targets]

    def _read(
        self, target: _Scored, who: str, file: IO[bytes], passages: Iterator[tuple[int, Passage]], total: int
    ) -> None:
        file.seek(0)
        try:
            for number, passage in passages:
                self._job.report("score", f"{who} is reading text {number + 1:,} of {total:,}", number / total)
                self._local.use(self._job, target.placed, partial(self._compare, target.tally, passage, file))
        except (InputError, ModelError) as error:
            log.info("%s could not be scored", target.placed.option.target, exc_info=True)
            target.error = error

    def _fill(
        self, file: IO[bytes], todo: Iterator[Passage], reference: Placed, done: int, total: int
    ) -> list[Passage]:
        waiting: list[Passage] = []
        while file.tell() < ROUND_BYTES and (passage := next(todo, None)):
            number = done + len(waiting)
            self._job.report("score", f"The reference is reading text {number + 1:,} of {total:,}", number / total)
            self._local.use(self._job, reference, partial(self._write, passage, file))
            waiting.append(passage)
        return waiting

    def _write(self, passage: Passage, file: IO[bytes], lease: Lease) -> None:
        for logits in score(lease.model, passage.prompt, passage.reply, self._job.cancelled, passage.images):
            self._width = logits.shape[1]
            file.write(logits.tobytes())

    def _compare(self, tally: Tally, passage: Passage, file: IO[bytes], lease: Lease) -> None:
        model, start = lease.model, 0
        length = len(passage.prompt) + len(passage.reply)
        if model.context_length and length > model.context_length:
            raise InputError(
                f"The text of {passage.source} has {length:,} tokens, and the target's context holds "
                f"{model.context_length:,}. Shorten the prompt or the reply."
            )
        for logits in score(model, passage.prompt, passage.reply, self._job.cancelled, passage.images):
            stored = np.frombuffer(file.read(len(logits) * self._width * 4), dtype=np.float32)
            tally.add(passage, start, stored.reshape(len(logits), -1), logits, model.tokenizer)
            start += len(logits)

    def _check_vocabularies(self, target: str, reference: str, tokenizer: str | None) -> None:
        presets, library = self._local.presets.load(), self._placer.library
        sources = [library.find(presets.model(Target.parse(name).model).model) for name in (target, reference)]
        if sources[0].name == sources[1].name:
            return
        vocabularies = []
        for name, source in zip((target, reference), sources, strict=True):
            # A model's own tokenizer is a small download, so the refusal need not wait for its weights.
            folder = (
                library.own_tokenizer(self._job, source)
                or self._local.placer.place(self._job, name, tokenizer).ready.tokenizer_folder
            )
            vocabularies.append(read_tokenizer(folder, library.trust_remote_code).vocabulary())
        if vocabularies[0] != vocabularies[1]:
            raise InputError(
                f"{sources[0].name} and {sources[1].name} have different vocabularies ({len(vocabularies[0]):,} and "
                f"{len(vocabularies[1]):,} tokens), so their probabilities cannot be compared. Choose a reference "
                "with the same tokenizer, or compare their replies instead."
            )


def default_reference(local: LocalServer, name: str) -> str:
    target = Target.parse(name)
    library = local.placer.library
    source = library.find(local.presets.load().model(target.model).model)
    options = local.placer.options(source)
    choose(target, options)  # its own refusal comes first
    usable = [option for option in options if option.problem is None]
    # An accelerator that `auto` never picks may compute in fewer bits than it stores.
    trusted = [o for o in usable if o.target.traits.auto_rank is not None or o.target.traits.is_cpu] or usable
    # Among equals: one that is stored, and else one that needs no conversion.
    best = max(
        trusted, key=lambda o: (precision_of(o.target).fidelity, library.is_stored(source, o.target), not o.converts)
    ).target
    return str(Target(target.model, best.device, best.precision))


def rounded_reference_warning(reference: Target) -> str:
    return f"The reference is {reference.precision}, so its own loss is not counted."


def _report(target: _Scored, reference: Placed, passages: Passages) -> QualityReport:
    if not target.tally.tokens:
        raise InputError(" ".join(["No prompt gave any tokens to measure.", *passages.warnings[:3]]))
    warnings = list(dict.fromkeys([*target.placed.warnings, *reference.warnings, *passages.warnings]))
    if not precision_of(reference.option.target).exact:
        warnings.append(rounded_reference_warning(reference.option.target))
    return target.tally.report(str(target.placed.option.target), str(reference.option.target), warnings)
