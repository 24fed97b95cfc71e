"""A reply's place in the model. It decides what to feed the model next, and samples from the logits."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from tokenpace.engine.backends.base import Feed, Logits
from tokenpace.engine.core.errors import ModelError
from tokenpace.engine.decoding.model import LoadedModel
from tokenpace.engine.decoding.reply import ReplyWriter
from tokenpace.engine.decoding.scoring import SCORING_CHUNK_TOKENS
from tokenpace.engine.decoding.speculation.draft import DraftModel
from tokenpace.engine.decoding.speculation.lookup import Lookup
from tokenpace.engine.decoding.speculation.proposer import Proposer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shortcuts:
    """The speed-ups that a reply may use. Each can change the logits by a rounding error."""

    reuse_key: str | None = None
    speculate: bool = False
    repeatable: bool = False
    """The reply must be computed the same way whatever else runs or ran before."""
    scores_prompt: bool = False
    skips_dictated: bool = False
    """Tokens that a schema dictates go through the model together, even without other speculation."""
    replies_key: tuple[str | None, str] | None = None
    """Proposals may copy from earlier replies with the same key, which is the owner and the reuse key."""
    likely_replies: tuple[str, ...] = ()


class Sequence:
    def __init__(
        self,
        model: LoadedModel,
        draft: LoadedModel | None,
        reply: ReplyWriter,
        shortcuts: Shortcuts,
        cancelled: threading.Event,
        elapsed_s: Callable[[], float],
    ) -> None:
        self.reply = reply
        self.shortcuts = shortcuts
        self.cancelled = cancelled
        self.batch_size = 1
        self.proposals: list[int] = []
        self._model = model
        self._elapsed_s = elapsed_s
        key = shortcuts.reuse_key
        prompt = reply.prompt
        self.slot = model.prefix_cache.open(
            prompt.ids, key, shortcuts.repeatable, reply.settings.kv_cache, prompt.spans
        )
        self.shares_steps = model.backend.shares_steps and reply.settings.kv_cache and not shortcuts.repeatable
        self.cached_tokens = self.slot.read
        self._has_begun = False
        if key is not None:
            model.prefix_cache.share(self.slot, key, may_follow=not shortcuts.repeatable)
        self.proposer: Proposer | None = None
        if shortcuts.speculate:
            drafting = (
                DraftModel(draft, model, self.slot.tokens, None if shortcuts.repeatable else key) if draft else None
            )
            others = model.earlier_replies.texts_for(shortcuts.replies_key, shortcuts.likely_replies)
            self.proposer = Proposer(Lookup(self.slot.tokens, others), drafting)
        elif shortcuts.skips_dictated and reply.steering.has_schema:
            self.proposer = Proposer(None, None)

    @property
    def decoding(self) -> bool:
        return self.reply.first_token_s is not None and self.slot.unread == 1

    @property
    def image_s(self) -> float | None:
        prompt = self.reply.prompt
        return prompt.preparing_s + self.slot.encoding_s if prompt.images else None

    @property
    def _is_scoring(self) -> bool:
        return self.shortcuts.scores_prompt and self.reply.first_token_s is None

    def begin(self, may_wait: bool = True) -> bool:
        """Returns False while this waits for another sequence to read the prefix that their prompts share."""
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
            if self.shortcuts.speculate and may_speculate and self.decoding:
                share = cost.expected if self.shortcuts.repeatable else cost.share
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
            except ModelError as error:  # this reply's numbers are bad; the others may be fine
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
        self._model.prefix_cache.close(self.slot, None if failed else self.shortcuts.reuse_key)
        if self.proposer:
            self.proposer.close(failed)
        if self.shortcuts.replies_key and not failed:  # The prompt's end lets the next reply's start match it.
            self._model.earlier_replies.remember(
                self.shortcuts.replies_key, [*self.reply.prompt.ids[-2:], *self.reply.token_ids]
            )
