"""The part of the engine that one visitor of a public server can use. They can reach nothing else."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.events import Delta, Embedded, Event
from tokenpace.engine.core.policy import BATCH, GENERATE, RunPolicy
from tokenpace.engine.core.request import PromptSize, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.core.target import Target
from tokenpace.engine.engine import Engine
from tokenpace.engine.history.filters import Choices
from tokenpace.engine.history.history import History
from tokenpace.engine.history.overview import Overview
from tokenpace.engine.history.timeline import Timeline
from tokenpace.engine.history.transfer import save_runs
from tokenpace.engine.history.votes import Vote
from tokenpace.engine.hosting.limits import Caller
from tokenpace.engine.hosting.policy import VisitorPolicy
from tokenpace.engine.hosting.redaction import PathRedactor
from tokenpace.engine.measures.memory import Footprint
from tokenpace.engine.studies.compare import blind
from tokenpace.engine.studies.compare.ranking import Standing, rank
from tokenpace.engine.studies.compare.records import ComparisonResult
from tokenpace.engine.studies.kind import StudyKind
from tokenpace.engine.studies.studies import Scope
from tokenpace.engine.studies.study import Study
from tokenpace.engine.studies.supervisor import Attempt
from tokenpace.engine.tasks.encoders import EmbeddingRequest

_NOT_MEASUREMENTS = ("compare", "batch")
_OWN_SETTINGS = " (own settings)"


class Visitor:
    """A Front that checks each request against the visitor policy, and redacts paths from all that it returns."""

    def __init__(self, engine: Engine, policy: VisitorPolicy, caller: Caller) -> None:
        self._engine, self._policy, self._caller = engine, policy, caller
        self._names = names = policy.served.names
        self.history = OwnRuns(engine.history, policy, caller.client, owner=caller.owner)
        self.studies = engine.studies.within(VisitorScope(policy, caller))
        self.shared_history = SharedFigures(engine.history, policy, caller.client, of_visitors=True)
        self.conversations = engine.conversations.of(caller.owner, names)

    def stream(self, request: Request, *, policy: RunPolicy = GENERATE) -> Stream:
        with self._names.redacting_errors():
            own = self._own(self._policy.request(request), policy)
            return self._admit(lambda: self._engine.stream(own, policy=policy))

    def stream_batch(self, requests: Sequence[Request], *, policy: RunPolicy = BATCH) -> Stream:
        with self._names.redacting_errors():
            own = [self._own(request, policy) for request in self._policy.requests(requests)]
            return self._admit(lambda: self._engine.stream_batch(own, policy=policy))

    def stream_embeddings(self, request: EmbeddingRequest) -> Stream:
        with self._names.redacting_errors():
            allowed = self._policy.embeddings(request)
            return self._admit(lambda: self._engine.stream_embeddings(allowed))

    def count_tokens(self, request: Request) -> PromptSize:
        """Counts a prompt's tokens. A prompt over the limits gets only an estimate, since tokenising it takes time."""
        self._policy.admission.counting_rate.charge(self._caller.client)
        with self._names.redacting_errors():
            target = str(self._policy.served.resolve(request.target))
            try:
                allowed = self._policy.request(request)
            except InputError:
                context_length = self._engine.count_tokens(Request(target=target, prompt="a")).context_length
                return PromptSize.guess(request, context_length)
            return self._engine.count_tokens(allowed)

    def inspect(self, run: Run) -> Stream:
        return self._replay(run, self._engine.inspect)

    def branch(self, run: Run, position: int, token_id: int) -> Stream:
        return self._replay(run, lambda stored: self._engine.branch(stored, position, token_id))

    def repeat(self, run: Run) -> Stream:
        return self._replay(run, self._engine.repeat)

    def vote(self, study_id: str, choice: int | str) -> Study[ComparisonResult]:
        def store(vote: Vote) -> None:
            for plain in self._without_settings([self._names.redact(vote)]):
                self._engine.votes.add(plain)

        with self._names.redacting_errors():
            return blind.vote(self.studies, self._engine.history, store, study_id, choice, self._caller.owner)

    def ranking(self) -> list[Standing]:
        with self._names.redacting_errors():
            return rank(list(self._without_settings(self._engine.votes.list())))

    def footprint(self, target: str) -> Footprint:
        with self._names.redacting_errors():
            return self._names.redact(self._engine.footprint(str(self._policy.served.resolve(target))))

    def own_sampling(self, target: str) -> dict[str, Any]:
        with self._names.redacting_errors():
            return self._names.redact(self._engine.own_sampling(str(self._policy.served.resolve(target))))

    def _without_settings(self, votes: Iterable[Vote]) -> Iterator[Vote]:
        """Yields the votes between served targets, without the contenders' settings, which can hold private text."""
        served = self._policy.served
        targets = [served.public_name(str(each.target)) for each in served.named]
        for vote in votes:
            names = [_plain_name(contender, targets) for contender in vote.contenders]
            if all(names):
                yield vote.model_copy(update={"contenders": tuple(names)})

    def _own(self, request: Request, policy: RunPolicy) -> Request:
        reuses = policy.live and request.reuse_key is not None and not Target.parse(request.target).remote
        owner = self._caller.owner
        return request.model_copy(
            update={"owner": owner, "reuse_key": f"{owner}:{request.reuse_key}" if reuses else None}
        )

    def _replay(self, run: Run, start: Callable[[Run], Stream]) -> Stream:
        with self._names.redacting_errors():
            stored = self._engine.history.find([run.id]).get(run.id)
            if stored is None or stored.owner != self._caller.owner:
                raise InputError("This run is not in your history. Generate it again.")
            allowed = self._policy.run(stored)
            return self._admit(lambda: start(allowed))

    def _admit(self, start: Callable[[], Stream]) -> Stream:
        def shown() -> tuple[Stream, Callable[[], bool]]:
            stream = _RedactedStream(start(), self._names)
            return stream, stream.is_over

        self._policy.retention.note_work()
        return self._policy.admission.admit(self._caller.client, shown)


