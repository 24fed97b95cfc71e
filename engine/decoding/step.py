"""The one decode step: any backend, and any number of replies, each at its own place."""

import time
from collections.abc import Sequence

from tokenpace.engine.backends.base import Feed
from tokenpace.engine.core.errors import Cancelled, brief
from tokenpace.engine.decoding.model import LoadedModel
from tokenpace.engine.decoding.sequence import Track

# While others are decoding, a step reads only this share of a chunk of prompts, so that their tokens keep coming.
_BUSY_CHUNK_SHARE = 4


def step(model: LoadedModel, tracks: Sequence[Track]) -> None:
    """Moves every decoding reply on by a token or more, and reads some more of the waiting prompts."""
    for track in tracks:
        if track.cancelled.is_set():
            track.reply.finish("cancelled")
    going = [track for track in tracks if not track.reply.finish_reason]
    together = [track for track in going if track.shares_steps]
    for track in together:
        track.batch_size = max(track.batch_size, len(together))
    if together:
        _step_together(model, together)
    for track in going:
        if track not in together:
            _step_together(model, [track])


def _step_together(model: LoadedModel, tracks: Sequence[Track]) -> None:
    try:
        feeds = _plan(model, tracks)
        began = time.perf_counter()
        logits = model.backend.step(list(feeds.values()))
        if len(tracks) == 1 and tracks[0].decoding:
            model.guess_cost.observe(len(tracks[0].guesses), time.perf_counter() - began)
        for track, feed in feeds.items():
            track.take(feed, logits[: feed.keep], alone=len(feeds) == 1)
            logits = logits[feed.keep :]
    except Exception as error:
        for reply in (track.reply for track in tracks if not track.reply.finish_reason):
            if isinstance(error, Cancelled):  # while a draft was reading, which it does only for a lone reply
                reply.finish("cancelled")
            else:
                reply.finish("error", f"The model failed: {brief(error)}")


def _plan(model: LoadedModel, tracks: Sequence[Track]) -> dict[Track, Feed]:
    if len(tracks) == 1:
        return {tracks[0]: tracks[0].next_feed(None, may_guess=True)}
    # A shared step already uses the arithmetic that guesses would.
    feeds = {track: track.next_feed(None, may_guess=False) for track in tracks if track.decoding}
    room = max(1, (model.backend.chunk_tokens or 0) // (_BUSY_CHUNK_SHARE if feeds else 1))
    # The shortest first, so that a short question does not wait for a long document.
    for track in sorted((track for track in tracks if track not in feeds), key=lambda track: track.slot.unread):
        if room > 0:
            feeds[track] = track.next_feed(room, may_guess=False)
            room -= len(feeds[track].ids)
    return feeds
