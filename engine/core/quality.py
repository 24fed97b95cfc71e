"""What a quality measurement finds."""

from dataclasses import dataclass

from tokenpace.engine.core.statistics import Interval


@dataclass(frozen=True)
class WorstToken:
    kl: float
    source: str
    context: str
    """The text just before it."""
    reference_token: str
    target_token: str
    """Each side's likeliest token."""
    reference_probabilities: tuple[float, float]
    target_probabilities: tuple[float, float]
    """What that side gives the reference's token and the target's."""


@dataclass(frozen=True)
class QualityReport:
    target: str
    reference: str
    tokens: int
    texts: int
    kl_mean: float
    kl_p99: float
    top1_agreement: float
    perplexity: float
    reference_perplexity: float
    ci95: dict[str, Interval | None]
    """For the mean KL, the agreement, the perplexities and their change; None when there is too little text to tell."""
    worst_tokens: list[WorstToken]
    warnings: list[str]
    perplexity_change_percent: float = 0.0
    """Paired: both sides read the same tokens, so how hard a text is drops out of its interval."""
    drift: str = ""
    """Where `kl_mean` lies on the scale: negligible, small, noticeable or large."""
    memory_bytes: int | None = None
    reference_memory_bytes: int | None = None
    """The peak of a process that runs only that side."""
    memory_saved_bytes: int | None = None
    verdict: str = ""
