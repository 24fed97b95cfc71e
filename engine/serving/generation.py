"""One turn on a model: requests become prompts, prompts become replies, and replies become runs."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import psutil

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.events import Finished, Refused, Started
from tokenpace.engine.core.machine import CpuWatch
from tokenpace.engine.core.run import Run, decode_rate
from tokenpace.engine.core.stream import Job
from tokenpace.engine.decoding.model import Turn
from tokenpace.engine.decoding.orders import Order, open_reply, shortcuts_for
from tokenpace.engine.decoding.sequence import Track
from tokenpace.engine.decoding.step import step

WARM_UP_TOKENS = 3
_MEMORY_EVERY_STEPS = 8  # reading it costs a third of the rest of our work in a step


@dataclass(frozen=True)
class Context:
    """What the runs of one turn have in common."""

    session: str
    kind: str
    machine: dict[str, Any]
    versions: dict[str, str]
    warnings: tuple[str, ...]
    clock: Callable[[], float]
    converting: Callable[[], bool]
    shared: bool = False
    """Whether other models are being run at the same time, on purpose."""


class Generation:
    """Lives on the worker, where tokens are timed. Either `run` it, or `start` it and call `settle` after each step."""

    def __init__(self, job: Job, turn: Turn, context: Context, deliver: Callable[[Finished], None]) -> None:
        self.turn = turn
        self.tracks: list[Track] = []
        self.contended = context.shared
        self._job = job
        self._model = turn.model
        self._context = context
        self._deliver = deliver
        self._process = psutil.Process()
        self._delays: list[str] = []
        self._peak_memory = self._steps = 0

    def warm_up(self, order: Order) -> None:
        """A few tokens of the same prompt, unrecorded, if the model has not run yet."""
        if not self._model.cold:
            return
        self._job.report("load", f"Warming up {self._model.target}")
        settings = order.request.settings.replace(
            max_tokens=WARM_UP_TOKENS, ignore_eos=True, stop=(), stop_tokens=(), json_schema=None
        )
        short = replace(order, request=order.request.model_copy(update={"settings": settings, "reuse_key": None}))
        Generation(self._job.part(lambda event: None), self.turn, self._context, lambda event: None).run([short])
        self._job.check_cancelled()

    def run(self, orders: Sequence[Order]) -> None:
        try:
            self.start(orders)
            while self.tracks:
                step(self._model, self.tracks)
                settle([self])
        finally:
            self.abandon()

    def start(self, orders: Sequence[Order]) -> None:
        model, context = self._model, self._context
        self._orders, self._cpu, self._created_at, began = orders, CpuWatch(), datetime.now(UTC), context.clock()
        for index, order in enumerate(orders):
            try:
                reply = open_reply(model, order, index, self._job.emit)
            except InputError as error:
                self._job.emit(Refused(error, index))
                continue
            shortcuts = shortcuts_for(order.request, reply, context.kind, model)
            elapsed_s = lambda: context.clock() - began  # noqa: E731
            self.tracks.append(Track(model, self.turn.draft, reply, shortcuts, self._job.cancelled, elapsed_s))
        if not self.tracks:
            return
        self._cold = model.begin_run()
        self._on_gpu = model.backend.device_memory_bytes is not None
        model.backend.peak_device_memory()  # starts a new peak; each step's is taken as it ends
        self._converting = context.converting()
        self.contended |= len(self.tracks) > 1
        for reply in (track.reply for track in self.tracks):
            warnings = (*context.warnings, *reply.prompt.warnings)
            self._job.emit(
                Started(str(model.target), reply.prompt.text, len(reply.prompt.ids), self._cold, warnings, reply.index)
            )

    def after_step(self, delays: Sequence[str], device_peak: int | None) -> None:
        """Records the replies that the step has ended."""
        ended = [track for track in self.tracks if track.reply.finish_reason]
        self._delays += delays
        self._converting |= self._context.converting()
        if device_peak is not None:
            self._peak_memory = max(self._peak_memory, device_peak)
        elif ended or not self._steps % _MEMORY_EVERY_STEPS:
            self._peak_memory = max(self._peak_memory, self._process.memory_info().rss)
        self._steps += 1
        if ended and self._cold:
            self._model.end_first_run(None if self.contended or self.turn.draft else self._peak_memory)
        for track in ended:
            self.tracks.remove(track)
            track.close()
            run = self._record(track)
            self._deliver(Finished(run, track.reply.index, tuple(track.reply.choices[: run.completion_tokens])))

    def abandon(self) -> None:
        while self.tracks:
            self.tracks.pop().close()

    def _record(self, track: Track) -> Run:
        model, context, reply = self._model, self._context, track.reply
        request, times, ttft_s = self._orders[reply.index].request, reply.token_times_s, reply.first_token_s
        return Run(
            id=uuid.uuid4().hex,
            created_at=self._created_at,
            session=context.session,
            kind=context.kind,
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
            text=reply.text,
            token_ids=reply.token_ids,
            settings=reply.settings,
            prompt_tokens=len(reply.prompt.ids),
            cached_tokens=track.cached_tokens,
            completion_tokens=len(reply.token_ids),
            finish_reason=reply.finish_reason or "error",
            error=reply.error,
            load_s=self.turn.load_s,
            queue_s=self.turn.queue_s,
            ttft_s=ttft_s,
            total_s=times[-1] if times else ttft_s,
            decode_tps=decode_rate(len(times), times[0], times[-1]) if times else None,
            prefill_tps=(len(reply.prompt.ids) - track.cached_tokens) / ttft_s if ttft_s else None,
            token_times_s=times,
            speculation=track.guesser.summary() if track.guesser else None,
            cold=self._cold or bool(self._delays),
            contended=self.contended or (not self._on_gpu and (self._converting or self._cpu.others_were_busy())),
            batch_size=track.batch_size,
            peak_memory_bytes=self._peak_memory,
            machine=context.machine,
            versions=context.versions,
            warnings=[*context.warnings, *reply.prompt.warnings, *reply.warnings(), *self._delays],
        )


def settle(generations: Sequence[Generation]) -> None:
    """After a step that these shared. What a backend reports is reported once, and is true of them all."""
    if generations:
        models = {model for generation in generations for model in generation.turn.models}
        delays = [delay for model in models for delay in model.backend.take_delays()]
        device_peak = generations[0].turn.model.backend.peak_device_memory()
        for generation in generations:
            generation.after_step(delays, device_peak)
