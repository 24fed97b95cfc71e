"""A comparison runs its columns one after another, for fair timing, or together. Each resume adds or retries a turn."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace

from tokenpace.engine.core.errors import Cancelled, InputError
from tokenpace.engine.core.events import Delta, Event, Finished, Parted, Progress, Refused, Started
from tokenpace.engine.core.policy import BLIND, COMPARE
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.settings import new_seed
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.units import count
from tokenpace.engine.grid.sending import isolated
from tokenpace.engine.serving.local import Prepared
from tokenpace.engine.studies.compare import blind
from tokenpace.engine.studies.compare.parting import find_partings
from tokenpace.engine.studies.compare.records import (
    MAX_COLUMNS,
    ComparedReply,
    ComparedTurn,
    ComparisonRequest,
    ComparisonResult,
)
from tokenpace.engine.studies.kind import StudyContext, StudyKind

_NO_ROOM = "These targets cannot be in memory together, so they took turns."
_WRITING = Progress("wait", "Writing. The replies appear together, since their speed would give them away.")


class TurnWriter:
    """Runs one turn of a comparison, and publishes the result as its replies grow."""

    def __init__(self, request: ComparisonRequest, context: StudyContext[ComparisonResult]) -> None:
        self._request, self._context, self._gateway = request, context, context.gateway
        earlier = context.earlier or _empty_result(request)
        _check(request, earlier)
        columns = range(len(request.requests))
        kept = dict(enumerate(earlier.turns[-1].replies)) if request.turn < len(earlier.turns) else {}
        unfinished = [column for column in columns if not (column in kept and kept[column].finished)]
        self._columns = unfinished if request.only is None else [request.only]
        kept |= {column: ComparedReply(request.variant(column)) for column in self._columns}
        replies = tuple(kept.get(column, ComparedReply()) for column in range(max(kept) + 1))
        asked = request.question
        turn = ComparedTurn(asked.content, replies, request.requests[0].raw, images=asked.images, files=asked.files)
        self._result = replace(earlier, turns=(*earlier.turns[: request.turn], turn), ready_for_vote=False)
        self._policy, self._writing = BLIND if self._result.hidden else COMPARE, False
        self._lock = threading.Lock()  # columns that run together report from several threads
        context.publish(self._result)

    def __call__(self) -> None:
        job = self._context.job.part(self._note)
        try:
            job.cancelled.wait(self._request.pause_s)
            self._write(self._prepare())
            if any(run.finish_reason == "cancelled" for run in map(self._turn.runs.get, self._columns) if run):
                raise Cancelled
            if self._request.mark_partings:
                find_partings(self._gateway, job, self._turn.runs)
        finally:
            self._settle()

    @property
    def _turn(self) -> ComparedTurn:
        return self._result.turns[-1]

    def _prepare(self) -> dict[int, Prepared | Request]:
        """Downloads and converts all that the columns need, before anything is timed."""
        # The columns share a seed, so that they differ only where the models do. A retried one draws its own.
        seeds = [run.settings.seed for run in self._turn.runs.values() if self._request.only is None]
        seed, prepared = seeds[0] if seeds and seeds[0] is not None else new_seed(), {}
        requests = {column: self._with_own_turns(column) for column in self._columns}
        # Local models come last, so that the other columns show "Waiting" at once, even during a download.
        for column in sorted(requests, key=lambda column: self._gateway.is_local_model(requests[column].target)):
            request, job = requests[column], self._job_of(column)
            if request.settings.seed is None:
                request = request.model_copy(update={"settings": request.settings.replace(seed=seed)})
            with self._isolated(column):
                prepared[column] = self._gateway.prepare_request(job, request)
                job.report("wait", "Waiting for its turn")
        return prepared

    def _with_own_turns(self, column: int) -> Request:
        """Fills in a column's earlier replies in a blind round, where the caller cannot know which they were."""
        request, turn = self._request.requests[column], self._request.turn
        if not (self._result.blind and turn):
            return request
        system = [message for message in request.messages[:1] if message.role == "system"]
        messages = (*system, *self._result.conversation(column, turn), request.turns()[-1])
        return request.model_copy(update={"prompt": None, "images": (), "files": (), "messages": messages})

    def _write(self, prepared: dict[int, Prepared | Request]) -> None:
        if self._request.together and prepared:  # one batch per device, and other columns on threads
            local = [(self._job_of(column), each) for column, each in prepared.items() if isinstance(each, Prepared)]
            others = {column: each for column, each in prepared.items() if isinstance(each, Request)}
            with ThreadPoolExecutor(MAX_COLUMNS) as threads:
                sent = threads.map(self._send, others, others.values())
                self._gateway.generate_together(self._job_of(min(prepared)), local, self._policy)
                list(sent)
        for column, each in sorted(prepared.items()):
            if self._request.together and isinstance(each, Prepared):
                each = replace(each, placed=replace(each.placed, warnings=(*each.placed.warnings, _NO_ROOM)))
            if not (self._turn.replies[column].run or self._turn.replies[column].problem):
                self._send(column, each)

    def _send(self, column: int, prepared: Prepared | Request) -> None:
        with self._isolated(column):
            self._gateway.generate(self._job_of(column), prepared, self._policy)

    def _job_of(self, column: int) -> Job:
        return self._context.job.part(lambda event: self._note(replace(event, index=column)))

    def _isolated(self, column: int) -> AbstractContextManager[None]:
        self._context.job.check_cancelled()
        return isolated(lambda error: self._note(Refused(error, column)))

    def _note(self, event: Event) -> None:
        with self._lock:
            turn = self._turn
            if isinstance(event, Parted):
                turn = replace(turn, partings=(*turn.partings, event))
            else:
                replies = list(turn.replies)
                replies[event.index] = _after(replies[event.index], event)
                turn = replace(turn, replies=tuple(replies))
            self._result = self._result.with_last_turn(turn)
            self._context.publish(self._result)
            self._writing |= isinstance(event, Started)
        if not self._result.hidden:
            self._context.job.emit(event)
        elif isinstance(event, Progress | Started):  # how long each column took would give them away too
            self._context.job.emit(_WRITING if self._writing else event)

    def _settle(self) -> None:
        replies = tuple(replace(reply, progress=None, started=None, times_s=()) for reply in self._turn.replies)
        result = self._result.with_last_turn(replace(self._turn, replies=replies))
        if result.hidden and any(reply.failed for reply in replies):  # an error would reveal its target
            self._context.publish(replace(result, hidden=False))
            blind.release_runs(result, self._context.history, self._context.gateway.owner)
        else:
            self._context.publish(replace(result, ready_for_vote=result.hidden and all(r.finished for r in replies)))


