"""What a quality measurement found, and whether to use the precision."""

from dataclasses import dataclass, replace

from tokenpace.engine.analysis.verdict import NO_VERDICT, SUCCESS, Verdict
from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.statistics import Interval
from tokenpace.engine.core.units import format_size
from tokenpace.engine.measures.kl import SAFE_KL, WorstToken, drift_words

_CLEARLY_SMALLER = 0.95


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
    """The intervals of the mean KL, the agreement, the perplexities and their change, or None with too little text."""
    worst_tokens: list[WorstToken]
    warnings: list[Notice]
    perplexity_change_percent: float = 0.0
    """Both sides read the same tokens, so how hard a text is drops out of this figure's interval."""
    drift: str = ""
    """Where `kl_mean` lies on the scale: negligible, small, noticeable or large."""
    memory_bytes: int | None = None
    reference_memory_bytes: int | None = None
    memory_saved_bytes: int | None = None
    verdict: str = ""
    """The conclusion as one text."""
    conclusion: Verdict = NO_VERDICT
    alternative: str | None = None
    """What the user would otherwise run: the device's default precision, or else the reference."""
    alternative_kl_mean: float = 0.0
    alternative_memory_bytes: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "conclusion", self.conclusion.or_stored(self.verdict))

    @property
    def exit_status(self) -> int:
        return SUCCESS


def with_verdict(report: QualityReport) -> QualityReport:
    """Returns the report with its conclusion: use the target, or keep to the alternative."""
    alternative, interval = report.alternative or report.reference, report.ci95["kl_mean"]
    names = Palette([report.target, report.reference, alternative])
    target, reference, other = map(names.name, (report.target, report.reference, alternative))
    own, theirs = report.memory_bytes, report.alternative_memory_bytes
    drift = f"{drift_words(report.kl_mean, interval)} drift"
    evidence = [
        f"{target} shows {drift} from {reference}: {_perplexity(report)}, and the likeliest token differs "
        f"{1 - report.top1_agreement:.0%} of the time."
    ]
    if alternative != report.reference:
        evidence.append(
            f"{other}, which you would otherwise run, shows {drift_words(report.alternative_kl_mean)} drift."
        )
    if own and theirs:
        evidence.append(f"{target} needs {format_size(own)} of memory, against {format_size(theirs)} for {other}.")
    saved = theirs - own if own and theirs and own < _CLEARLY_SMALLER * theirs else 0
    is_larger = bool(own and theirs and theirs < _CLEARLY_SMALLER * own)
    gain = f", and saves {format_size(saved)} of memory" if saved else ""
    check = ("To learn whether the answers to your task stay right, evaluate both on your cases.",)
    if interval is None:
        verdict = Verdict("undecided", f"There is too little text to judge {target}.", next_steps=("Add prompts.",))
    elif report.target == alternative:
        verdict = Verdict("measured", f"{target} is its own reference, so there is nothing to choose between.")
    elif interval[1] < report.alternative_kl_mean >= SAFE_KL:
        verdict = Verdict("use", f"Use {target} rather than {other}: it drifts less{gain}.")
    elif report.kl_mean >= SAFE_KL:
        saving = f", for a saving of {format_size(saved)} of memory" if saved else ""
        verdict = Verdict("reject", f"Keep to {other}: {target} has {drift}{saving}.", next_steps=check)
    elif interval[1] >= SAFE_KL:
        verdict = Verdict("undecided", f"{target} is borderline against {other}: it has {drift}.", next_steps=check)
    elif is_larger:
        verdict = Verdict("reject", f"Keep to {other}: it needs less memory than {target}, and loses little.")
    else:
        verdict = Verdict("use", f"You can use {target} in place of {other}: it has {drift}{gain}.")
    verdict = replace(verdict, evidence=tuple(evidence))
    from_reference = report.reference_memory_bytes - own if own and report.reference_memory_bytes else None
    return replace(
        report,
        drift=drift_words(report.kl_mean),
        memory_saved_bytes=from_reference,
        conclusion=verdict,
        verdict=str(verdict),
    )


def _perplexity(report: QualityReport) -> str:
    change, interval = report.perplexity_change_percent, report.ci95["perplexity_change_percent"]
    if interval is None:
        return f"perplexity changes by {change:+.1f}% on too little text to be sure"
    low, high = interval
    if low <= 0 <= high or abs(change) < 0.05:
        return f"perplexity shows no clear change ({low:+.1f}% to {high:+.1f}%)"
    return f"perplexity {'rises' if change > 0 else 'falls'} by {abs(change):.1f}% ({low:+.1f}% to {high:+.1f}%)"
