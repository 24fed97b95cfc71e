"""How large a request's body may be, and how long it may take to arrive."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import Message, Receive

from tokenpace.engine.core.units import format_size

BODY_WAIT_S = 60


def at_most(request: HTTPConnection, receive: Receive, limit: int, slack: int = 0) -> Receive:
    """`slack` is room for a form's wrapping, which the message leaves out."""
    in_words = format_size(limit) if limit % 2**20 else f"{limit // 2**20} MiB"
    too_large = HTTPException(413, f"That is larger than this server's limit of {in_words}. Send less at once.")
    if (length := request.headers.get("content-length", "")).isdecimal() and int(length) > limit + slack:
        raise too_large
    size = 0
    deadline: float | None = asyncio.get_running_loop().time() + BODY_WAIT_S

    async def limited() -> Message:
        nonlocal size, deadline
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, f"The request did not arrive within {BODY_WAIT_S} s. Send it again.") from None
        deadline = deadline if message.get("more_body") else None
        if (size := size + len(message.get("body", b""))) > limit + slack:
            raise too_large
        return message

    return limited
