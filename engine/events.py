"""What a stream yields. `index` says which request of a batch an event belongs to."""

from dataclasses import dataclass

from tokenpace.engine.errors import InputError
from tokenpace.engine.run import Run


@dataclass(frozen=True, slots=True)
class Progress:
    """Work before the reply. `stage` is resolve, download, convert, wait or load."""

    stage: str
    message: str
    fraction: float | None = None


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


@dataclass(frozen=True, slots=True)
class Finished:
    run: Run
    index: int = 0


@dataclass(frozen=True, slots=True)
class Refused:
    """One request of a batch cannot run; the others go on. A lone request raises instead."""

    error: InputError
    index: int = 0


Event = Progress | Started | Delta | Finished | Refused
