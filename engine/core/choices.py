"""What a model could have written at one step."""

from dataclasses import dataclass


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
    """The likeliest tokens, best first. The token that was written is among them if it is one of them."""
