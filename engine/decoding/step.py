"""The decode step, which advances any number of replies on any backend, each from its own position."""

import logging
import threading
import time
from collections.abc import Callable

from tokenpace.engine.backends.base import Feed, Logits
from tokenpace.engine.backends.failures import OutOfMemory
from tokenpace.engine.core.errors import Cancelled, ModelError, brief
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.decoding.lookup import Lookup
from tokenpace.engine.decoding.model import Lease, LoadedModel
from tokenpace.engine.decoding.preparation import reuse_key
from tokenpace.engine.decoding.reply import ReplyWriter
from tokenpace.engine.decoding.scoring import SCORING_CHUNK_TOKENS
from tokenpace.engine.decoding.speculation import DraftModel, Proposer

log = logging.getLogger(__name__)

# While other replies are decoding, the prefill chunk is divided by this, so that their tokens keep coming.
_BUSY_CHUNK_SHARE = 4


class Sequence:
    """One reply's decoding state. It decides what to feed the model next, and samples from the logits.

    Prefix reuse and speculative decoding can change the logits by a rounding error, so a timed run must ask for them.
    """

    def __init__(
        self,
        lease: Lease,
        reply: ReplyWriter,
        policy: RunPolicy,
        cancelled: threading.Event,
        elapsed_s: Callable[[], float],
    ) -> None:
        model, request, prompt, use_cache = lease.model, reply.request, reply.prompt, reply.settings.kv_cache
        self.reply, self.cancelled = reply, cancelled
        self.batch_size = 1
        self.proposals: list[int] = []
        self._model, self._elapsed_s = model, elapsed_s
        # A repeatable reply is computed the same way whatever else runs or ran before.
        self._repeatable = bool(request.score_prompt) or (policy.shared and request.settings.seed is not None)
        self._key = None if request.score_prompt else reuse_key(request, policy)  # scoring reads every token
        self.slot = model.prefix_cache.open(prompt.ids, self._key, self._repeatable, use_cache, prompt.spans)
        self.shares_steps = model.backend.shares_steps and use_cache and not self._repeatable
        self.cached_tokens = self.slot.read
        self._has_begun = False
        if self._key is not None:
            model.prefix_cache.share(self.slot, self._key, may_follow=not self._repeatable)
        # Earlier requests must change neither a seeded reply's steps nor a measurement's time.
        may_adapt = policy.live and not self._repeatable
        self._replies_key = (request.owner, self._key) if may_adapt and self._key is not None else None
        self.proposer = self._choose_proposer(lease.draft, speculates_by_default=may_adapt)

    def _choose_proposer(self, draft: LoadedModel | None, speculates_by_default: bool) -> Proposer | None:
        model, reply, request, tokens = self._model, self.reply, self.reply.request, self.slot.tokens
        asked = request.settings
        is_possible = model.backend.rewinds and asked.kv_cache
        is_wanted = bool(asked.draft) if asked.speculate is None else asked.speculate
        if is_wanted and not (is_possible or reply.forced):
            message = "Speculative decoding was not used: it needs a KV cache which can be rewound."
            reply.prompt.warnings.append(Notice(message, "no_speculation", field="settings.speculate"))
        if not is_possible or reply.forced or request.score_prompt or asked.speculate is False:
            return None
        if not (is_wanted or speculates_by_default):
            return Proposer(None, None) if reply.steering.has_schema else None
        drafting = DraftModel(draft, model, tokens, None if self._repeatable else self._key) if draft else None
        others = model.earlier_replies.texts_for(self._replies_key, request.likely_replies)
        return Proposer(Lookup(tokens, others), drafting)

    @property
    def decoding(self) -> bool:
        return self.reply.first_token_s is not None and self.slot.unread == 1

    @property
    def image_s(self) -> float | None:
        prompt = self.reply.prompt
        return prompt.preparing_s + self.slot.encoding_s if prompt.images else None

    @property
    def _is_scoring(self) -> bool:
        return bool(self.reply.request.score_prompt) and self.reply.first_token_s is None

    def begin(self, may_wait: bool = True) -> bool:
        """Returns False while this sequence waits for another to prefill the prefix that their prompts share."""
        if not self._has_begun:
            self._has_begun = self._model.prefix_cache.catch_up(self.slot, may_wait)
            self.cached_tokens = self.slot.read
        return self._has_begun

    def next_feed(self, room: int | None, may_speculate: bool) -> Feed:
        feed, self.proposals = self.slot.next_feed(room), []
        if self._is_scoring:  # a few tokens at a time, since each has a row of logits
            ids = feed.ids[: SCORING_CHUNK_TOKENS if self._model.backend.chunk_tokens else 1]
            return feed._replace(ids=ids, keep=len(ids))
        if self.proposer and feed.end == len(self.slot.tokens) and self.reply.room > 1:
            most, schema, cost = self.reply.room - 1, self.reply.steering.schema_ahead(), self._model.proposal_cost
            if self.proposer.guesses and may_speculate and self.decoding:
                share = cost.expected if self._repeatable else cost.share
                self.proposals = self.proposer.propose(most, share, schema, self.cancelled)
            else:
                self.proposals = self.proposer.dictated(most, schema)
        return feed._replace(ids=[*feed.ids, *self.proposals], keep=1 + len(self.proposals)) if self.proposals else feed

    def take(self, feed: Feed, logits: Logits, alone: bool) -> None:
        reply, slot, accepted = self.reply, self.slot, 0
        slot.fed(feed, alone and not self.proposals)
        if self._is_scoring:
            reply.score_prompt(feed.start, logits)
            logits = logits[-1:]
        if slot.unread:  # there is more of the prompt
            return
        if not reply.limit:
            return reply.finish("length")
        for row, proposal in zip(logits, [*self.proposals, None], strict=True):
            try:
                token = reply.choose(row)
            except ModelError as error:  # this reply's logits are NaN or infinite; the others may be fine
                log.info("A sequence failed", exc_info=True)
                reply.finish("error", str(error))
                break
            reply.accept(token, self._elapsed_s())
            slot.append(token, proposed=token == proposal)
            accepted += token == proposal
            if token != proposal or reply.finish_reason:
                break
        if self.proposer:
            self.proposer.settle(len(self.proposals), accepted)

    def close(self) -> None:
        failed = self.reply.finish_reason == "error"
        self._model.prefix_cache.close(self.slot, None if failed else self._key)
        if self.proposer:
            self.proposer.close(failed)
        if self._replies_key and not failed:  # with the prompt's last two tokens, a lookup can match a reply's start
            self._model.earlier_replies.remember(
                self._replies_key, [*self.reply.prompt.ids[-2:], *self.reply.token_ids]
            )


