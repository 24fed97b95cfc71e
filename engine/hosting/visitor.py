"""The engine as one visitor of a public server has it. What is not here, they cannot reach."""

from collections.abc import Callable, Sequence
from typing import Any

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.events import Delta, Event
from tokenpace.engine.core.policy import BATCH, GENERATE, RunPolicy
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.core.target import Target
from tokenpace.engine.engine import Engine
from tokenpace.engine.hosting.limits import Caller
from tokenpace.engine.hosting.policy import VisitorPolicy
from tokenpace.engine.hosting.redaction import PathRedactor
from tokenpace.engine.hosting.scope import VisitorScope
from tokenpace.engine.hosting.views import OwnRuns, SharedFigures, SharedVotes
from tokenpace.engine.studies.compare import blind
from tokenpace.engine.studies.compare.ranking import Standing, rank
from tokenpace.engine.studies.compare.records import ComparisonResult
from tokenpace.engine.studies.footprint import Footprint
from tokenpace.engine.studies.study import Study


class Visitor:
    """A Front. Requests go in through the policy, and no path comes out."""

    def __init__(self, engine: Engine, policy: VisitorPolicy, caller: Caller) -> None:
        self._engine, self._policy, self._caller = engine, policy, caller
        self._names = names = policy.served.names
        self.history = OwnRuns(engine.history, names, policy.admission, caller)
        self.studies = engine.studies.within(VisitorScope(policy, caller))
        self.shared_history = SharedFigures(engine.history, names, policy.admission, caller)
        self.conversations = engine.conversations.of(caller.owner, names)
        self._votes = SharedVotes(engine.votes, names, [policy.served.name_of(o.target) for o in policy.served.named])

    def stream(self, request: Request, *, policy: RunPolicy = GENERATE) -> Stream:
        with self._names.redacting_errors():
            own = self._own(self._policy.request(request), policy)
            return self._admit(lambda: self._engine.stream(own, policy=policy))

    def stream_batch(self, requests: Sequence[Request], *, policy: RunPolicy = BATCH) -> Stream:
        with self._names.redacting_errors():
            own = [self._own(request, policy) for request in self._policy.requests(requests)]
            return self._admit(lambda: self._engine.stream_batch(own, policy=policy))

    def inspect(self, run: Run) -> Stream:
        return self._replay(run, self._engine.inspect)

    def branch(self, run: Run, position: int, token_id: int) -> Stream:
        return self._replay(run, lambda stored: self._engine.branch(stored, position, token_id))

    def repeat(self, run: Run) -> Stream:
        return self._replay(run, self._engine.repeat)

    def vote(self, study_id: str, choice: int | str) -> Study[ComparisonResult]:
        with self._names.redacting_errors():
            return blind.vote(self.studies, self._engine.history, self._votes.add, study_id, choice, self._caller.owner)

    def ranking(self) -> list[Standing]:
        return rank(self._votes.list())

    def footprint(self, target: str) -> Footprint:
        with self._names.redacting_errors():
            return self._names.redact(self._engine.footprint(str(self._policy.served.resolve(target))))

    def own_sampling(self, target: str) -> dict[str, Any]:
        with self._names.redacting_errors():
            return self._names.redact(self._engine.own_sampling(str(self._policy.served.resolve(target))))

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
            stream = _ShownStream(start(), self._names)
            return stream, stream.is_over

        self._policy.retention.note_work()
        return self._policy.admission.admit(self._caller.client, shown)


class _ShownStream(Stream):
    def __init__(self, stream: Stream, names: PathRedactor) -> None:
        super().__init__(stream._job)
        self._stream, self._names = stream, names
        self.is_over = self._job.cancelled.is_set  # holds no stream, since dropping one must still cancel it

    def __next__(self) -> Event:
        try:
            with self._names.redacting_errors():
                event = next(self._stream)
        except (StopIteration, TokenpaceError):
            self._ended = True
            self.cancel()
            raise
        return event if isinstance(event, Delta) else self._names.redact(event)
