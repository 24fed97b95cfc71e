"""Ranks candidate answers by their log-likelihood as the model's whole reply, without generating any text."""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from tokenpace.engine.backends.base import Feed, Logits
from tokenpace.engine.core.errors import Cancelled, ContextLengthError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.policy import EVALUATE
from tokenpace.engine.decoding.model import LoadedModel
from tokenpace.engine.decoding.prefix_cache import Slot, shared_length
from tokenpace.engine.decoding.preparation import ResolvedRequest, open_reply
from tokenpace.engine.decoding.sampler import Weights
from tokenpace.engine.decoding.scoring import SCORING_CHUNK_TOKENS, log_probabilities, score
from tokenpace.engine.text.control_tokens import ControlTokens, encode_quoted
from tokenpace.engine.text.prompt import Prompt
from tokenpace.engine.text.tokenizer import Tokenizer

SCORED_IN_FULL = 8
"""A list with at most this many answers is scored in full, with no pruning."""
_MOST_FEEDS, _MOST_BRANCHES = 32, 60
_COPIED_TOKENS = 4096  # each branch has its own copy of the prompt's KV cache
_TAIL_CHARACTERS = 64
_ENDINGS = ("\n", "\n\n", ".", ".\n", ".\n\n")

Tokens = tuple[int, ...]
Read = Callable[[Sequence[tuple[Tokens, int]]], Logits]
"""Takes pairs of (tokens after the prompt, n). For each, returns the logits after its nth token and each later one."""


@dataclass(frozen=True)
class Ranking:
    log_likelihoods: dict[str, float]
    """A pruned answer has the log-likelihood of the tokens that were scored, which is an upper bound."""
    winner: str
    prompt_tokens: int
    cached_tokens: int
    longest_answer_tokens: int
    read_s: float
    total_s: float
    warnings: list[Notice]


@dataclass
class _ScoredAnswer:
    tokens: Tokens
    needs_end: bool
    depth: int = 0
    """The number of the answer's tokens that `log_likelihood` covers."""
    log_likelihood: float = 0.0
    done: bool = False

    @property
    def start(self) -> Tokens:
        return self.tokens[: self.depth]

    @property
    def promise(self) -> float:
        """The log-likelihood so far, extrapolated to the answer's full length. It only sets the order of the search."""
        return self.log_likelihood * len(self.tokens) / self.depth


