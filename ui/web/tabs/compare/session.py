"""One visitor's comparison: a conversation in each column."""

import contextvars
import random
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenpace.engine.core.errors import Cancelled, InputError, brief
from tokenpace.engine.core.events import Parted, Progress
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.engine import Engine
from tokenpace.engine.history.conversations import ChatMessage, ChatSetup
from tokenpace.engine.history.votes import Vote
from tokenpace.engine.hosting.visitor import Visitor
from tokenpace.engine.studies.compare.comparison import KIND
from tokenpace.ui.web.widgets.live_reply import LiveReply

# The browser redraws much of the page after a send, which would slow the first column alone.
SETTLE_S = 1.0


@dataclass
class Column:
    setup: ChatSetup
    own_settings: bool
    messages: list[ChatMessage] = field(default_factory=list)
    live: LiveReply = field(default_factory=LiveReply)

    def contender(self) -> str:
        """The name that votes go to. Settings are part of it when the column has its own."""
        assert self.live.run
        chosen = self.setup.settings.model_dump(exclude_defaults=True) if self.own_settings else {}
        settings = ", ".join(f"{name} {value}" for name, value in chosen.items())
        return self.live.run.target + (f" ({settings or 'model defaults'})" if self.own_settings else "")


class CompareSession:
    def __init__(self, engine: Engine | Visitor, blind: bool) -> None:
        self._engine = engine
        self._stream: Stream | None = None
        self._stopped = threading.Event()
        self._idle = threading.Event()
        self._idle.set()
        self._unread: set[str] = set()
        self.blind = blind
        self.hidden = blind
        """Whether names and timings are still withheld."""
        self.columns: list[Column] = []
        self.order: list[int] = []
        """Column indexes as shown. Only the display is shuffled, so the order of work gives nothing away."""
        self.runs: dict[str, Run] = {}
        self.partings: list[Parted] = []
        self.progress: Progress | None = None
        self.prompt = ""
        self.notice = ""
        self.problem = ""

    @property
    def busy(self) -> bool:
        return not self._idle.is_set()

    def send(self, text: str, wanted: Sequence[Column], together: bool) -> None:
        if self.busy:
            raise InputError("Replies are being written. Wait for them, or press Stop.")
        if not text.strip():
            raise InputError("Type a message first.")
        if self.hidden and self.columns and [c.setup for c in wanted] != [c.setup for c in self.columns]:
            raise InputError("The columns have changed since this blind comparison began. Vote, or start a new one.")
        for column, earlier in zip(wanted, self.columns, strict=False):
            column.messages = earlier.messages
        question = ChatMessage(role="user", content=text)
        requests = [column.setup.request([*column.messages, question]) for column in wanted]
        self._stopped.clear()
        if len(self.order) != len(wanted):
            self.order = list(range(len(wanted)))
            if self.blind:
                random.SystemRandom().shuffle(self.order)
        self.columns, self.partings, self.progress = list(wanted), [], None
        self.prompt, self.notice, self.problem = text, "", ""
        self._idle.clear()
        # ZeroGPU finds whom to charge in the context.
        work = (self._follow, requests, together, question)
        threading.Thread(target=contextvars.copy_context().run, args=work, name="tokenpace-compare").start()

    def withheld_runs(self) -> set[str]:
        return {*self._unread, *self.runs} if self.hidden else set()

    def notice_run(self, run: Run) -> None:
        """Before it is stored, and so before its event says whose it is."""
        is_own = not isinstance(self._engine, Visitor) or run.owner == self._engine.owner
        if self.hidden and self.busy and run.kind == KIND and is_own:
            self._unread.add(run.id)

    def stop(self) -> None:
        self._stopped.set()
        if self._stream:
            self._stream.cancel()

    def vote(self, choice: str) -> None:
        """`choice` is a place in the shown order, "tie" or "all bad"."""
        if not self.hidden or self.busy or not self.columns:
            raise InputError("There is nothing to vote on. Send a message in blind mode.")
        shown = [self.columns[index] for index in self.order]
        outcome = {"verdict": "win", "winner": choice} if choice.isdecimal() else {"verdict": choice}
        run_ids = [column.live.run.id for column in shown if column.live.run]
        self._engine.votes.add(Vote(contenders=[column.contender() for column in shown], run_ids=run_ids, **outcome))
        self.hidden, self.notice = False, "Your vote is stored. The next message starts a new blind comparison."

    def _follow(self, requests: list[Request], together: bool, question: ChatMessage) -> None:
        try:
            self._stopped.wait(SETTLE_S)
            self._stream = stream = self._engine.compare(requests, together=together)
            if self._stopped.is_set():
                stream.cancel()
            for events in stream.chunks():
                for event in events:
                    if isinstance(event, Parted):
                        self.partings.append(event)
                    else:
                        self.columns[event.index].live.absorb([event])
                    self.progress = event if isinstance(event, Progress) else None
        except Cancelled:
            pass
        except Exception as error:
            self.problem = brief(error)
        finally:
            self._settle(question)
            self._idle.set()

    def _settle(self, question: ChatMessage) -> None:
        runs = [column.live.run for column in self.columns]
        for column, run in zip(self.columns, runs, strict=True):
            if run:
                self.runs[run.id] = run
                column.messages = [
                    *column.messages,
                    question,
                    ChatMessage(role="assistant", content=run.text, run_id=run.id),
                ]
        self._unread = set()
        if self.hidden and any(run is None or run.finish_reason in ("error", "cancelled") for run in runs):
            self.hidden, self.notice = False, "Not every column finished, so the names are shown and there is no vote."
