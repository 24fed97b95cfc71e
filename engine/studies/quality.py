"""Measures what a model loses at a lower precision, by having it and a reference read the same tokens."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from tokenpace.engine.analysis.verdict import NO_VERDICT, SUCCESS, Verdict
from tokenpace.engine.backends.provider import precision_of
from tokenpace.engine.core.appearance import Palette, short_name
from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.notices import Notice, by_severity
from tokenpace.engine.core.policy import QUALITY
from tokenpace.engine.core.request import Message, TargetText
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.statistics import Interval
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.core.units import format_size
from tokenpace.engine.core.validation import Text
from tokenpace.engine.decoding.model import Lease
from tokenpace.engine.grid.gateway import Gateway, PreparedTarget, ResolvedTarget
from tokenpace.engine.grid.sending import Dialogue, send
from tokenpace.engine.measures.kl import SAFE_KL, Drift, Passage, WorstToken, drift_words, measure_drift
from tokenpace.engine.measures.memory import measure_footprint
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.studies.kind import StudyContext, StudyKind
from tokenpace.engine.studies.prompts import OwnPrompts

DEFAULT_REPLY_TOKENS = 128
_CLEARLY_SMALLER = 0.95
PROMPTS_TOGETHER = 4


def _local(text: str) -> str:
    Target.parse_local(text)
    return text


LocalTarget = Annotated[TargetText, AfterValidator(_local)]


class QualityRequest(OwnPrompts):
    """Asks how far a target drifts. With no prompts, file or conversation, the built-in texts are scored."""

    target: LocalTarget
    reference: LocalTarget | None = None
    """The target to measure against, by default the same model at the highest precision that fits."""
    conversation: tuple[Message, ...] | None = None
    system: Text | None = None
    template: Text | None = None
    tokenizer: Text | None = None
    owner: Text | None = None
    max_tokens: int = Field(default=DEFAULT_REPLY_TOKENS, ge=1, le=100_000)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = sum(source is not None for source in (self.prompts, self.file, self.conversation))
        if given > 1:
            raise ValueError("Give only one of prompts, a file and a conversation")
        if (self.system or self.template) and (self.raw or not given):
            raise ValueError("A system prompt or a template needs prompts of your own, and no raw mode")
        return self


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
    """Both models read the same tokens, so this figure's interval is paired: a text's difficulty cancels out."""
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
        their_drift = drift_words(report.alternative_kl_mean)
        evidence.append(f"{other}, which you would otherwise run, shows {their_drift} drift.")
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
    verdict = verdict.with_evidence(*evidence)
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


class Quality:
    """Scores targets against a reference, on the built-in texts or on the reference's replies to some prompts."""

    def __init__(self, job: Job, gateway: Gateway, request: QualityRequest) -> None:
        self._job, self._gateway, self._request = job, gateway, request
        if (turns := request.conversation) is not None:
            prompts = tuple(turns[: i + 1] for i, turn in enumerate(turns) if turn.role == "user")
            request = request.model_copy(update={"prompts": prompts})
        self._items, self.notices = request.read_prompts(limit=None)
        self.target = gateway.resolve(request.target)
        self.reference = gateway.resolve(request.reference) if request.reference else gateway.reference_for(self.target)

    def measure(self, targets: Sequence[ResolvedTarget]) -> list[Drift]:
        job, gateway, tokenizer = self._job, self._gateway, self._request.tokenizer
        for target in (target for target in targets if target.target.model != self.reference.target.model):
            ours, theirs = (gateway.vocabulary(job, each, tokenizer) for each in (target, self.reference))
            if ours != theirs:
                raise InputError(
                    f"{target.target.model} and {self.reference.target.model} have different vocabularies "
                    f"({len(ours):,} and {len(theirs):,} tokens), so their probabilities cannot be compared. Choose a "
                    "reference with the same tokenizer, or compare their replies instead.",
                    field="reference",
                )
        prepared = [gateway.prepare(job, target, tokenizer) for target in targets]
        self.reference = reference = gateway.prepare(job, self.reference, tokenizer)
        passages = self._replies(reference) if self._items else reference.use(job, _built_in_passages)
        total = sum(item.replies for item in self._items) or len(built_in_texts("quality"))
        drifts = measure_drift(job, reference, prepared, passages, total)
        if not any(drift.tokens or drift.error for drift in drifts):
            raise InputError("The reference wrote nothing for these prompts, so there is nothing to measure.")
        placed = (each.placed for each in (*prepared, reference) if each.placed)
        self.notices += by_severity(warning for each in placed for warning in each.warnings)
        self.notices += reference_notices(reference.target)
        return drifts

    def _replies(self, reference: PreparedTarget) -> Iterator[Passage]:
        request = self._request
        settings = Settings(temperature=0, repetition_penalty=1, max_tokens=request.max_tokens)
        fields = request.model_dump(include={"raw", "system", "template", "tokenizer"})
        for start in range(0, len(self._items), PROMPTS_TOGETHER):
            self._job.report("score", f"The reference is answering prompt {start + 1:,} of {len(self._items):,}")
            items = self._items[start : start + PROMPTS_TOGETHER]
            asked = [Dialogue(item.request(settings, **fields), item.follow_ups) for item in items]
            answered = list(send(self._job, reference, asked, QUALITY, batch_size=PROMPTS_TOGETHER))
            for number, (item, dialogue) in enumerate(zip(items, answered, strict=True), start + 1):
                if error := dialogue.error:
                    kind = InputError if isinstance(error, InputError) else ModelError
                    raise kind(f"{item.place(number).capitalize()}: {error}", error.code)
                for turn, (_, run) in enumerate(dialogue.turns):
                    name = item.place(number) + (f", turn {turn + 1}" if turn else "")
                    if run.token_ids:
                        yield Passage(name, run.prompt_token_ids, run.token_ids, run.images)