def rank_answers(
    model: LoadedModel,
    resolved: ResolvedRequest,
    answers: Sequence[str],
    cancelled: threading.Event,
    clock: Callable[[], float],
) -> Ranking:
    """Scores each answer's tokens and then an end token, so that `order` does not beat `order_status` as its prefix."""
    began, request, backend = clock(), resolved.request, model.backend
    if not request.raw:  # the answer must follow a closed thought, and not stand inside an open one
        unthinking = request.model_copy(update={"settings": request.settings.replace(think=False)})
        resolved = replace(resolved, request=unthinking)
    prompt = open_reply(model, resolved, EVALUATE, 0, lambda delta: None).prompt
    templated = not request.raw and resolved.jinja(model.tokenizer)
    space = "" if templated or prompt.text[-1:].isspace() else " "
    context, endings = _tokenise(model.tokenizer, prompt, [space + answer for answer in answers])
    longest = max(map(len, endings))
    if not context or len(context) + longest > (model.context_length or np.inf):
        raise ContextLengthError(
            f"The prompt's {len(context):,} tokens and an answer's {longest:,} do not fit the model's context. "
            "Shorten them, or choose a model with a longer context."
        )
    # Without a chat template, an answer that ends in ".", "!" or "?" needs no end token: any text may follow it.
    candidates = [
        _ScoredAnswer(tokens, bool(templated) or not answer.endswith((".", "!", "?")))
        for tokens, answer in zip(endings, answers, strict=True)
    ]
    ends = model.end_tokens(request.settings) | _ending_tokens(model.tokenizer)
    switches_rope = len(context) <= (backend.rope_switch or 0) < len(context) + longest
    with model.prefix_cache.holding(context, request.reuse_key, prompt.spans) as slot:
        cached = slot.read
        _advance(candidates, (), log_probabilities(slot.next_logits(cancelled)), ends)
        read_s = clock() - began
        if backend.rewinds and backend.chunk_tokens and not switches_rope:
            most = max(1, min(_MOST_BRANCHES, _COPIED_TOKENS // len(context))) if backend.shares_steps else 1
            with _branches(slot, most) as read:
                _search(candidates, ends, read, min(most, _MOST_FEEDS), cancelled)
        else:
            _search(candidates, ends, _rereading(model, context, prompt, cancelled), 1, cancelled)
    totals = {answer: each.log_likelihood for answer, each in zip(answers, candidates, strict=True)}
    winner = max(zip(answers, candidates, strict=True), key=lambda pair: (pair[1].done, pair[1].log_likelihood))[0]
    return Ranking(totals, winner, len(context), cached, longest, read_s, clock() - began, prompt.warnings)


def _tokenise(tokenizer: Tokenizer, prompt: Prompt, answers: Sequence[str]) -> tuple[list[int], list[Tokens]]:
    """Returns the tokens before the answers, and each answer's. The prompt's last space can join an answer's word."""
    tail, quoted = prompt.text[-_TAIL_CHARACTERS:], ControlTokens(tokenizer).quote(list(answers))
    alone, joined = tokenizer.encode(tail, False), [encode_quoted(tokenizer, tail + answer) for answer in quoted]
    shared = min(min(shared_length(alone, ids), len(ids) - 1) for ids in joined)
    return prompt.ids[: len(prompt.ids) - (len(alone) - shared)], [tuple(ids[shared:]) for ids in joined]


def _ending_tokens(tokenizer: Tokenizer) -> set[int]:
    """Returns the tokens, such as a newline or a full stop, that end an answer besides the model's end tokens."""
    word = len(tokenizer.encode("yes", False))
    return {token for ending in _ENDINGS for token in tokenizer.encode("yes" + ending, False)[word : word + 1]}


def _search(
    candidates: Sequence[_ScoredAnswer], ends: frozenset[int], read: Read, width: int, cancelled: threading.Event
) -> None:
    """Branch and bound: a further token only lowers a likelihood, so answers behind the best whole one are pruned."""
    in_full = len(candidates) <= SCORED_IN_FULL
    while not cancelled.is_set():
        best = max((each.log_likelihood for each in candidates if each.done and not in_full), default=-np.inf)
        hopeful = [each for each in candidates if not each.done and each.log_likelihood > best]
        if not hopeful:
            return
        leader, paths = max(hopeful, key=lambda each: each.promise), dict[Tokens, tuple[Tokens, int]]()
        for each in (leader, *sorted(hopeful, key=lambda each: -each.log_likelihood)):
            # The leader is scored to its end, to set a bound. Most others fall below that after one more token.
            path = each.tokens[: each.depth + (SCORING_CHUNK_TOKENS if in_full or each is leader else 0)]
            if len(paths) < (width if best > -np.inf else min(width, SCORED_IN_FULL)):
                paths.setdefault(path if in_full else each.start, (path, each.depth))
        rows = iter(read(list(paths.values())))
        for path, depth in paths.values():
            for length in range(depth, len(path) + 1):
                _advance(candidates, path[:length], log_probabilities(next(rows)), ends)
    raise Cancelled


def _advance(candidates: Sequence[_ScoredAnswer], start: Tokens, following: Weights, ends: frozenset[int]) -> None:
    """Scores one more token, or the end, of each answer that has been read as far as `start`."""
    here = [each for each in candidates if not each.done and each.start == start]
    next_tokens = {each.tokens[len(start)] for each in here if each.tokens != start}
    for each in here:
        if each.tokens == start:
            own_ends = [token for token in ends - next_tokens if token < len(following)]
            each.log_likelihood += float(np.logaddexp.reduce(following[own_ends]))
            each.done = True
        else:
            each.log_likelihood += float(following[each.tokens[each.depth]])
            each.depth += 1
            each.done = each.start == each.tokens and not each.needs_end


@contextmanager
def _branches(slot: Slot, most: int) -> Iterator[Read]:
    """Yields a Read that batches several answers, each in a branch: a copy of the prompt's KV cache."""
    backend, held = slot.backend, {slot.number: Tokens()}

    def read(paths: Sequence[tuple[Tokens, int]]) -> Logits:
        feeds: dict[int, Feed] = {}
        before = dict(held)
        for path, depth in paths:
            shared = {number: shared_length(tokens, path[: depth - 1]) for number, tokens in before.items()}
            free = [number for number in before if number not in feeds]
            number = max(free, key=lambda number: (shared[number], -len(before[number])), default=slot.number)
            start = shared[number]
            # A branch that would be overwritten may be needed again, and copying is cheaper than reading again.
            if len(held) < most and (number in feeds or start < max(len(before[number]), *shared.values())):
                source = max(shared, key=shared.__getitem__)
                number, start = uuid.uuid4().int, shared[source]
                held[number] = ()
                backend.copy(source, number, slot.read + start)
            held[number] = path
            feeds[number] = Feed(number, slot.read + start, path[start:], len(path) - depth + 1, slot.spans)
        return backend.step(list(feeds.values()))

    try:
        yield read
    finally:
        for number in reversed(list(held)[1:]):
            backend.release(number)


def _rereading(model: LoadedModel, context: list[int], prompt: Prompt, cancelled: threading.Event) -> Read:
    """Returns a Read that prefills the prompt again for each answer, for a backend that cannot rewind its KV cache."""

    def read(paths: Sequence[tuple[Tokens, int]]) -> Logits:
        ((path, depth),) = paths
        chunks = score(model, context, [*path, 0], cancelled, prompt.images)  # the last token is never fed
        return np.concatenate([chunk.copy() for chunk in chunks])[depth:]

    return read
