"""A reply as far as it has come."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenpace.engine.core.events import Delta, Event, Finished, Progress, Refused, Started
from tokenpace.engine.core.run import Run


@dataclass(kw_only=True)
class LiveReply:
    """Written by the thread that reads the stream; the page looks at it when it is ready to draw."""

    progress: Progress = field(default_factory=lambda: Progress("resolve", "Starting"))
    started: Started | None = None
    text: str = ""
    reasoning: str = ""
    times_s: tuple[float, ...] = ()
    run: Run | None = None
    problem: str | None = None

    def absorb(self, events: Iterable[Event]) -> None:
        for event in events:
            match event:
                case Progress():
                    self.progress = event
                case Started():
                    self.started = event
                case Delta():
                    self.text += event.text
                    self.reasoning += event.reasoning
                    self.times_s += event.times_s
                case Finished():
                    self.run = event.run
                case Refused():
                    self.problem = str(event.error)
