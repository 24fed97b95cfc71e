"""How far a target's predictions drift from a reference's when both read the same tokens, as KL divergence."""

import heapq
import itertools
import logging
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np

from tokenpace.engine.backends.base import Logits
from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import ContextLengthError, InputError, ModelError, StorageError, TokenpaceError
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.statistics import Interval
from tokenpace.engine.core.stream import Job
from tokenpace.engine.decoding.model import Lease
from tokenpace.engine.decoding.scoring import log_probabilities, score
from tokenpace.engine.grid.gateway import PreparedTarget
from tokenpace.engine.text.detokenizer import token_text
from tokenpace.engine.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

ROUND_BYTES = 10**9
"""This many bytes of the reference's logits are stored on disk at a time, so only one model need be in memory."""
NEGLIGIBLE_KL = 1e-4
"""Rounding alone gives less than this, so smaller losses count as equal."""
SOURCE = "llama.cpp's scoreboard for Llama 3 8B on Wikitext-2"
WORST_TOKENS, CONTEXT_TOKENS = 10, 16
RESAMPLES, MIN_UNITS, BLOCK_TOKENS = 2000, 8, 32
_FIGURES = ("kl_mean", "top1_agreement", "perplexity", "reference_perplexity", "perplexity_change_percent")
_PER_TOKEN = 4


@dataclass(frozen=True)
class DriftLevel:
    """A name for a mean KL under `below` nats. `like` lists the precisions that have such a KL in SOURCE."""

    name: str
    below: float
    like: str


SCALE = (
    DriftLevel("negligible", 0.01, "6 to 8 bits (q8_0 0.001, q6_K 0.005)"),
    DriftLevel("small", 0.05, "5 bits, or a good 4 (q5_K_M 0.011, q4_K_M 0.031)"),
    DriftLevel("noticeable", 0.25, "a plain 4 bits, or 3 (q4_0 0.072, q3_K_M 0.10)"),
    DriftLevel("large", float("inf"), "2 bits or fewer (q2_K 0.45)"),
)
SAFE_KL = SCALE[1].below
"""A precision that drifts more than this is not recommended until its answers have been checked."""


def format_kl(kl: float) -> str:
    return f"under {NEGLIGIBLE_KL}" if 0 < kl < NEGLIGIBLE_KL else f"{kl:.3g}"


def drift_words(kl: float, interval: Interval | None = None) -> str:
    """Returns the name of a KL's level in SCALE, or a range such as "small to noticeable" if the interval spans it."""
    levels = (next((level for level in SCALE if end < level.below), SCALE[-1]) for end in interval or (kl,))
    return " to ".join(dict.fromkeys(level.name for level in levels))


@dataclass(frozen=True)
class Passage:
    """A text to read. The tokens of `reply` are scored, and those of `prompt` only lead up to them."""

    source: str
    prompt: Sequence[int]
    reply: Sequence[int]
    images: Sequence[Image] = ()


@dataclass(frozen=True)
class WorstToken:
    """A place where the two models disagree most, with the text before it and each side's likeliest token."""

    kl: float
    source: str
    context: str
    reference_token: str
    target_token: str
    reference_probabilities: tuple[float, float]
    target_probabilities: tuple[float, float]
    """Each pair is one model's probabilities for `reference_token` and for `target_token`."""


class Drift:
    """Adds up the differences between one target's predictions and the reference's, and keeps no logits."""

    def __init__(self, target: PreparedTarget) -> None:
        self.target = target
        self.error: TokenpaceError | None = None
        self._rows = array("d")  # per token: KL, top-1 agreement, and each model's negative log-likelihood
        self._text_starts: list[int] = []
        self._worst: list[WorstToken] = []

    @property
    def tokens(self) -> int:
        return len(self._rows) // _PER_TOKEN

    def add(self, passage: Passage, start: int, reference: Logits, target: Logits, tokenizer: Tokenizer) -> None:
        """Adds logits of shape [tokens, vocabulary], which are for the tokens of the reply from `start`."""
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

    def figures(self) -> dict[str, Any]:
        """Returns the measured fields of a QualityReport, or raises the error that stopped this target."""
        if self.error:
            raise self.error
        rows = np.array(self._rows).reshape(-1, _PER_TOKEN)
        return dict(zip(_FIGURES, _figures(rows.mean(axis=0)).tolist(), strict=True)) | {
            "tokens": self.tokens,
            "texts": len(self._text_starts),
            "kl_p99": float(np.percentile(rows[:, 0], 99)),
            "ci95": self._intervals(rows),
            "worst_tokens": self._worst,
        }

    def _intervals(self, rows: np.ndarray) -> dict[str, Interval | None]:
        """Bootstraps over whole texts, since neighbouring tokens are correlated, or over blocks if texts are few."""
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


def measure_drift(
    job: Job, reference: PreparedTarget, targets: Sequence[PreparedTarget], passages: Iterable[Passage], total: int
) -> list[Drift]:
    """Scores several targets against one pass of the reference. A target that fails does not stop the others."""
    drifts, numbered, width = [Drift(target) for target in targets], enumerate(passages), 0
    scratch = reference.gateway.home / "scratch"  # the system's temporary folder may be in memory
    readings = itertools.count()

    def write(passage: Passage, file: IO[bytes], lease: Lease) -> int:
        for logits in score(lease.model, passage.prompt, passage.reply, job.cancelled, passage.images):
            file.write(logits.tobytes())
        return logits.shape[1]

    def compare(drift: Drift, passage: Passage, file: IO[bytes], lease: Lease) -> None:
        model, start, length = lease.model, 0, len(passage.prompt) + len(passage.reply)
        if model.context_length and length > model.context_length:
            raise ContextLengthError(
                f"The text of {passage.source} has {length:,} tokens, and the target's context holds "
                f"{model.context_length:,}. Shorten the prompt or the reply."
            )
        for logits in score(model, passage.prompt, passage.reply, job.cancelled, passage.images):
            stored = np.frombuffer(file.read(len(logits) * width * 4), dtype=np.float32)
            drift.add(passage, start, stored.reshape(len(logits), -1), logits, model.tokenizer)
            start += len(logits)

    def announce(reader: PreparedTarget, number: int) -> None:
        done = next(readings) / (total * (1 + len(drifts)))
        job.report("score", f"{short_name(str(reader.target))} is reading text {number + 1:,} of {total:,}", done)

    try:
        scratch.mkdir(parents=True, exist_ok=True)
        while live := [drift for drift in drifts if drift.error is None]:
            with tempfile.TemporaryFile(dir=scratch) as file:
                waiting = []
                while file.tell() < ROUND_BYTES and (entry := next(numbered, None)):
                    announce(reference, entry[0])
                    width = reference.use(job, partial(write, entry[1], file))
                    waiting.append(entry)
                if not waiting:
                    break
                for drift in live:
                    file.seek(0)
                    try:
                        for number, passage in waiting:
                            announce(drift.target, number)
                            drift.target.use(job, partial(compare, drift, passage, file))
                    except (InputError, ModelError) as error:
                        log.info("%s could not be scored", drift.target.target, exc_info=True)
                        drift.error = error
    except OSError as error:
        raise StorageError(f"Cannot write to {scratch}: {error.strerror}. About 1 GB of disk is needed.") from error
    return drifts
