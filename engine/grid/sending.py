"""The one loop that sends a study's requests: one at a time, in batches, or as several users would."""

import contextvars
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tokenpace.engine.core.errors import Cancelled, ModelError, TokenpaceError
from tokenpace.engine.core.events import Event, Finished, Progress, Refused
from tokenpace.engine.core.policy import STUDY_DEFAULTS, RunPolicy
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.stream import POLL_S, Job
from tokenpace.engine.grid.gateway import PreparedTarget
from tokenpace.engine.serving.remote.failures import EndpointFault

log = logging.getLogger(__name__)

ROUNDS_AHEAD = 32
"""Results are yielded in order, so they queue behind a slow one. Each user sends at most this many batches ahead."""


@dataclass(eq=False)
class Dialogue:
    """A request and the user's later turns. Sending it fills in the replies, or the error that ended it."""

    request: Request | None
    """The first turn, or None for an entry that was refused before it could be sent."""
    follow_ups: Sequence[str] = ()
    error: TokenpaceError | None = None
    turns: list[tuple[Request, Run]] = field(default_factory=list)
    """Each turn that has been answered, with its run."""
    ended: threading.Event = field(default_factory=threading.Event)

    def last_run(self) -> Run:
        """Returns the last turn's run, and raises the error if any turn failed."""
        if self.error:
            raise self.error
        return self.turns[-1][1]

    def next_request(self) -> Request | None:
        if self.error or len(self.turns) > len(self.follow_ups):
            return None
        if not self.turns:
            return self.request
        request, run = self.turns[-1]
        turns = run.as_message(), Message(role="user", content=self.follow_ups[len(self.turns) - 1])
        whole = {"prompt": None, "system": None, "images": (), "messages": (*request.conversation(), *turns)}
        return request.model_copy(update=whole)


class CancelledWhen(threading.Event):
    """A cancel flag that also counts as set while `condition` holds, such as a parent job's being cancelled."""

    def __init__(self, condition: Callable[[], bool]) -> None:
        super().__init__()
        self._condition = condition

    def is_set(self) -> bool:
        return super().is_set() or self._condition()


@contextmanager
def isolated(on_failure: Callable[[TokenpaceError], object]) -> Iterator[None]:
    """Hands an error of the block to `on_failure`, so that one target's failure leaves the others running."""
    try:
        yield
    except Cancelled:
        raise
    except TokenpaceError as error:
        log.info("A part of a study failed", exc_info=True)
        on_failure(error)


def with_own_defaults(policy: RunPolicy, asked: Settings) -> RunPolicy:
    """Returns a policy that lets an endpoint reject the settings that the study added, but none that the user set."""
    added = STUDY_DEFAULTS - asked.model_dump(exclude_defaults=True).keys()
    return replace(policy, optional_settings=added)


def send(
    job: Job,
    target: PreparedTarget,
    dialogues: Iterable[Dialogue],
    policy: RunPolicy,
    *,
    users: int = 1,
    batch_size: int = 1,
    on_run: Callable[[Run], None] = lambda run: None,
) -> Generator[Dialogue, None, None]:
    """Yields each dialogue when it has ended, in order.

    Each of `users` sends its next `batch_size` dialogues as soon as its last are answered. A failure that every other
    request would share is raised, after the dialogues before it. `on_run` sees each run as it ends, on any thread.
    """
    waiting = iter(dialogues)
    batches = iter(lambda: list(itertools.islice(waiting, batch_size)), [])
    if users == batch_size == 1:  # nothing is sent ahead, so the caller's own work never overlaps a timed request
        for batch in batches:
            _converse(job, target, batch, policy, on_run)
            yield from batch
        return
    part, faults = job.part(job.emit), list[BaseException]()
    part.cancelled = CancelledWhen(job.cancelled.is_set)

    def work(batch: list[Dialogue]) -> None:
        try:
            if faults:
                raise faults[0]
            _converse(part, target, batch, policy, on_run)
        except BaseException as error:
            faults.append(error)
            raise

    with ThreadPoolExecutor(users, "tokenpace-user") as threads:
        # The caller's context variables are copied, since ZeroGPU reads from them whose quota to charge.
        submitted = ((threads.submit(contextvars.copy_context().run, work, batch), batch) for batch in batches)
        try:
            ahead = deque(itertools.islice(submitted, users * ROUNDS_AHEAD if users > 1 else 1))
            while ahead:
                job.check_cancelled()
                future, batch = ahead.popleft()
                for dialogue in batch:
                    while not dialogue.ended.wait(POLL_S):
                        job.check_cancelled()
                        if future.done():
                            future.result()
                    yield dialogue
                ahead.extend(itertools.islice(submitted, 1))
        finally:
            part.cancelled.set()


def _converse(
    job: Job, target: PreparedTarget, dialogues: list[Dialogue], policy: RunPolicy, on_run: Callable[[Run], None]
) -> None:
    """Sends every turn of these dialogues: all the first turns as one batch, then all the second turns, and so on."""
    asked: list[tuple[Dialogue, Request]] = []

    def note(event: Event) -> None:
        if isinstance(event, Progress) and event.stage != "resolve":
            job.emit(event)
        if not isinstance(event, Finished | Refused):
            return
        dialogue, request = asked[event.index]
        if isinstance(event, Refused):
            dialogue.error = event.error
        else:
            run = event.run
            on_run(run)
            dialogue.turns.append((request, run))
            failure = ModelError(run.error) if run.error else None
            dialogue.error = Cancelled() if run.finish_reason == "cancelled" else failure
        if not (isinstance(dialogue.error, Cancelled | EndpointFault) or dialogue.next_request()):
            dialogue.ended.set()

    for dialogue in dialogues:
        if dialogue.error:
            dialogue.ended.set()
    while asked := [(dialogue, request) for dialogue in dialogues if (request := dialogue.next_request())]:
        job.check_cancelled()
        target.generate(job.part(note), [request for _, request in asked], policy)
        for dialogue, _ in asked:
            if isinstance(dialogue.error, Cancelled | EndpointFault):
                raise dialogue.error
