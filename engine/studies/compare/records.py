"""What a comparison is asked, and the conversation that it has become."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from tokenpace.engine.core.events import Parted, Progress, Started
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.validation import Text, Validated
from tokenpace.engine.history.votes import Vote
from tokenpace.engine.studies.compare.comparison import MAX_COLUMNS, MIN_COLUMNS

VARIANT_LENGTH = 500


class ComparisonRequest(Validated):
    requests: tuple[Request, ...]
    """One for each column, with its whole conversation."""
    together: bool = False
    mark_partings: bool = True
    blind: bool = False
    turn: int = Field(default=0, ge=0)
    """Which turn this answers. In one that exists, the columns that did not finish are written again."""
    only: int | None = Field(default=None, ge=0)
    """The one column of the last turn to write again."""
    pause_s: float = Field(default=0, ge=0, le=2)
    """Before the first column, which would else be the only one to share the processor with a page that redraws."""
    variants: tuple[Annotated[Text, Field(max_length=VARIANT_LENGTH)], ...] = Field(default=(), max_length=MAX_COLUMNS)
    """What sets each column apart besides its target, such as `temperature 0`. Votes go to both together."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not MIN_COLUMNS <= len(self.requests) <= MAX_COLUMNS:
            raise ValueError(f"A comparison has {MIN_COLUMNS} to {MAX_COLUMNS} targets, not {len(self.requests)}")
        if self.only is not None and self.only >= len(self.requests):
            raise ValueError("That column is no longer part of the comparison. Add it again first")
        return self

    @property
    def prompt(self) -> str:
        return self.requests[0].conversation()[-1].content

    @property
    def images(self) -> tuple[Image, ...]:
        return self.requests[0].conversation()[-1].images

    def variant(self, column: int) -> str:
        return self.variants[column] if column < len(self.variants) else ""


@dataclass(frozen=True)
class ComparedReply:
    variant: str = ""
    progress: Progress | None = None
    started: Started | None = None
    text: str = ""
    reasoning: str = ""
    times_s: tuple[float, ...] = ()
    run: Run | None = None
    problem: str | None = None
    answered: bool = False
    """It is part of its column's conversation."""

    @property
    def failed(self) -> bool:
        return bool(self.problem or (self.run and self.run.finish_reason == "error"))

    @property
    def finished(self) -> bool:
        return bool(self.run and self.run.finish_reason not in ("error", "cancelled"))


@dataclass(frozen=True)
class ComparedTurn:
    prompt: str
    replies: tuple[ComparedReply, ...]
    """By column."""
    raw: bool = False
    partings: tuple[Parted, ...] = ()
    withheld_warnings: tuple[str, ...] = ()
    """Those of a blind round's runs, without saying whose."""
    images: tuple[Image, ...] = ()

    @property
    def runs(self) -> dict[int, Run]:
        return {column: reply.run for column, reply in enumerate(self.replies) if reply.run}


@dataclass(frozen=True)
class ComparisonResult:
    turns: tuple[ComparedTurn, ...] = ()
    order: tuple[int, ...] = ()
    """The columns as a blind round shows them. Only that is shuffled, so the order of work gives nothing away."""
    hidden: bool = False
    """Names and timings are withheld, and the runs are in no history yet."""
    ready_for_vote: bool = False
    vote: Vote | None = None

    @property
    def blind(self) -> bool:
        return bool(self.order)

    def conversation(self, column: int, turns: int) -> list[Message]:
        """What a column was asked and answered in the first turns. It lacks those in which it wrote nothing."""
        messages = []
        for turn in self.turns[:turns]:
            if column < len(turn.replies) and (reply := turn.replies[column]).answered:
                messages.append(Message(role="user", content=turn.prompt, images=turn.images))
                messages.append(Message(role="assistant", content=reply.text, reasoning=reply.reasoning))
        return messages

    def with_last_turn(self, turn: ComparedTurn) -> "ComparisonResult":
        return replace(self, turns=(*self.turns[:-1], turn))
