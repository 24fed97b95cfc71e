"""The rows of an evaluation: which a name stands for, and what each has added up while it runs."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tokenpace.engine.analysis.baseline import shown_prompt
from tokenpace.engine.analysis.significance import UNCHECKED, Outcomes, discordant, wilson
from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.notices import WITH_CODES, Notice, by_severity
from tokenpace.engine.core.statistics import percentile
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.units import count
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.grid.cache import Cache
from tokenpace.engine.grid.cells import Cell, RowRunner
from tokenpace.engine.grid.gateway import Gateway, ResolvedTarget
from tokenpace.engine.history.study_items import StudyItem
from tokenpace.engine.measures.checks.base import Score
from tokenpace.engine.measures.checks.case_set import CaseSet
from tokenpace.engine.measures.checks.summary import ScoreTally
from tokenpace.engine.measures.latency import Capacity
from tokenpace.engine.measures.memory import Footprint
from tokenpace.engine.studies.evaluate.results import FAILED, PASSED, EvalRow, Flips
from tokenpace.engine.studies.evaluate.spec import EvalRequest

MAX_NOTICES = 5


class RowState:
    """A row while it runs. Its cells are reduced to a few numbers each, so memory hardly grows with the cases."""

    def __init__(self, column: int, resolved: ResolvedTarget, variant: str, cases: CaseSet) -> None:
        self.column, self.resolved, self.variant, self._cases = column, resolved, variant, cases
        self._runner: RowRunner | None = None
        self.outcomes: Outcomes = np.full(cases.count, UNCHECKED, dtype=np.int8)
        self.confidences = np.full(cases.count, np.nan)
        self.scores = ScoreTally(cases)
        self.unscored: list[tuple[Case, Cell]] = []
        self.capacity: list[Capacity] = []
        self.footprint = Footprint(None)
        self.error: TokenpaceError | None = None
        self.dropped: str | None = None
        self.done = self.longest_tokens = self.longest_reply_tokens = 0
        self._times = np.full((cases.count, 2), np.nan)  # to the first token, and to the last
        self._trusted = np.zeros(cases.count, dtype=bool)
        self._counts: Counter[str] = Counter()
        self._notices: list[Notice] = []

    def add(self, case: Case, cell: Cell) -> None:
        self.done += 1
        self.unscored.append((case, cell))
        self._times[case.number], self.confidences[case.number] = (cell.ttft_s, cell.total_s), cell.confidence
        self._trusted[case.number] = not (cell.cold or (cell.busy and cell.reused))
        self._counts.update(reused=int(cell.reused), cut=int(cell.cut), busy=int(cell.busy))
        self._counts.update(prompt_tokens=cell.prompt_tokens, cached_tokens=cell.cached_tokens)
        self.longest_tokens = max(self.longest_tokens, cell.prompt_tokens + cell.completion_tokens)
        self.longest_reply_tokens = max(self.longest_reply_tokens, cell.completion_tokens)
        self._notices = by_severity([*self._notices, *cell.warnings])[:MAX_NOTICES]

    def runner(self, job: Job, gateway: Gateway, cache: Cache, request: EvalRequest) -> RowRunner:
        """Returns what gets this row's cells. The first call downloads and converts the target, if need be."""
        if self._runner is None:
            self.resolved = gateway.prepare(job, self.resolved, request.tokenizer, request.settings.draft)
            self._runner = RowRunner(
                job,
                self.resolved,
                self._cases,
                self.variant,
                cache,
                choices=self._cases.choices if request.ranks else None,
                shared_start=self._cases.shared_start.get(self.variant, ""),
                longest=self._cases.longest[self.variant],
                prefix_cache=request.prefix_cache,
            )
        return self._runner

    def item(self, case: Case, cell: Cell, score: Score | None) -> StudyItem:
        """Returns a cell as it is stored, with its score if it has one yet."""
        content = cell.model_dump(context=WITH_CODES) | {"key": case.key, "id": case.id, "expected": case.expected}
        content |= {"text": case.text, "prompt": shown_prompt(case), "passed": None}
        if score:
            content |= {name: getattr(score, name) for name in ("passed", "answer", "failure", "reason")}
        mark = {True: PASSED, False: FAILED, None: ""}[score.passed if score else None]
        return StudyItem(case.number, self.column, content, cell.key, mark)

    def flips(self, rows: Sequence["RowState"]) -> Flips | None:
        """Compares this row with the one among `rows` that has its model and prompt at the highest precision."""
        same = (self.resolved.target.model, self.variant)
        kin = [each for each in rows if each.resolved.source and (each.resolved.target.model, each.variant) == same]
        reference = max(kin, key=lambda each: each.resolved.target.fidelity) if self in kin else self
        _, gained, lost = discordant(self.outcomes, reference.outcomes)
        return None if reference is self else Flips(str(reference.resolved.target), lost, gained)

    def result(self) -> EvalRow:
        scores, counts, done = self.scores.summary(), self._counts, self.done
        target, method = self.resolved.target, self.resolved.method
        is_unsaved = self.resolved.is_unsaved_task
        timed = ~np.isnan(self._times).any(axis=1)
        firsts, lasts = self._times[trusted if (trusted := timed & self._trusted).any() else timed].T
        notices = [*self._notices, *self.footprint.notices]
        if counts["cut"]:
            notices.append(Notice(f"In {count(counts['cut'], 'case')}, the reply was cut at the length limit.", "cut"))
        if counts["busy"] * 20 > done:  # that is enough to move the 95th percentile
            busy = f"The machine was busy during {count(counts['busy'], 'case')}, so these times are high."
            notices.append(Notice(busy, "busy_machine"))
        return EvalRow(
            target=(method.model or method.label) if is_unsaved else str(target),
            variant=self.variant,
            variant_name=self._cases.variants.get(self.variant, ""),
            method=method.name,
            method_label=method.label if is_unsaved else "",
            task=None if target.task is None else str(target),
            done=done,
            **{name: getattr(scores, name) for name in ("passed", "total", "confusion", "fields", "field_f1")},
            accuracy=scores.passed / scores.total if scores.total else None,
            ci95=wilson(scores.passed, scores.total) if scores.total else None,
            diagnosis=scores.diagnosis,
            p50_s=percentile(lasts, 50),
            p95_s=percentile(lasts, 95),
            ttft_p50_s=percentile(firsts, 50),
            ttft_p95_s=percentile(firsts, 95),
            process_memory_bytes=self.footprint.bytes,
            prompt_tokens=counts["prompt_tokens"] / done if done else None,
            cached_tokens=counts["cached_tokens"] / done if done else None,
            reused=counts["reused"],
            capacity=self.capacity,
            error=str(self.error) if self.error else None,
            errors=int(self.error is not None),
            dropped=self.dropped,
            warnings=by_severity(notices),
        )


def options_of(gateway: Gateway, name: str, notices: list[Notice]) -> list[ResolvedTarget]:
    """Returns the targets that a name stands for, and adds to `notices` what is left out or must be converted."""
    usual = gateway.resolve(name)
    if "@" in name or not usual.source:
        return [usual]
    options = []
    for each in gateway.expand(name):
        if each.option and each.option.problem is None:
            options.append(each)
        elif each.option and not each.option.unavailable:
            notices.append(Notice(f"{each.target} was left out: {each.option.problem}.", "left_out"))
    if new := sum(not gateway.is_stored(each) for each in options):
        stands_for = f"{usual.target.model} stands for {count(len(options), 'option')}"
        advice = "To run only the usual one, end its name with @auto."
        message = f"{stands_for}, with {new} to download or convert first. {advice}"
        notices.append(Notice(message, "several_options", field="targets", severity="info"))
    return options
