"""What a stream yields. `index` says which request of a batch or comparison an event belongs to."""

from dataclasses import dataclass

from tokenpace.engine.core.choices import Choice
from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.quality import QualityReport
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.tools import ToolCall


@dataclass(frozen=True, slots=True)
class Progress:
    """Work before the reply. `stage` is resolve, download, convert, wait, load or score."""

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
    """One for each token, if the request asked for `logprobs`."""
    reasoning: str = ""
    """New thoughts. `text` is the answer alone."""
    tool_calls: tuple[ToolCall, ...] = ()
    """Each comes when it is whole."""
    written: str | None = None
    """What the token adds to the answer, before any stop is looked for. None for a thought's or a call's token."""
    prompt_choices: tuple[Choice, ...] = ()
    """For `score_prompt`: one for each of the prompt's tokens, in the first Delta. The first's probability is NaN."""


@dataclass(frozen=True, slots=True)
class Finished:
    run: Run
    index: int = 0
    choices: tuple[Choice, ...] = ()
    """One for each token, from `Engine.inspect` and `Engine.branch`."""
    end_choice: Choice | None = None
    """For the end token, if one was drawn and the request asked for `logprobs`."""


@dataclass(frozen=True, slots=True)
class Refused:
    """One request of a batch or comparison cannot run; the others go on. A lone request raises instead."""

    error: TokenpaceError
    index: int = 0


@dataclass(frozen=True, slots=True)
class Parted:
    """Where the replies of two columns with one model first differ. Pairs are in the order (other, index)."""

    other: int
    index: int
    position: int | None
    """In tokens, from 0; None if they never part."""
    offset: int | None = None
    """The same place in the answer, in characters; None within a thought."""
    tokens: tuple[str | None, ...] = ()
    """None where the reply ended instead."""
    probabilities: tuple[tuple[float, ...], ...] = ()
    """For each of the two targets, what it gave each of the two tokens."""


@dataclass(frozen=True, slots=True)
class Measured:
    report: QualityReport
    index: int = 0


Event = Progress | Started | Delta | Finished | Refused | Parted | Measured
