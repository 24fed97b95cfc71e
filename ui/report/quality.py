"""The phrases of a quality measurement, which the page and the command share."""

from tokenpace.engine.core.units import count, format_size
from tokenpace.engine.measures.kl import SCALE, SOURCE, drift_words
from tokenpace.engine.measures.memory import MEMORY_MEANING
from tokenpace.engine.studies.quality.results import QualityReport
from tokenpace.ui.wording.common import percent, visible

QUALITY_COLUMNS = ("Figure", "Value", "95% interval", "Meaning")
SCALE_COLUMNS = ("Drift", "Mean KL, nats", "As in a large model at")
SCALE_KEY = (
    f"The figures are from {SOURCE}; the words are Tokenpace's. Drift says what a precision changes. "
    "Only an evaluation says whether the answers to your task are still right."
)
WORST_TOKEN_COLUMNS = ("KL, nats", "From", "After", "Reference's token", "Target's token")
WORST_TOKEN_KEY = "The worst tokens. Each side's likeliest token has its probability under the reference → the target."


def quality_summary(report: QualityReport) -> str:
    size = f"{count(report.tokens, 'token')} in {count(report.texts, 'text')}"
    return f"{report.target} against {report.reference}, on {size}."


def quality_rows(report: QualityReport) -> list[list[str]]:
    layouts = {
        "kl_mean": (
            "Mean KL divergence",
            "{:.4g}",
            " nats",
            f"{drift_words(report.kl_mean, report.ci95['kl_mean'])} drift",
        ),
        "kl_p99": ("99th-percentile KL", "{:.4g}", " nats", "one token in a hundred is worse"),
        "top1_agreement": ("Top-1 agreement", "{:.1%}", "", "how often the likeliest token is the same"),
        "perplexity": ("Perplexity", "{:.3f}", "", "lower is better"),
        "reference_perplexity": ("Reference's perplexity", "{:.3f}", "", "on the same tokens"),
        "perplexity_change_percent": ("Change in perplexity", "{:+.1f}%", "", "paired, text by text"),
    }
    figures = [
        [
            label,
            layout.format(getattr(report, name)) + unit,
            " to ".join(map(layout.format, report.ci95.get(name) or ())),
            hint,
        ]
        for name, (label, layout, unit, hint) in layouts.items()
    ]
    sizes = {"Memory": report.memory_bytes, "Reference's memory": report.reference_memory_bytes}
    return figures + [[label, format_size(size), "", MEMORY_MEANING] for label, size in sizes.items() if size]


def scale_rows(report: QualityReport) -> list[list[str]]:
    bounds = [f"under {level.below:g}" for level in SCALE[:-1]] + [f"{SCALE[-2].below:g} or more"]
    return [
        [level.name + (" ← this one" if level.name == report.drift else ""), bound, level.like]
        for level, bound in zip(SCALE, bounds, strict=True)
    ]


def worst_token_rows(report: QualityReport) -> list[list[str]]:
    def side(token: str, by_reference: float, by_target: float) -> str:
        return f"{visible(token)}  {percent(by_reference)} → {percent(by_target)}"

    return [
        [
            f"{worst.kl:.3g}",
            worst.source,
            "…" + worst.context[-60:].replace("\n", "↵"),
            side(worst.reference_token, worst.reference_probabilities[0], worst.target_probabilities[0]),
            side(worst.target_token, worst.reference_probabilities[1], worst.target_probabilities[1]),
        ]
        for worst in report.worst_tokens
    ]
