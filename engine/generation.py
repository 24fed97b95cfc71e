"""One turn on a model: requests become prompts, prompts become replies, and replies become runs."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import psutil

from tokenpace.engine.decoding import decode
from tokenpace.engine.errors import InputError
from tokenpace.engine.events import Finished, Refused, Started
from tokenpace.engine.host import Turn
from tokenpace.engine.machine import CpuWatch
from tokenpace.engine.orders import Order, open_reply
from tokenpace.engine.reply import Reply
from tokenpace.engine.run import Run, decode_rate
from tokenpace.engine.stream import Job

WARM_UP_TOKENS = 3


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
    """Lives on the worker, where tokens are timed."""

    def __init__(self, job: Job, turn: Turn, context: Context, deliver: Callable[[Finished], None]) -> None:
        self._job = job
        self._turn = turn
        self._model = turn.model
        self._context = context
        self._deliver = deliver
        self._process = psutil.Process()
        self._load_s = turn.load_s
        self._orders: Sequence[Order] = ()

    def warm_up(self, order: Order) -> None:
        """A few tokens of the same prompt, unrecorded, if the model has not run yet."""
        if not self._model.cold:
            return
        self._job.report("load", f"Warming up {self._model.target}")
        settings = order.request.settings.replace(max_tokens=WARM_UP_TOKENS, ignore_eos=True, stop=(), stop_tokens=())
        short = replace(order, request=order.request.model_copy(update={"settings": settings}))
        Generation(self._job.part(lambda event: None), self._turn, self._context, lambda event: None).run([short])
        self._job.check_cancelled()

    def run(self, orders: Sequence[Order]) -> None:
        cpu, created_at, began = CpuWatch(), datetime.now(UTC), self._context.clock()
        replies = []
        self._orders = orders
        for index, order in enumerate(orders):
            try:
                replies.append(open_reply(self._model, order, index, self._job.emit))
            except InputError as error:
                self._job.emit(Refused(error, index))
        queue_s = self._turn.queue_s
        for number, group in enumerate(self._groups(replies)):
            if number:  # waiting for the groups before it is queueing, not work
                now = self._context.clock()
                cpu, queue_s, began = CpuWatch(), queue_s + now - began, now
            self._decode(group, began, cpu, created_at, queue_s)

    def _groups(self, replies: list[Reply]) -> Iterator[list[Reply]]:
        """As many together as can be: padded to one width, a batch must still fit the context."""
        context_length = self._model.context_length
        group: list[Reply] = []
        for reply in replies:
            together = [*group, reply]
            width = max(len(r.prompt.ids) for r in together) + max(r.limit for r in together)
            batchable = self._model.backend.plain_attention and (not context_length or width <= context_length)
            if group and not (batchable and reply.settings.kv_cache == group[0].settings.kv_cache):
                yield group
                group = []
            group.append(reply)
        if group:
            yield group

    def _decode(self, group: list[Reply], began: float, cpu: CpuWatch, created_at: datetime, queue_s: float) -> None:
        model, context = self._model, self._context
        cold, model.cold = model.cold, False
        on_gpu = model.backend.peak_device_memory() is not None  # which also starts a new peak
        peak_memory, converting = 0, context.converting()
        load_s, self._load_s = self._load_s, 0.0
        uncounted_from = self._process.memory_info().rss if cold and len(group) == 1 else None
        if cold and len(group) > 1:
            model.growth_bytes = None  # a batch's working memory would be taken for the model's
        for reply in group:
            warnings = (*context.warnings, *reply.prompt.warnings)
            self._job.emit(
                Started(str(model.target), reply.prompt.text, len(reply.prompt.ids), cold, warnings, reply.index)
            )

        def on_step(ended: list[Reply]) -> None:
            nonlocal peak_memory, converting, uncounted_from
            converting = converting or context.converting()
            if not on_gpu:
                peak_memory = max(peak_memory, self._process.memory_info().rss)
            elif ended:
                peak_memory = max(peak_memory, model.backend.peak_device_memory() or 0)
            if ended and uncounted_from is not None and model.growth_bytes is not None:
                model.growth_bytes, uncounted_from = model.growth_bytes + peak_memory - uncounted_from, None
            for reply in ended:
                run = self._record(
                    reply,
                    created_at=created_at,
                    load_s=load_s,
                    queue_s=queue_s,
                    cold=cold,
                    contended=len(group) > 1
                    or context.shared
                    or (not on_gpu and (converting or cpu.others_were_busy())),
                    batch_size=len(group),
                    peak_memory_bytes=peak_memory,
                )
                self._deliver(Finished(run, reply.index, tuple(reply.choices[: run.completion_tokens])))

        decode(model.backend, group, lambda: context.clock() - began, self._job.cancelled, on_step)

    def _record(self, reply: Reply, **circumstances: Any) -> Run:
        model, context = self._model, self._context
        times, ttft_s = reply.token_times_s, reply.first_token_s
        return Run(
            id=uuid.uuid4().hex,
            session=context.session,
            kind=context.kind,
            target=str(model.target),
            revision=model.revision,
            tokenizer=self._orders[reply.index].request.tokenizer,
            workload=self._orders[reply.index].request.workload,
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
            cached_tokens=0,  # every run reads its whole prompt
            completion_tokens=len(reply.token_ids),
            finish_reason=reply.finish_reason or "error",
            error=reply.error,
            ttft_s=ttft_s,
            total_s=times[-1] if times else ttft_s,
            decode_tps=decode_rate(len(times), times[0], times[-1]) if times else None,
            prefill_tps=len(reply.prompt.ids) / ttft_s if ttft_s else None,
            token_times_s=times,
            machine=context.machine,
            versions=context.versions,
            warnings=[*context.warnings, *reply.prompt.warnings, *reply.warnings()],
            **circumstances,
        )
