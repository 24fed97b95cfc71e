"""Tracks requests that start together on one model. Each becomes a sequence to decode, and then a Run."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import psutil

from tokenpace.engine.backends.failures import OutOfMemory
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.events import Finished, Refused, Started
from tokenpace.engine.core.machine import CpuWatch
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.run import Run, decode_rate
from tokenpace.engine.core.stream import Job
from tokenpace.engine.decoding.model import Lease
from tokenpace.engine.decoding.preparation import ResolvedRequest, open_reply
from tokenpace.engine.decoding.step import Sequence
from tokenpace.engine.models.placer import Placed

log = logging.getLogger(__name__)

WARM_UP_TOKENS = 3
_PACE_TOKENS = 32
_MEMORY_EVERY_STEPS = 8  # reading RSS would add a third to Tokenpace's own overhead in every step


@dataclass(frozen=True)
class Generation:
    """Requests that are to start together on one model, with all that is needed to make their runs."""

    job: Job
    placed: Placed
    requests: list[ResolvedRequest]
    policy: RunPolicy
    make_run: Callable[..., Run]
    clock: Callable[[], float]
    converting: Callable[[], bool]
    """Returns whether a model is being converted, which competes with the replies for the processor."""


class SequenceGroup:
    """The sequences of one Generation. It lives on the scheduler's thread, and their clock starts when it is made."""

    def __init__(self, generation: Generation, lease: Lease) -> None:
        self.lease = lease
        self.sequences: list[Sequence] = []
        self._generation, self._job = generation, generation.job
        self._model = model = lease.model
        self._process = psutil.Process()
        self._delays: list[str] = []
        self._peak_memory = self._steps = 0
        self._cpu, self._created_at, self._began = CpuWatch(), datetime.now(UTC), generation.clock()
        try:
            for index, resolved in enumerate(generation.requests):
                self._open(index, resolved)
        except BaseException:
            self.abandon()
            raise
        self._cold = bool(self.sequences) and model.begin_run()
        model.backend.peak_device_memory()  # resets the peak, which is then read after each step
        self._converting = generation.converting()
        self.contended = len(self.sequences) > 1
        for reply in (sequence.reply for sequence in self.sequences):
            warnings = (*generation.placed.warnings, *reply.prompt.warnings)
            self._job.emit(
                Started(str(model.target), reply.prompt.text, len(reply.prompt.ids), self._cold, warnings, reply.index)
            )

    @property
    def cancelled(self) -> bool:
        return self._job.cancelled.is_set()

    def remaining_s(self) -> float | None:
        """Returns the time until the longest reply would reach its limit, at its recent pace. It is thread-safe."""
        replies = [sequence.reply for sequence in list(self.sequences)]
        paces = ((reply.room, reply.token_times_s[-_PACE_TOKENS:]) for reply in replies)
        left_s = [room * (times[-1] - times[0]) / (len(times) - 1) for room, times in paces if len(times) > 1]
        return max(left_s, default=None)

    def after_step(self, delays: list[str], device_peak: int | None) -> None:
        """Records a step's delays and memory, and emits a Run for each reply that finished in it."""
        ended = [sequence for sequence in self.sequences if sequence.reply.finish_reason]
        self._delays += delays
        self._converting |= self._generation.converting()
        if device_peak is not None:
            self._peak_memory = max(self._peak_memory, device_peak)
        elif ended or not self._steps % _MEMORY_EVERY_STEPS:
            self._peak_memory = max(self._peak_memory, self._process.memory_info().rss)
        self._steps += 1
        if ended and self._cold:
            self._model.end_first_run(None if self.contended or self.lease.draft else self._peak_memory)
        for sequence in ended:
            self.sequences.remove(sequence)
            sequence.close()
            run = self._record(sequence)
            reply = sequence.reply
            self._job.emit(Finished(run, reply.index, tuple(reply.choices[: run.completion_tokens]), reply.end_choice))

    def abandon(self) -> None:
        while self.sequences:
            self.sequences.pop().close()

    def _open(self, index: int, resolved: ResolvedRequest) -> None:
        model, policy = self._model, self._generation.policy
        try:
            reply = open_reply(model, resolved, policy, index, self._job.emit)
            if (room := self.lease.kv_tokens) is not None and (size := len(reply.prompt.ids)) >= room:
                message = f"The prompt has {size:,} tokens, and the GPU has room for {room:,} beside {model.target}."
                raise OutOfMemory(message)
        except (InputError, OutOfMemory) as error:
            log.info("A request for %s was refused", model.target, exc_info=True)
            self._job.emit(Refused(error, index))
            return
        self.sequences.append(Sequence(self.lease, reply, policy, self._job.cancelled, self._elapsed_s))

    def _elapsed_s(self) -> float:
        return self._generation.clock() - self._began

    def _record(self, sequence: Sequence) -> Run:
        model, placed, reply = self._model, self._generation.placed, sequence.reply
        request, times, ttft_s = reply.request, reply.token_times_s, reply.first_token_s
        on_cpu = model.backend.device_memory_bytes is None
        notices = (placed.warnings, model.backend.warnings, reply.prompt.warnings, reply.warnings(), self._delays)
        return self._generation.make_run(
            request,
            model.backend.runtime,
            created_at=self._created_at,
            target=str(model.target),
            revision=model.revision,
            tokenizer=request.tokenizer,
            prompt_token_ids=reply.prompt.ids,
            forced_tokens=min(len(reply.forced), len(reply.token_ids)),
            model_memory_bytes=model.measured_memory(),
            model_disk_bytes=model.disk_bytes,
            prompt=reply.prompt.text,
            text=reply.content.answer,
            reasoning=reply.content.reasoning,
            reasoning_tokens=reply.content.reasoning_tokens,
            answer_ttft_s=reply.first_answer_s,
            tool_calls=tuple(reply.content.calls),
            reply_format=reply.prompt.reply_format if reply.content.is_marked else None,
            token_ids=reply.token_ids,
            settings=reply.settings,
            prompt_tokens=len(reply.prompt.ids),
            cached_tokens=sequence.cached_tokens,
            completion_tokens=len(reply.token_ids),
            finish_reason=reply.finish_reason or "error",
            error=reply.error,
            load_s=self.lease.load_s,
            queue_s=self.lease.queue_s,
            ttft_s=ttft_s,
            total_s=times[-1] if times else ttft_s,
            decode_tps=decode_rate(len(times), times[0], times[-1]) if times else None,
            prefill_tps=(len(reply.prompt.ids) - sequence.cached_tokens) / ttft_s if ttft_s else None,
            token_times_s=times,
            speculation=sequence.proposer.summary() if sequence.proposer else None,
            cold=self._cold or bool(self._delays),
            contended=self.contended or (on_cpu and (self._converting or self._cpu.others_were_busy())),
            batch_size=sequence.batch_size,
            peak_memory_bytes=self._peak_memory,
            chosen_because=placed.reason,
            images=reply.prompt.images,
            image_s=sequence.image_s,
            warnings=list(itertools.chain(*notices)),
        )


def warm_up_group(generation: Generation, lease: Lease) -> SequenceGroup:
    """Returns a group that writes a few tokens for the first prompt, which are neither shown nor stored."""
    job, resolved = generation.job, generation.requests[0]
    job.report("load", f"Warming up {lease.model.target}")
    settings = resolved.request.settings.replace(
        max_tokens=WARM_UP_TOKENS, ignore_eos=True, stop=(), stop_tokens=(), json_schema=None
    )
    short = resolved.request.model_copy(update={"settings": settings, "reuse_key": None, "score_prompt": False})
    unseen = replace(generation, job=job.part(lambda event: None), requests=[replace(resolved, request=short)])
    return SequenceGroup(unseen, lease)


def record_step(groups: list[SequenceGroup]) -> None:
    """Tells the groups that shared a step about its delays and peak memory, which a backend reports only once."""
    models = {model for group in groups for model in group.lease.models}
    delays = [delay for model in models for delay in (*model.backend.take_delays(), *model.images.take_delays())]
    device_peak = groups[0].lease.model.backend.peak_device_memory()
    for group in groups:
        group.after_step(delays, device_peak)