def reference_notices(reference: Target) -> list[Notice]:
    rounded = Notice(f"The reference is {reference.precision}, so its own loss is not counted.", "rounded_reference")
    return [] if precision_of(reference).exact else [rounded]


def _built_in_passages(lease: Lease) -> list[Passage]:
    tokenizer, limit = lease.model.tokenizer, lease.model.context_length
    encoded = {name: tokenizer.encode(text, True)[:limit] for name, text in built_in_texts("quality").items()}
    return [Passage(name, ids[:1], ids[1:]) for name, ids in encoded.items()]


def _run(request: QualityRequest, context: StudyContext[QualityReport], quality: Quality) -> None:
    job, gateway, target = context.job, context.gateway, quality.target
    usual = target
    with suppress(InputError, ModelError):  # a model may exist in none of the precisions that its device prefers
        usual = gateway.resolve(str(replace(Target.parse(target.exact_name), precision=AUTO)))
    is_extra = not request.reference and usual.target not in (target.target, quality.reference.target)
    drift, *extra = quality.measure([target, usual] if is_extra else [target])
    figures = drift.figures()
    alternative = next((each for each in extra if not each.error), None)
    sides = [drift.target, gateway.prepare(job, quality.reference, request.tokenizer)]
    sides += [alternative.target] if alternative else []
    sizes = [measure_footprint(job, side, context.cache) for side in sides]
    report = QualityReport(
        target=str(sides[0].target),
        reference=str(sides[1].target),
        alternative=str(sides[-1].target),
        **figures,
        alternative_kl_mean=alternative.figures()["kl_mean"] if alternative else 0.0,
        memory_bytes=sizes[0].bytes,
        reference_memory_bytes=sizes[1].bytes,
        alternative_memory_bytes=sizes[-1].bytes,
        warnings=by_severity([*quality.notices, *(notice for size in sizes for notice in size.notices)]),
    )
    context.publish(with_verdict(report))


QUALITY_STUDY = StudyKind(
    name="quality",
    request=QualityRequest,
    result=QualityReport,
    activity="a quality measurement",
    title=lambda request: short_name(request.target),
    outcome=lambda report: f"{report.drift.capitalize()} drift, perplexity {report.perplexity_change_percent:+.1f}%",
    prepare=lambda request, context: partial(_run, request, context, Quality(context.job, context.gateway, request)),
)
