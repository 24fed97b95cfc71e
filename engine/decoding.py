"""The one decode loop: any backend, one reply or a batch of them."""

import threading
from collections.abc import Callable, Sequence

from tokenpace.engine.backends.base import Backend
from tokenpace.engine.errors import Cancelled, ModelError, brief
from tokenpace.engine.reply import Reply
from tokenpace.engine.sampler import Logits
from tokenpace.engine.sequences import Sequences


def decode(
    backend: Backend,
    replies: Sequence[Reply],
    elapsed_s: Callable[[], float],
    cancelled: threading.Event,
    on_step: Callable[[list[Reply]], None],
) -> None:
    """Run every reply to its end. After each step, `on_step` gets the replies that have just ended."""
    active = list(replies)
    sequences = Sequences(backend, [reply.prompt.ids for reply in active], active[0].settings.kv_cache)
    while active:
        try:
            logits = sequences.next_logits(cancelled)
            tokens = [_advance(reply, row, elapsed_s) for reply, row in zip(active, logits, strict=True)]
            rows = [row for row, reply in enumerate(active) if reply.finish_reason is None]
            if rows:
                sequences.extend(rows, [tokens[row] for row in rows])
        except Exception as error:
            for reply in (reply for reply in active if reply.finish_reason is None):
                if isinstance(error, Cancelled):
                    reply.finish("cancelled")
                else:
                    reply.finish("error", f"The model failed: {brief(error)}")
        on_step([reply for reply in active if reply.finish_reason is not None])
        active = [reply for reply in active if reply.finish_reason is None]
    backend.reset()


def _advance(reply: Reply, logits: Logits, elapsed_s: Callable[[], float]) -> int:
    try:
        token = reply.choose(logits)
    except ModelError as error:  # this row's numbers are bad; the others may be fine
        reply.finish("error", str(error))
        return 0
    reply.accept(token, elapsed_s())
    return token
