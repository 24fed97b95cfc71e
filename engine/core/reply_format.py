"""How a reply marks its reasoning and its tool calls."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from tokenpace.engine.core.tools import Tool


class ReplyFormat(BaseModel):
    """How a reply is parsed. A run keeps it, so that the run can be repeated.

    `thoughts` and `calls` are keys of the tables in text/markers.py.
    """

    model_config = ConfigDict(frozen=True)

    thoughts: str | None = None
    begins: Literal["undecided", "thought", "answer"] = "answer"
    """Whether the reply begins inside a thought or in the answer, which depends on how the prompt ends."""
    calls: str | None = None
    tools: tuple[Tool, ...] = ()
    """The tools that the reply may call."""
    must_call: bool = False
    one_call: bool = False
    may_close_unopened: bool = False
    """If `</think>` or its like comes with no opening marker, all the text before it counts as a thought."""
