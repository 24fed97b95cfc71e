"""What a stream yields. `index` says which request of a batch or comparison an event belongs to."""

from dataclasses import dataclass

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.tools import ToolCall


@dataclass(frozen=True, slots=True)
class Candidate:
    token_id: int
    text: str
    probability: float
    """The model's own probability, before temperature, penalties and cut-offs."""
    utf8: bytes = b""
    """The token's bytes, which may be part of a character."""


@dataclass(frozen=True, slots=True)
class Choice:
    token: Candidate
    alternatives: tuple[Candidate, ...]
    """The likeliest tokens, best first. They may include the token that was written."""


@dataclass(frozen=True, slots=True)
class Progress:
    """Reports on the work before a reply. Its `stage` is resolve, download, convert, wait, load or score."""

    stage: str
    message: str
    fraction: float | None = None
    index: int = 0


@dataclass(frozen=True, slots=True)
class Started:
    """The model is about to read the prompt."""

    target: str
    prompt: str
    prompt_tokens: int
    cold: bool
    warnings: tuple[str, ...]
    index: int = 0


@dataclass(frozen=True, slots=True)
class Delta:
    """New text and new tokens. Either can be empty, since a character can span several tokens."""

    text: str
    token_ids: tuple[int, ...]
    times_s: tuple[float, ...]
    index: int = 0
    choices: tuple[Choice, ...] = ()
    """Each token's probability and alternatives, if the request asked for `logprobs`."""
    reasoning: str = ""
    """New reasoning text. `text` holds only the answer."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The tool calls that this token completed."""
    written: str | None = None
    """The token's answer text before stop strings are cut off. None for a token of a thought or a tool call."""
    prompt_choices: tuple[Choice, ...] = ()
    """With `score_prompt`, the first Delta has each prompt token's probability. The first token's is NaN."""


@dataclass(frozen=True, slots=True)
class Finished:
    run: Run
    index: int = 0
    choices: tuple[Choice, ...] = ()
    """Each token's probability and alternatives, from `Engine.inspect` and `Engine.branch`."""
    end_choice: Choice | None = None
    """The end token's probability, if one was drawn and the request asked for `logprobs`."""


@dataclass(frozen=True, slots=True)
class Refused:
    """One request of a batch or comparison cannot run, and the others go on. `Engine.stream` raises instead."""

    error: TokenpaceError
    index: int = 0


@dataclass(frozen=True, slots=True)
class Parted:
    """Marks where two compared replies of one model first differ. Pairs are in the order (`other`, `index`)."""

    other: int
    index: int
    position: int | None
    """The index of the first token that differs, or `None` if the replies are the same."""
    offset: int | None = None
    """The same place as a character offset into the answer, or `None` within a thought."""
    tokens: tuple[str | None, ...] = ()
    """Each reply's token at that position, or `None` if the reply ended there."""
    probabilities: tuple[tuple[float, ...], ...] = ()
    """The probability that each of the two targets gave to each of the two tokens."""


@dataclass(frozen=True, slots=True)
class Embedded:
    """A sentence encoder's vectors, one for each text."""

    vectors: list[list[float]]
    tokens: int
    index: int = 0


Event = Embedded | Progress | Started | Delta | Finished | Refused | Parted
