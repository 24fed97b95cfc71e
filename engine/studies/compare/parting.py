"""Finds where two precisions of one model first write different tokens, and how sure each was there."""

import itertools
from collections import deque
from collections.abc import Mapping

import numpy as np

from tokenpace.engine.core.events import Parted, Progress
from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.decoding.model import Lease
from tokenpace.engine.decoding.scoring import log_probabilities, replay
from tokenpace.engine.grid.gateway import Gateway
from tokenpace.engine.grid.sending import isolated
from tokenpace.engine.text.detokenizer import token_text
from tokenpace.engine.text.prompt import Prompt
from tokenpace.engine.text.reply_text import ReplyText

Weighed = tuple[tuple[str | None, ...], int | None, tuple[float, ...]]
"""The two tokens' texts, their offset in the answer, and the probability that one target gives each."""


def parting_position(a: Run, b: Run) -> int | None:
    """Returns the first position at which two replies differ, or None. Truncation does not count as a difference."""
    for position, (x, y) in enumerate(zip(a.token_ids, b.token_ids, strict=False)):
        if x != y:
            return position
    shorter = min(a, b, key=lambda run: run.completion_tokens)
    ended_early = a.completion_tokens != b.completion_tokens and shorter.finish_reason == "eos"
    return shorter.completion_tokens if ended_early else None


def find_partings(gateway: Gateway, job: Job, runs: Mapping[int, Run]) -> None:
    """Compares each local column with the first one that ran the same model on the same prompt."""
    paired = set()
    with_tokens = sorted((index, run) for index, run in runs.items() if run.prompt_token_ids and not run.remote)
    for (first, a), (second, b) in itertools.combinations(with_tokens, 2):
        same_model = Target.parse(a.target).model == Target.parse(b.target).model
        if second in paired or not same_model or (a.prompt_token_ids, a.images) != (b.prompt_token_ids, b.images):
            continue
        paired.add(second)
        position = parting_position(a, b)
        if position is None:
            job.emit(Parted(first, second, None))
            continue
        job.emit(Progress("score", "Replaying up to where the replies part", index=second))
        parted, quiet = Parted(first, second, position), job.part(lambda event: None)
        with isolated(lambda error: None):  # the comparison is still useful without the probabilities
            (tokens, offset, of_a), (_, _, of_b) = (_weigh(gateway, quiet, run, (a, b), position) for run in (a, b))
            parted = Parted(first, second, position, offset, tokens, (of_a, of_b))
        job.emit(parted)


def _weigh(gateway: Gateway, job: Job, run: Run, both: tuple[Run, Run], position: int) -> Weighed:
    def work(lease: Lease) -> Weighed:
        model, shared = lease.model, run.token_ids[:position]
        (logits,) = deque(replay(model, run.prompt_token_ids, shared, job.cancelled, run.images), maxlen=1)
        probabilities = np.exp(log_probabilities(logits))
        written = [side.token_ids[position : position + 1] for side in both]
        texts = tuple(token_text(model.tokenizer, ids[0]) if ids else None for ids in written)
        tokens = [ids or list(model.end_tokens(side.settings)) for ids, side in zip(written, both, strict=True)]
        prompt = Prompt(run.prompt, run.prompt_token_ids, [], run.reply_format or ReplyFormat())
        before = ReplyText(model.tokenizer, prompt, ())
        for token in shared:
            before.push(token)
        offset = None if before.parser.thinking else len(before.answer)
        return texts, offset, tuple(float(probabilities[ids].sum()) for ids in tokens)

    return gateway.use_again(job, run, work)
