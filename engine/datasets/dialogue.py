"""A row's turns, asked one after another in one chat."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tokenpace.engine.core.errors import Cancelled
from tokenpace.engine.core.events import Event, Finished, Progress, Refused
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Job

Outcome = Finished | Refused
Generate = Callable[[Job, Sequence[Request]], None]


@dataclass
class Dialogue:
    request: Request
    """The turn to ask now."""
    follow_ups: tuple[str, ...] = ()
    earlier: list[tuple[str, Run]] = field(default_factory=list)
    """What was asked before it, and the replies."""

    def go_on(self, outcome: Outcome) -> bool:
        """Takes the reply to `request`, and says whether there is a next turn to ask."""
        if isinstance(outcome, Finished) and outcome.run.finish_reason == "cancelled":
            raise Cancelled
        if not self.follow_ups or isinstance(outcome, Refused) or outcome.run.error:
            return False
        so_far = self.request.conversation()
        turns = outcome.run.as_message(), Message(role="user", content=self.follow_ups[0])
        self.request = self.request.model_copy(update={"prompt": None, "system": None, "messages": (*so_far, *turns)})
        self.earlier.append((so_far[-1].content, outcome.run))
        self.follow_ups = self.follow_ups[1:]
        return True


def converse(job: Job, generate: Generate, dialogues: Sequence[Dialogue]) -> Iterator[tuple[int, Request, Outcome]]:
    """Each turn of each dialogue, with that dialogue's position. Those that are as far on are decoded together."""
    outcomes: list[Outcome] = []

    def note(event: Event) -> None:
        if isinstance(event, Finished | Refused):
            outcomes.append(event)
        elif isinstance(event, Progress) and event.stage != "resolve":
            job.emit(event)

    waiting = list(range(len(dialogues)))
    while waiting:
        outcomes.clear()
        generate(job.part(note), [dialogues[position].request for position in waiting])
        job.check_cancelled()
        asked, waiting = waiting, []
        for outcome in sorted(outcomes, key=lambda event: event.index):
            dialogue = dialogues[position := asked[outcome.index]]
            yield position, dialogue.request, outcome
            if dialogue.go_on(outcome):
                waiting.append(position)
