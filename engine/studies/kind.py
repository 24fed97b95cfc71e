"""What a kind of study registers, and what its work is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel

from tokenpace.engine.core.policy import BATCH, RunPolicy
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.stream import Job, Jobs, Stream
from tokenpace.engine.history.history import History
from tokenpace.engine.history.study_items import ItemWriter, StudyItems
from tokenpace.engine.history.votes import Votes
from tokenpace.engine.presets import PresetStore
from tokenpace.engine.serving.manager import ModelManager
from tokenpace.engine.serving.router import Router

Asked = TypeVar("Asked", bound=BaseModel)
Result = TypeVar("Result")
Publish = Callable[[Result], None]
Work = Callable[[], None]


def owned_by(owner: str | None, request: Request) -> Request:
    """A visitor's prompts are reused for that visitor alone: a quick first token would tell others what was asked."""
    if owner is None:
        return request
    return request.model_copy(
        update={"owner": owner, "reuse_key": f"{owner}:{key}" if (key := request.reuse_key) else None}
    )


@dataclass(frozen=True)
class StudyTools:
    """The parts of the engine that studies use."""

    home: Path
    router: Router
    models: ModelManager
    presets: PresetStore
    history: History
    votes: Votes
    jobs: Jobs


@dataclass(frozen=True)
class StudyContext(StudyTools, Generic[Result]):
    job: Job
    owner: str | None
    folder: Path
    """For the study's own files, and deleted with it. Whoever needs it makes it."""
    publish: Publish[Result]
    """Shows the result so far to everyone who watches."""
    earlier: Result | None
    """The result that a resumed study had."""
    items: ItemWriter
    stored_items: StudyItems
    on_cancel: list[Callable[[], None]] = field(default_factory=list)
    """For work that does not look at `job.cancelled`."""

    def stream_batch(self, requests: Sequence[Request], *, policy: RunPolicy = BATCH) -> Stream:
        """Requests for one target, decoded together, whose runs belong to the study's owner."""
        own = [owned_by(self.owner, request) for request in requests]

        def generate(job: Job) -> None:
            job.activity = self.job.activity
            self.router.generate(job, own, policy)

        return self.jobs.start(generate)


@dataclass(frozen=True)
class StudyKind(Generic[Asked, Result]):
    name: str
    request: type[Asked]
    result: type[Result]
    """Anything that pydantic can write as JSON and read back."""
    activity: str
    """What others are told that they wait for: "a benchmark"."""
    title: Callable[[Asked], str]
    """A visitor sees it as it is, so name targets with `short_name`."""
    outcome: Callable[[Result], str]
    prepare: Callable[[Asked, StudyContext[Result]], Work]
    """Refuses a bad request, on the caller's thread. The work raises Cancelled if it was cut short."""
    timed: bool = False
    """Two such never run at once. It publishes between its timed steps, and its result is saved only then."""
    shown: Callable[[Result], Result] = lambda result: result
    """Leaves out what not even the owner may see yet."""
