"""A quality measurement has a reference and some targets read the same tokens. A resumed one begins again."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tokenpace.engine.backends.files import precision_of
from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.notices import Notice, by_severity
from tokenpace.engine.core.policy import QUALITY
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.decoding.model import Lease
from tokenpace.engine.grid.gateway import Gateway, PreparedTarget, ResolvedTarget
from tokenpace.engine.grid.sending import Dialogue, send
from tokenpace.engine.measures.kl import Drift, Passage, measure_drift
from tokenpace.engine.measures.memory import measure_footprint
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.studies.bench.workloads import read_prompts
from tokenpace.engine.studies.kind import StudyContext, StudyKind
from tokenpace.engine.studies.quality.results import QualityReport, with_verdict
from tokenpace.engine.studies.quality.spec import QualityRequest

PROMPTS_TOGETHER = 4


class Quality:
    """Scores targets against a reference, on the built-in texts or on the reference's replies to some prompts."""

    def __init__(self, job: Job, gateway: Gateway, request: QualityRequest) -> None:
        self._job, self._gateway, self._request = job, gateway, request
        prompts, turns = request.prompts, request.conversation
        if turns is not None:
            prompts = tuple(turns[: i + 1] for i, turn in enumerate(turns) if turn.role == "user")
        own = prompts is not None or request.file is not None
        self._items, self.notices = read_prompts(prompts, request.file, request.column, limit=None) if own else ([], [])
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
        self.notices += [
            *by_severity(w for each in placed for w in each.warnings),
            *reference_notices(reference.target),
        ]
        return drifts

    def _replies(self, reference: PreparedTarget) -> Iterator[Passage]:
        request = self._request
        settings = Settings(temperature=0, repetition_penalty=1, max_tokens=request.max_tokens)
        fields = request.model_dump(include={"raw", "system", "template", "tokenizer"})

        def ask(item: Item) -> Dialogue:
            return Dialogue(item.request(settings, **fields), item.follow_ups)

        for start in range(0, len(self._items), PROMPTS_TOGETHER):
            self._job.report("score", f"The reference is answering prompt {start + 1:,} of {len(self._items):,}")
            items = self._items[start : start + PROMPTS_TOGETHER]
            answered = list(send(self._job, reference, map(ask, items), QUALITY, batch_size=PROMPTS_TOGETHER))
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