class SharedFigures:
    """The figures of all visitors' runs, without their texts. The operator's own runs are left out."""

    def __init__(self, history: History, policy: VisitorPolicy, client: str, **scope: Any) -> None:
        self._history, self._names, self._admission = history, policy.served.names, policy.admission
        self._client, self._scope = client, scope

    def overview(self, by: Sequence[str], **filters: Any) -> Overview:
        self._admission.history_rate.charge(self._client)
        with self._names.redacting_errors():
            return self._names.redact(self._history.overview(by, **self._scoped(filters)))

    def timeline(self, by: Sequence[str], **filters: Any) -> Timeline:
        self._admission.history_rate.charge(self._client)
        with self._names.redacting_errors():
            return self._names.redact(self._history.timeline(by, **self._scoped(filters)))

    def count(self, **filters: Any) -> int:
        with self._names.redacting_errors():
            return self._history.count(**self._scoped(filters))

    def choices(self) -> Choices:
        with self._names.redacting_errors():
            return self._names.redact(self._history.choices(**self._scope))

    def _scoped(self, filters: dict[str, Any]) -> dict[str, Any]:
        targets = [self._names.real(target) for target in filters.get("targets", ())]
        return filters | {"target": None, "targets": targets} | self._scope


class OwnRuns(SharedFigures):
    """One visitor's runs, with their texts."""

    def find(self, ids: Iterable[str]) -> dict[str, Run]:
        with self._names.redacting_errors():
            found = self._history.find(ids).values()
        return {run.id: self._names.redact(run) for run in found if run.owner == self._scope["owner"]}

    def ids(self, **filters: Any) -> list[str]:
        with self._names.redacting_errors():
            return self._history.ids(**self._scoped(filters))

    def page(self, offset: int, limit: int, /, **filters: Any) -> list[str]:
        with self._names.redacting_errors():
            return self._history.page(offset, limit, **self._scoped(filters))

    def export(self, file: Path, **filters: Any) -> int:
        self._admission.rate.charge(self._client)
        with self._names.redacting_errors():
            return save_runs(file, map(self._names.redact, self._history.each(self.ids(**filters))))

    def delete(self, ids: Iterable[str]) -> int:
        with self._names.redacting_errors():
            return self._history.delete(set(ids) & set(self.ids()))


class _RedactedStream(Stream):
    def __init__(self, stream: Stream, names: PathRedactor) -> None:
        super().__init__(stream._job)
        self._stream, self._names = stream, names
        self.is_over = self._job.cancelled.is_set  # must not refer to the stream, or dropping it would not cancel it

    def __next__(self) -> Event:
        try:
            with self._names.redacting_errors():
                event = next(self._stream)
        except (StopIteration, TokenpaceError):
            self._ended = True
            self.cancel()
            raise
        return event if isinstance(event, Delta | Embedded) else self._names.redact(event)


class VisitorScope(Scope):
    """Checks a visitor's studies against the policy, and counts them against the limits."""

    def __init__(self, policy: VisitorPolicy, caller: Caller) -> None:
        super().__init__(caller.owner, policy.served.names)
        self._policy, self._caller = policy, caller

    def allowed(self, request: BaseModel, again: bool = False) -> BaseModel:
        if again:  # the operator may since have withdrawn its target, or lowered a limit
            request = _owned(self.redactor.redact(request), None)
        return _owned(self._policy.study(request), self.owner)

    def admitted(self, kind: StudyKind[Any, Any], start: Callable[[], Attempt]) -> Attempt:
        def started() -> tuple[Attempt, Callable[[], bool]]:
            attempt = start()
            return attempt, lambda: attempt.status.ended

        measurement = kind.name not in _NOT_MEASUREMENTS
        attempt = self._policy.admission.admit(self._caller.client, started, measurement=measurement, owner=self.owner)
        self._policy.retention.note_study(self._caller, attempt.status.id)
        return attempt


def _owned(request: BaseModel, owner: str | None) -> BaseModel:
    """Returns the request with this owner, and likewise any requests inside it."""
    changes: dict[str, Any] = {"owner": owner} if "owner" in type(request).model_fields else {}
    if inner := getattr(request, "requests", None):
        changes["requests"] = tuple(_owned(each, owner).model_copy(update={"reuse_key": None}) for each in inner)
    return request.model_copy(update=changes)


def _plain_name(contender: str, targets: Sequence[str]) -> str | None:
    """Returns the contender's target, marked if it had its own settings, or None if it is not in `targets`."""
    if contender in targets:
        return contender
    return next((target + _OWN_SETTINGS for target in targets if contender.startswith(f"{target} (")), None)
