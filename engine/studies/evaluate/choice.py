"""Ranks listed answers by how likely a model finds each, without writing any."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tokenpace.engine.backends.base import Logits
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.policy import EVALUATE
from tokenpace.engine.decoding.model import LoadedModel
from tokenpace.engine.decoding.prefix_cache import Slot, shared_length
from tokenpace.engine.decoding.preparation import ResolvedRequest, open_reply
from tokenpace.engine.decoding.scoring import SCORING_CHUNK_TOKENS, log_probabilities, score


@dataclass(frozen=True)
class Ranking:
    log_likelihoods: dict[str, float]
    prompt_tokens: int
    cached_tokens: int
    longest_answer_tokens: int
    read_s: float
    total_s: float
    warnings: list[str]


def rank_answers(
    model: LoadedModel,
    resolved: ResolvedRequest,
    answers: Sequence[str],
    cancelled: threading.Event,
    clock: Callable[[], float],
) -> Ranking:
    """The prompt is read once, and each answer's tokens then take its end in turn."""
    began, request, backend = clock(), resolved.request, model.backend
    prompt = open_reply(model, resolved, EVALUATE, 0, lambda delta: None).prompt
    templated = not request.raw and (resolved.template or resolved.fallback_template or model.tokenizer.chat_template)
    space = "" if templated or prompt.text[-1:].isspace() else " "
    # An answer is tokenised with the prompt, since the prompt's last space may belong to its first token.
    alone = model.tokenizer.encode(prompt.text, False)
    joined = [model.tokenizer.encode(prompt.text + space + answer, False) for answer in answers]
    shared = min(min(shared_length(alone, ids), len(ids) - 1) for ids in joined)
    context, endings = prompt.ids[: len(prompt.ids) - (len(alone) - shared)], [ids[shared:] for ids in joined]
    longest = max(map(len, endings))
    if not context or len(context) + longest > (model.context_length or np.inf):
        raise InputError(f"The prompt's {len(context):,} tokens and an answer's {longest:,} do not suit the context.")
    if (
        not (backend.rewinds and backend.chunk_tokens)
        or len(context) <= (backend.rope_switch or 0) < len(context) + longest
    ):
        scores = (score(model, context, ids, cancelled, prompt.images) for ids in endings)
        totals = [_summed(np.concatenate(list(logits)), ids) for logits, ids in zip(scores, endings, strict=True)]
        cached, read_s = 0, clock() - began
    else:
        slot = model.prefix_cache.open(context, request.reuse_key, spans=prompt.spans)
        try:
            cached, first = slot.read, log_probabilities(slot.next_logits(cancelled))
            read_s = clock() - began
            totals = [float(first[ids[0]]) + _after_the_first(slot, ids) for ids in endings]
        finally:
            model.prefix_cache.close(slot, request.reuse_key)
    likelihoods = dict(zip(answers, totals, strict=True))
    return Ranking(likelihoods, len(context), cached, longest, read_s, clock() - began, prompt.warnings)


def _after_the_first(slot: Slot, ids: Sequence[int]) -> float:
    total = 0.0
    for start in range(0, len(ids) - 1, SCORING_CHUNK_TOKENS):
        *fed, _ = part = ids[start : start + SCORING_CHUNK_TOKENS + 1]
        total += _summed(slot.backend.step([slot.known_feed(slot.read + start, fed)]), part[1:])
    return total


def _summed(logits: Logits, ids: Sequence[int]) -> float:
    return float(log_probabilities(logits)[np.arange(len(ids)), ids].sum())