def step(model: LoadedModel, sequences: list[Sequence]) -> None:
    """Advances every decoding reply by a token or more, and prefills another chunk of the waiting prompts."""
    for sequence in sequences:
        if sequence.cancelled.is_set():
            sequence.reply.finish("cancelled")
    unfinished = [sequence for sequence in sequences if not sequence.reply.finish_reason]
    going = [sequence for sequence in unfinished if sequence.begin()]
    # If every sequence waits for a prefix, the one that should prefill it is paused, so the first stops waiting.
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
        # Only the longest sequence fails. The others take the same step again without it.
        max(sequences, key=lambda sequence: len(sequence.slot.tokens)).reply.finish("error", str(error))
    except Exception as error:
        log.info("A step of %s failed", model.target, exc_info=True)
        for reply in (sequence.reply for sequence in sequences if not sequence.reply.finish_reason):
            if isinstance(error, Cancelled):  # raised by a draft model, which runs only for an unbatched reply
                reply.finish("cancelled")
            else:
                reply.finish("error", f"The model failed: {brief(error)}")


def _plan(model: LoadedModel, sequences: list[Sequence]) -> dict[Sequence, Feed]:
    if len(sequences) == 1:
        return {sequences[0]: sequences[0].next_feed(None, may_speculate=True)}
    # No speculation in a batch: batching already uses the spare compute that speculation relies on.
    feeds = {sequence: sequence.next_feed(None, may_speculate=False) for sequence in sequences if sequence.decoding}
    room = max(1, (model.backend.chunk_tokens or 0) // (_BUSY_CHUNK_SHARE if feeds else 1))
    # The shortest first, so that a short question does not wait for a long document.
    reading = [sequence for sequence in sequences if sequence not in feeds]
    for sequence in sorted(reading, key=lambda sequence: sequence.slot.unread):
        if room > 0:
            feeds[sequence] = sequence.next_feed(room, may_speculate=False)
            room -= len(feeds[sequence].ids)
    return feeds
