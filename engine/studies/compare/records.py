"""The records of a comparison: its request, and its result with every turn and reply."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from tokenpace.engine.core.attachments import Attachment
from tokenpace.engine.core.events import Parted, Progress, Started
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.validation import Text, Validated
from tokenpace.engine.history.votes import Vote

MIN_COLUMNS, MAX_COLUMNS = 2, 4
VARIANT_LENGTH = 500


class ComparisonRequest(Validated):
    """Asks two to four targets for one turn of a comparison."""

    requests: tuple[Request, ...]
    """One request for each column, with its whole conversation."""
    together: bool = False
    mark_partings: bool = True
    blind: bool = False
    turn: int = Field(default=0, ge=0)
    """The turn to answer, from 0. In a turn that exists, the columns that did not finish are written again."""
    only: int | None = Field(default=None, ge=0)
    """The one column of the last turn to write again."""
    pause_s: float = Field(default=0, ge=0, le=2)
    """A pause before the first column, so that it does not share the processor with a page that is redrawing."""
    variants: tuple[Annotated[Text, Field(max_length=VARIANT_LENGTH)], ...] = Field(default=(), max_length=MAX_COLUMNS)
    """Each column's own settings, such as `temperature 0`. The ranking treats each variant as a contender."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not MIN_COLUMNS <= len(self.requests) <= MAX_COLUMNS:
            raise ValueError(f"A comparison has {MIN_COLUMNS} to {MAX_COLUMNS} targets, not {len(self.requests)}")
        if self.only is not None and self.only >= len(self.requests):
            raise ValueError("That column is no longer part of the comparison. Add it again first")
        return self

    @property
    def question(self) -> Message:
        return self.requests[0].turns()[-1]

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
    problem: Notice | None = None
    answered: bool = False
    """Whether the reply is part of its column's conversation."""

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
    """One reply for each column."""
    raw: bool = False
    partings: tuple[Parted, ...] = ()
    withheld_warnings: tuple[Notice, ...] = ()
    """The warnings of a blind round's runs, without saying which column each belongs to."""
    images: tuple[Image, ...] = ()
    files: tuple[Attachment, ...] = ()

    @property
    def question(self) -> Message:
        return Message(role="user", content=self.prompt, images=self.images, files=self.files)

    @property
    def runs(self) -> dict[int, Run]:
        return {column: reply.run for column, reply in enumerate(self.replies) if reply.run}


@dataclass(frozen=True)
class ComparisonResult:
    turns: tuple[ComparedTurn, ...] = ()
    order: tuple[int, ...] = ()
    """The columns in the shuffled order that a blind round shows. The columns still run in their original order."""
    hidden: bool = False
    """Whether names and timings are still withheld. The runs are then not in the history yet."""
    ready_for_vote: bool = False
    vote: Vote | None = None

    @property
    def vote_counts(self) -> bool:
        """Whether there is a vote for the ranking. A vote between equal targets with equal settings says nothing."""
        return self.vote is not None and len(set(self.vote.contenders)) > 1

    @property
    def blind(self) -> bool:
        return bool(self.order)

    def conversation(self, column: int, turns: int) -> list[Message]:
        """Returns a column's messages in the first `turns`, without the turns in which it wrote nothing."""
        messages = []
        for turn in self.turns[:turns]:
            if column < len(turn.replies) and (reply := turn.replies[column]).answered:
                messages.append(turn.question)
                messages.append(Message(role="assistant", content=reply.text, reasoning=reply.reasoning))
        return messages

    def with_last_turn(self, turn: ComparedTurn) -> "ComparisonResult":
        return replace(self, turns=(*self.turns[:-1], turn))
