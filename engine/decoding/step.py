"""The decode step, which advances any number of replies on any backend, each from its own position."""

import logging
import time

from tokenpace.engine.backends.base import Feed
from tokenpace.engine.backends.failures import OutOfMemory
from tokenpace.engine.core.errors import Cancelled, brief
from tokenpace.engine.decoding.model import LoadedModel
from tokenpace.engine.decoding.sequence import Sequence

log = logging.getLogger(__name__)

# While others are decoding, a step reads only this share of a chunk of prompts, so that their tokens keep coming.
_BUSY_CHUNK_SHARE = 4


def step(model: LoadedModel, sequences: list[Sequence]) -> None:
    """Moves every decoding reply on by a token or more, and reads some more of the waiting prompts."""
    for sequence in sequences:
        if sequence.cancelled.is_set():
            sequence.reply.finish("cancelled")
    unfinished = [sequence for sequence in sequences if not sequence.reply.finish_reason]
    going = [sequence for sequence in unfinished if sequence.begin()]
    # If all of them wait for a prefix, the sequence that should read it is paused.
    going = going or [sequence for sequence in unfinished[:1] if sequence.begin(may_wait=False)]
    together = [sequence for sequence in going if sequence.shares_steps]
    for sequence in together:
        sequence.batch_size = max(sequence.batch_size, len(together))
    if together:
        _step_together(model, together)
    for sequence in going:
        if sequence not in together:
            _step_together(model, [sequence])


def _step_together(model: LoadedModel, sequences: list[Sequence]) -> None:
    try:
        feeds = _plan(model, sequences)
        began = time.perf_counter()
        logits = model.backend.step(list(feeds.values()))
        if len(sequences) == 1 and sequences[0].decoding:
            model.proposal_cost.observe(len(sequences[0].proposals), time.perf_counter() - began)
        for sequence, feed in feeds.items():
            sequence.take(feed, logits[: feed.keep], alone=len(feeds) == 1)
            logits = logits[feed.keep :]
    except OutOfMemory as error:
        log.info("A step of %s ran out of memory", model.target, exc_info=True)
        # Only the longest fails. The others take the same step again without it.
        max(sequences, key=lambda sequence: len(sequence.slot.tokens)).reply.finish("error", str(error))
    except Exception as error:
        log.info("A step of %s failed", model.target, exc_info=True)
        for reply in (sequence.reply for sequence in sequences if not sequence.reply.finish_reason):
            if isinstance(error, Cancelled):  # while a draft was reading, which it does only for a lone reply
                reply.finish("cancelled")
            else:
                reply.finish("error", f"The model failed: {brief(error)}")


def _plan(model: LoadedModel, sequences: list[Sequence]) -> dict[Sequence, Feed]:
    if len(sequences) == 1:
        return {sequences[0]: sequences[0].next_feed(None, may_speculate=True)}
    # A shared step already uses the arithmetic that proposals would.
    feeds = {sequence: sequence.next_feed(None, may_speculate=False) for sequence in sequences if sequence.decoding}
    room = max(1, (model.backend.chunk_tokens or 0) // (_BUSY_CHUNK_SHARE if feeds else 1))
    # The shortest first, so that a short question does not wait for a long document.
    reading = [sequence for sequence in sequences if sequence not in feeds]
    for sequence in sorted(reading, key=lambda sequence: sequence.slot.unread):
        if room > 0:
            feeds[sequence] = sequence.next_feed(room, may_speculate=False)
            room -= len(feeds[sequence].ids)
    return feeds
