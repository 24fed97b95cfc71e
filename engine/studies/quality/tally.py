"""Adds up the differences between two models' predictions, keeping no logits."""

import heapq
import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenpace.engine.backends.base import Logits
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.quality import QualityReport, WorstToken
from tokenpace.engine.core.statistics import Interval
from tokenpace.engine.decoding.scoring import log_probabilities
from tokenpace.engine.text.detokenizer import token_text
from tokenpace.engine.text.tokenizer import Tokenizer

WORST_TOKENS = 10
CONTEXT_TOKENS = 16
RESAMPLES = 2000
MIN_UNITS = 8
BLOCK_TOKENS = 32
_FIGURES = ("kl_mean", "top1_agreement", "perplexity", "reference_perplexity", "perplexity_change_percent")
_PER_TOKEN = 4


@dataclass(frozen=True)
class Passage:
    """The tokens of `reply` are scored; those of `prompt` only lead up to them."""

    source: str
    prompt: Sequence[int]
    reply: Sequence[int]
    images: Sequence[Image] = ()


class Tally:
    def __init__(self) -> None:
        self._rows = array("d")  # per token: KL, agreement, and each side's surprise
        self._text_starts: list[int] = []
        self._worst: list[WorstToken] = []

    @property
    def tokens(self) -> int:
        return len(self._rows) // _PER_TOKEN

    def add(self, passage: Passage, start: int, reference: Logits, target: Logits, tokenizer: Tokenizer) -> None:
        """Logits are [tokens, vocabulary], for the reply's tokens from `start`."""
        if start == 0:
            self._text_starts.append(self.tokens)
        width = min(reference.shape[1], target.shape[1])  # models pad one vocabulary to different sizes
        p, q = log_probabilities(reference[:, :width]), log_probabilities(target[:, :width])
        with np.errstate(invalid="ignore"):  # a token that the reference rules out adds nothing
            kl = np.nansum(np.exp(p) * (p - q), axis=1).clip(0)
        rows, actual = np.arange(len(p)), np.array(passage.reply[start : start + len(p)])
        best = np.stack([p.argmax(axis=1), q.argmax(axis=1)], axis=1)
        self._rows.extend(np.stack([kl, best[:, 0] == best[:, 1], -q[rows, actual], -p[rows, actual]], axis=1).ravel())

        def describe(row: int) -> WorstToken:
            before = [*passage.prompt[-CONTEXT_TOKENS:], *passage.reply[: start + row]][-CONTEXT_TOKENS:]
            a, b = best[row].tolist()
            of_reference, of_target = ((float(np.exp(side[row, a])), float(np.exp(side[row, b]))) for side in (p, q))
            texts = (tokenizer.decode(before), token_text(tokenizer, a), token_text(tokenizer, b))
            return WorstToken(float(kl[row]), passage.source, *texts, of_reference, of_target)

        bar = self._worst[-1].kl if len(self._worst) == WORST_TOKENS else 0.0
        worse = map(describe, np.flatnonzero(kl > bar).tolist())
        self._worst = heapq.nlargest(WORST_TOKENS, itertools.chain(self._worst, worse), key=lambda token: token.kl)

    def report(self, target: str, reference: str, warnings: list[str]) -> QualityReport:
        rows = np.array(self._rows).reshape(-1, _PER_TOKEN)
        kl_mean, agreement, perplexity, reference_perplexity, change = _figures(rows.mean(axis=0)).tolist()
        intervals = self._intervals(rows)
        if intervals["kl_mean"] is None:
            warnings = [*warnings, f"{self.tokens} tokens are too few to say how sure these figures are. Add prompts."]
        return QualityReport(
            target=target,
            reference=reference,
            tokens=self.tokens,
            texts=len(self._text_starts),
            kl_mean=kl_mean,
            kl_p99=float(np.percentile(rows[:, 0], 99)),
            top1_agreement=agreement,
            perplexity=perplexity,
            reference_perplexity=reference_perplexity,
            ci95=intervals,
            worst_tokens=self._worst,
            warnings=warnings,
            perplexity_change_percent=change,
        )

    def _intervals(self, rows: np.ndarray) -> dict[str, Interval | None]:
        """A bootstrap over whole texts, since neighbouring tokens err together; over blocks if texts are few."""
        starts = self._text_starts if len(self._text_starts) >= MIN_UNITS else list(range(0, len(rows), BLOCK_TOKENS))
        if len(starts) < MIN_UNITS:
            return dict.fromkeys(_FIGURES)
        sums, sizes = np.add.reduceat(rows, starts), np.diff([*starts, len(rows)])
        random = np.random.default_rng(0)
        draws = (random.integers(len(starts), size=len(starts)) for _ in range(RESAMPLES))
        resampled = [_figures(sums[draw].sum(axis=0) / sizes[draw].sum()) for draw in draws]
        low, high = np.percentile(resampled, [2.5, 97.5], axis=0).tolist()
        return {name: (low[i], high[i]) for i, name in enumerate(_FIGURES)}


def _figures(means: np.ndarray) -> np.ndarray:
    kl, agreement, surprise, reference_surprise = means
    change = 100 * np.expm1(surprise - reference_surprise)
    return np.array([kl, agreement, np.exp(surprise), np.exp(reference_surprise), change])
