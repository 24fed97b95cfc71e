"""Tracks requests that start together on one model. Each becomes a sequence to decode, and then a Run."""

import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import psutil

from tokenpace.engine.backends.failures import OutOfMemory
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.events import Finished, Refused, Started
from tokenpace.engine.core.machine import CpuWatch
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.run import Run, decode_rate
from tokenpace.engine.core.stream import Job
from tokenpace.engine.decoding.model import Lease
from tokenpace.engine.decoding.preparation import ResolvedRequest, open_reply, shortcuts_for
from tokenpace.engine.decoding.sequence import Sequence

log = logging.getLogger(__name__)

WARM_UP_TOKENS = 3
_PACE_TOKENS = 32
_MEMORY_EVERY_STEPS = 8  # reading it costs a third of the rest of our work in a step


@dataclass(frozen=True)
class RunContext:
    """The facts that go into every run of one group."""

    session: str
    policy: RunPolicy
    machine: dict[str, Any]
    versions: dict[str, str]
    warnings: tuple[str, ...]
    clock: Callable[[], float]
    converting: Callable[[], bool]
    chosen_because: str | None = None


class SequenceGroup:
    """The sequences of one job on one model.

    It lives on the scheduler's thread, and times them from when it is made.
    """

    def __init__(self, job: Job, lease: Lease, context: RunContext, requests: list[ResolvedRequest]) -> None:
        self.lease = lease
        self.sequences: list[Sequence] = []
        self.contended = False
        self._job = job
        self._model = model = lease.model
        self._context = context
        self._requests = requests
        self._process = psutil.Process()
        self._delays: list[str] = []
        self._peak_memory = self._steps = 0
        self._cpu, self._created_at, self._began = CpuWatch(), datetime.now(UTC), context.clock()
        try:
            for index, resolved in enumerate(requests):
                self._open(index, resolved)
        except BaseException:
            self.abandon()
            raise
        self._cold = bool(self.sequences) and model.begin_run()
        self._on_gpu = model.backend.device_memory_bytes is not None
        model.backend.peak_device_memory()  # starts a new peak; each step's is taken as it ends
        self._converting = context.converting()
        self.contended |= len(self.sequences) > 1
        for reply in (sequence.reply for sequence in self.sequences):
            warnings = (*context.warnings, *reply.prompt.warnings)
            job.emit(
                Started(str(model.target), reply.prompt.text, len(reply.prompt.ids), self._cold, warnings, reply.index)
            )

    @property
    def cancelled(self) -> bool:
        return self._job.cancelled.is_set()

    def remaining_s(self) -> float | None:
        """Returns the time until the longest reply would reach its limit, at its pace so far. Any thread may ask."""
        replies = [sequence.reply for sequence in list(self.sequences)]
        paces = ((reply.room, reply.token_times_s[-_PACE_TOKENS:]) for reply in replies)
        left_s = [room * (times[-1] - times[0]) / (len(times) - 1) for room, times in paces if len(times) > 1]
        return max(left_s, default=None)

    def after_step(self, delays: list[str], device_peak: int | None) -> None:
        """Records the replies that the step has ended."""
        ended = [sequence for sequence in self.sequences if sequence.reply.finish_reason]
        self._delays += delays
        self._converting |= self._context.converting()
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
        model, policy = self._model, self._context.policy
        try:
            reply = open_reply(model, resolved, policy, index, self._job.emit)
            _check_memory(self.lease, len(reply.prompt.ids))
        except (InputError, OutOfMemory) as error:
            log.info("A request for %s was refused", model.target, exc_info=True)
            self._job.emit(Refused(error, index))
            return
        shortcuts = shortcuts_for(resolved.request, reply, policy, model)
        self.sequences.append(Sequence(model, self.lease.draft, reply, shortcuts, self._job.cancelled, self._elapsed_s))

    def _elapsed_s(self) -> float:
        return self._context.clock() - self._began

    def _record(self, sequence: Sequence) -> Run:
        model, context, reply = self._model, self._context, sequence.reply
        request, times, ttft_s = self._requests[reply.index].request, reply.token_times_s, reply.first_token_s
        return Run(
            id=uuid.uuid4().hex,
            created_at=self._created_at,
            session=context.session,
            kind=context.policy.kind,
            target=str(model.target),
            revision=model.revision,
            tokenizer=request.tokenizer,
            workload=request.workload,
            owner=request.owner,
            prompt_token_ids=reply.prompt.ids,
            forced_tokens=min(len(reply.forced), len(reply.token_ids)),
            model_memory_bytes=model.measured_memory(),
            model_disk_bytes=model.disk_bytes,
            runtime=model.backend.runtime,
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
            contended=self.contended or (not self._on_gpu and (self._converting or self._cpu.others_were_busy())),
            batch_size=sequence.batch_size,
            peak_memory_bytes=self._peak_memory,
            machine=context.machine,
            versions=context.versions | ({"kernel": kernel} if (kernel := model.backend.runtime.kernel) else {}),
            chosen_because=context.chosen_because,
            images=reply.prompt.images,
            image_s=sequence.image_s,
            warnings=[
                *context.warnings,
                *model.backend.warnings,
                *reply.prompt.warnings,
                *reply.warnings(),
                *self._delays,
            ],
        )


def _check_memory(lease: Lease, prompt_tokens: int) -> None:
    if lease.kv_tokens is not None and prompt_tokens >= lease.kv_tokens:
        room = f"the GPU has room for {lease.kv_tokens:,} beside {lease.model.target}"
        raise OutOfMemory(f"The prompt has {prompt_tokens:,} tokens, and {room}.")


def warm_up_group(job: Job, lease: Lease, context: RunContext, resolved: ResolvedRequest) -> SequenceGroup:
    """Returns a group that writes a few tokens for the same prompt, which are neither shown nor stored."""
    job.report("load", f"Warming up {lease.model.target}")
    settings = resolved.request.settings.replace(
        max_tokens=WARM_UP_TOKENS, ignore_eos=True, stop=(), stop_tokens=(), json_schema=None
    )
    short = resolved.request.model_copy(update={"settings": settings, "reuse_key": None, "score_prompt": False})
    return SequenceGroup(job.part(lambda event: None), lease, context, [replace(resolved, request=short)])


def record_step(groups: list[SequenceGroup]) -> None:
    """Tells the groups that shared a step about its delays and peak memory, which a backend reports only once."""
    models = {model for group in groups for model in group.lease.models}
    delays = [delay for model in models for delay in (*model.backend.take_delays(), *model.images.take_delays())]
    device_peak = groups[0].lease.model.backend.peak_device_memory()
    for group in groups:
        group.after_step(delays, device_peak)