def _after(reply: ComparedReply, event: Event) -> ComparedReply:
    match event:
        case Progress():
            return replace(reply, progress=event)
        case Started():
            return replace(reply, started=event)
        case Delta():
            text, reasoning = reply.text + event.text, reply.reasoning + event.reasoning
            return replace(reply, text=text, reasoning=reasoning, times_s=reply.times_s + event.times_s)
        case Finished(run):
            answered = bool(run.text) or run.finish_reason not in ("error", "cancelled")
            return replace(reply, run=run, text=run.text, reasoning=run.reasoning, answered=answered)
        case Refused():
            return replace(reply, problem=event.error.notice)
    return reply


def _empty_result(request: ComparisonRequest) -> ComparisonResult:
    columns = len(request.requests)
    order = random.SystemRandom().sample(range(columns), columns) if request.blind else []
    return ComparisonResult(order=tuple(order), hidden=request.blind)


def _check(request: ComparisonRequest, earlier: ComparisonResult) -> None:
    if not len(earlier.turns) - 1 <= request.turn <= len(earlier.turns):
        raise InputError("This comparison has gone on somewhere else. Open it again.")
    if request.blind != earlier.blind:
        raise InputError("A comparison is blind from its start, or not at all. Start a new one.")
    if earlier.vote and (request.only is not None or request.turn == len(earlier.turns)):
        raise InputError("This round ended with your vote. Start a new one.")
    if earlier.hidden and (request.only is not None or len(request.requests) != len(earlier.order)):
        raise InputError("All columns of a blind round answer each turn. Vote, or start a new one.")
    if earlier.hidden and 0 < len(earlier.turns) == request.turn and not earlier.ready_for_vote:
        raise InputError("The last turn of this blind round was cut short. Resume it, or start a new one.")


def _outcome(result: ComparisonResult) -> str:
    size = f"{len(result.turns[-1].replies)} columns, {count(len(result.turns), 'turn')}"
    return f"{size}; {blind.outcome(result)}" if result.blind else size


COMPARE_STUDY = StudyKind(
    name="compare",
    request=ComparisonRequest,
    result=ComparisonResult,
    activity="a comparison",
    title=lambda request: request.question.content[:1000].replace("\0", "").strip() or "No prompt",
    outcome=_outcome,
    prepare=TurnWriter,
    shown=blind.shown,
)
