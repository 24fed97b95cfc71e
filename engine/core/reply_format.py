"""Where a reply has its thought and its tool calls."""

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
    """The part of the reply in which the prompt ends, and so the reply begins."""
    calls: str | None = None
    tools: tuple[Tool, ...] = ()
    """The tools that the reply may call."""
    must_call: bool = False
    one_call: bool = False
    may_close_unopened: bool = False
    """A thought's closer with no opener before it makes all the text so far a thought."""
