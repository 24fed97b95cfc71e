"""How a reply is to be read. A run keeps it, so that the run can be repeated."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from tokenpace.engine.core.tools import Tool


class ReplyFormat(BaseModel):
    """`thoughts` and `calls` are keys of the tables in text/markers.py."""

    model_config = ConfigDict(frozen=True)

    thoughts: str | None = None
    begins: Literal["undecided", "thought", "answer"] = "answer"
    """Where the prompt leaves off."""
    calls: str | None = None
    tools: tuple[Tool, ...] = ()
    """Those that may be called."""
    must_call: bool = False
    one_call: bool = False
    may_close_unopened: bool = False
    """A thought's closer with no opener before it makes all the text so far a thought."""
