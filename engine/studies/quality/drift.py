"""What a divergence amounts to, in words. docs/quality.md has the scale and its source."""

from dataclasses import dataclass, replace

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.quality import QualityReport
from tokenpace.engine.core.statistics import Interval
from tokenpace.engine.core.units import format_size

NEGLIGIBLE_KL = 1e-4
"""Rounding alone gives less than this, so smaller losses count as equal."""
SOURCE = "llama.cpp's scoreboard for Llama 3 8B on Wikitext-2"
SOURCE_URL = "https://github.com/ggml-org/llama.cpp/blob/master/tools/perplexity/README.md"


@dataclass(frozen=True)
class DriftLevel:
    name: str
    below: float
    """Mean KL, in nats."""
    like: str
    """What lands there in the source."""


SCALE = (
    DriftLevel("negligible", 0.01, "6 to 8 bits (q8_0 0.001, q6_K 0.005)"),
    DriftLevel("small", 0.05, "5 bits, or a good 4 (q5_K_M 0.011, q4_K_M 0.031)"),
    DriftLevel("noticeable", 0.25, "a plain 4 bits, or 3 (q4_0 0.072, q3_K_M 0.10)"),
    DriftLevel("large", float("inf"), "2 bits or fewer (q2_K 0.45)"),
)


def format_kl(kl: float) -> str:
    return f"under {NEGLIGIBLE_KL}" if 0 < kl < NEGLIGIBLE_KL else f"{kl:.3g}"


def drift_level(kl: float) -> str:
    return next((level.name for level in SCALE if kl < level.below), SCALE[-1].name)


def drift_words(kl: float, interval: Interval | None) -> str:
    """Two levels, where the interval reaches over a border."""
    return " to ".join(dict.fromkeys(map(drift_level, interval or (kl,))))


def judged(report: QualityReport, memory_bytes: int | None, reference_memory_bytes: int | None) -> QualityReport:
    names = Palette([report.target, report.reference])
    drift = drift_words(report.kl_mean, report.ci95["kl_mean"])
    saved = reference_memory_bytes - memory_bytes if memory_bytes and reference_memory_bytes else None
    verdict = (
        f"{names.name(report.target)} shows {drift} drift from {names.name(report.reference)}: "
        f"{_perplexity(report)}, and the likeliest token differs {1 - report.top1_agreement:.0%} of the time."
    )
    if saved and memory_bytes:
        gain = f"saves {format_size(saved)} of" if saved > 0 else f"takes {format_size(-saved)} more"
        verdict += f" It {gain} memory ({format_size(memory_bytes)} against {format_size(reference_memory_bytes)})."
    return replace(
        report,
        drift=drift_level(report.kl_mean),
        memory_bytes=memory_bytes,
        reference_memory_bytes=reference_memory_bytes,
        memory_saved_bytes=saved,
        verdict=verdict,
    )


def _perplexity(report: QualityReport) -> str:
    change, interval = report.perplexity_change_percent, report.ci95["perplexity_change_percent"]
    if interval is None:
        return f"perplexity changes by {change:+.1f}% on too little text to be sure"
    low, high = interval
    if low <= 0 <= high or abs(change) < 0.05:
        return f"perplexity shows no clear change ({low:+.1f}% to {high:+.1f}%)"
    return f"perplexity {'rises' if change > 0 else 'falls'} by {abs(change):.1f}% ({low:+.1f}% to {high:+.1f}%)"
