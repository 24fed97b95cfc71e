"""The report of a quality measurement."""

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.units import UNKNOWN, count, format_size
from tokenpace.engine.measures.kl import SCALE, SOURCE, WorstToken, drift_words
from tokenpace.engine.studies.quality import QualityReport
from tokenpace.ui.report.common import MEMORY_NOTE
from tokenpace.ui.report.model import Named, Report, Table
from tokenpace.ui.wording.common import percent, visible

_FIGURES = {
    "kl_mean": ("Mean KL divergence", "{:.4g}", "in nats: how far the predictions are from the reference's"),
    "kl_p99": ("99th-percentile KL", "{:.4g}", "one token in a hundred is worse"),
    "top1_agreement": ("Top-1 agreement", "{:.1%}", "how often the likeliest token is the same"),
    "perplexity": ("Perplexity", "{:.3f}", "how surprising it finds the text; lower is better"),
    "reference_perplexity": ("Reference's perplexity", "{:.3f}", "on the same tokens"),
    "perplexity_change_percent": ("Change in perplexity", "{:+.1f}%", "paired, text by text"),
}


def quality_report(result: QualityReport, palette: Palette) -> Report:
    return Report(
        f"What {palette.name(result.target)} loses",
        result.conclusion,
        notices=result.warnings,
        tables=[_overview(result, palette), _statistics(result), _scale(result), _worst_tokens(result)],
        target=result.target if result.conclusion.outcome != "reject" else result.alternative or result.reference,
    )


def _overview(result: QualityReport, palette: Palette) -> Table:
    target, reference = (Named(palette.name(name), name) for name in (result.target, result.reference))
    cells = [
        [target, result.drift, f"{result.top1_agreement:.1%}", format_size(result.memory_bytes)],
        [reference, "none: it is the reference", "100%", format_size(result.reference_memory_bytes)],
    ]
    if (usual := result.alternative) and usual not in (result.target, result.reference):
        loss, memory = drift_words(result.alternative_kl_mean), format_size(result.alternative_memory_bytes)
        cells.insert(1, [Named(palette.name(usual), usual), loss, UNKNOWN, memory])
    notes = [
        f"{target} against {reference}, on {count(result.tokens, 'token')} in {count(result.texts, 'text')}. "
        "Only an evaluation of your own cases says whether their answers are still right.",
        MEMORY_NOTE,
    ]
    return Table("Results", ("Target", "Loss", "Picks the same next token", "Memory"), cells, notes)


def _statistics(result: QualityReport) -> Table:
    cells = [
        [label, form.format(getattr(result, name)), " to ".join(map(form.format, result.ci95.get(name) or ())), meaning]
        for name, (label, form, meaning) in _FIGURES.items()
    ]
    return Table("Statistics", ("Figure", "Value", "95% interval", "Meaning"), cells, detail=True)


def _scale(result: QualityReport) -> Table:
    bounds = [f"under {level.below:g}" for level in SCALE[:-1]] + [f"{SCALE[-2].below:g} or more"]
    cells = [
        [level.name + " ← this one" * (level.name == result.drift), bound, level.like]
        for level, bound in zip(SCALE, bounds, strict=True)
    ]
    note = f"The figures are from {SOURCE}; the words are Tokenpace's."
    return Table("The scale of losses", ("Loss", "Mean KL", "As in a large model at"), cells, [note], detail=True)


def _worst_tokens(result: QualityReport) -> Table:
    def side(worst: WorstToken, token: str, place: int) -> str:
        before, after = worst.reference_probabilities[place], worst.target_probabilities[place]
        return f"{visible(token)}  {percent(before)} → {percent(after)}"

    cells = [
        [
            "…" + worst.context[-60:].replace("\n", "↵"),
            side(worst, worst.reference_token, 0),
            side(worst, worst.target_token, 1),
            f"{worst.kl:.3g}",
            worst.source,
        ]
        for worst in result.worst_tokens
    ]
    columns = ("After", "Reference's token", "Target's token", "KL", "From")
    note = "Each side's likeliest token, with its probability under the reference → under the target."
    return Table("Where they differ most", columns, cells, [note], detail=True)
