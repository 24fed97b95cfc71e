"""The rows of an evaluation: what each adds up while it runs, and the unsaved tasks that some of them stand for."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tokenpace.engine.analysis.baseline import shown_prompt
from tokenpace.engine.analysis.significance import UNCHECKED, Outcomes, discordant, wilson
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.notices import WITH_CODES, Notice, by_severity
from tokenpace.engine.core.statistics import percentile
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import TASK_PREFIX, Target
from tokenpace.engine.core.units import count
from tokenpace.engine.datasets.answers import survey_answers
from tokenpace.engine.datasets.cases import Case, CaseReader
from tokenpace.engine.datasets.splits import duplicate_key
from tokenpace.engine.grid.cache import Cache
from tokenpace.engine.grid.cells import Cell, RowRunner
from tokenpace.engine.grid.gateway import Gateway, ResolvedTarget
from tokenpace.engine.history.study_items import StudyItem
from tokenpace.engine.measures.checks.base import Score
from tokenpace.engine.measures.checks.case_set import CaseSet
from tokenpace.engine.measures.checks.summary import ScoreTally
from tokenpace.engine.measures.latency import Capacity
from tokenpace.engine.measures.memory import Footprint
from tokenpace.engine.studies.evaluate.records import FAILED, PASSED, EvalReport, EvalRequest, EvalRow, Flips
from tokenpace.engine.studies.kind import StudyContext
from tokenpace.engine.tasks.confidence import calibrate, log_odds
from tokenpace.engine.tasks.method import Method
from tokenpace.engine.tasks.task import Manifest, write_manifest
from tokenpace.engine.tasks.training_set import TrainingSet, input_text, plain_cases

MAX_NOTICES = 5
AnyReport = TypeVar("AnyReport", bound=EvalReport)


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
        scores, counts, done = self.scores, self._counts, self.done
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


def for_saved_tasks(request: EvalRequest, gateway: Gateway) -> tuple[EvalRequest, list[Notice]]:
    """Leaves out the cases that a task among the targets learnt from, and takes over a prompt that it needs."""
    methods = {name: gateway.tasks.get(name).method for name in request.targets if Target.parse(name).task is not None}
    request = request.with_prompts_of(methods.values())
    seen = {key for method in methods.values() for key in method.seen}
    if not seen or gateway.owner is not None:  # a visitor must not find out which texts a task learnt from
        return request, []
    reader = CaseReader(request.model_copy(update={"only": None}))
    cases = reader.under(next(iter(reader.variants)))
    is_new = {
        c.number: duplicate_key(input_text(c)) not in seen for c in cases if c.number in (request.only or [c.number])
    }
    if all(is_new.values()):
        return request, []
    names = " or ".join(name for name, method in methods.items() if method.seen)
    if not (only := tuple(number for number, new in is_new.items() if new)):
        raise InputError(f"{names} learnt from every one of these cases, so a score would mean nothing. Use new ones.")
    left_out = f"Left out {count(len(is_new) - len(only), 'case')} that {names} learnt from."
    return request.model_copy(update={"only": only}), [Notice(left_out, "seen_cases")]


class Drafts:
    """Makes the unsaved tasks that stand for a target in an evaluation that has examples, or saves its choice."""

    def __init__(self, request: EvalRequest, context: StudyContext[Any]) -> None:
        self._request, self._context, self._numbers = request, context, itertools.count(1)
        if request.shots and not request.examples:
            raise InputError("`shots` counts examples. Give a file of them, or leave it out.", field="shots")
        if request.save:
            context.gateway.tasks.check_name(request.save, request.overwrite, "save")

    def rows_for(self, resolved: ResolvedTarget, variant: str) -> list[ResolvedTarget | str]:
        request = self._request
        if resolved.target.task is not None or not (request.examples or request.save):
            return [resolved]
        cases = shown = plain_cases(CaseReader(request), variant)
        if request.examples:
            source = request.model_copy(update={"file": request.examples, "cases": None, "only": None})
            shown = [case for case in plain_cases(CaseReader(source), variant) if case.expected is not None]
            if not shown:
                raise InputError(f"No case of {request.examples.name} has an expected answer.", field="examples")
        answers = survey_answers([*shown, *cases] if request.examples else cases, request.choices)
        if request.ranks and not answers.labels:
            raise InputError("A task can rank only labels that all cases share. Choose another check.", field="check")
        training, model = TrainingSet(request, variant, shown, answers), model_fields(self._context.gateway, resolved)
        # A row that may be saved runs as a task already, so the saved task gives the very replies that were scored.
        given = training.as_given(*model).model_copy(update={"labels": answers.labels * request.ranks})
        rows: list[ResolvedTarget | str] = [self._written(given) if request.save else resolved]
        if request.examples:
            rows += [self._written(training.method(name, *model, request.shots)) for name in ("examples", "nearest")]
        return rows

    def _written(self, method: Method) -> str:
        write_manifest(folder := self._context.folder / f"{method.name}-{next(self._numbers)}", Manifest(method=method))
        return f"{TASK_PREFIX}{folder}@auto"


def model_fields(gateway: Gateway, resolved: ResolvedTarget) -> tuple[str, str | None]:
    """Returns the name and the revision by which a task keeps a model, which hold in any folder and on any machine."""
    if resolved.source is None:
        return str(resolved.target), None
    named, by_id = (
        gateway.presets.model(model) for model in (Target.parse(resolved.name).model, resolved.target.model)
    )
    is_same = (named.template, named.tokenizer) == (by_id.template, by_id.tokenizer)
    return str(resolved.target) if is_same else resolved.exact_name, resolved.source.revision


def calibrated(row: RowState, method: Method | None = None, among: Any = True) -> Method:
    """Returns the row's method, or another that answered the cases `among`, with its confidence calibrated on them."""
    method, scored = method or row.resolved.method, (row.outcomes != UNCHECKED) & among
    if method.calibration or not scored.any():
        return method
    scores = [0.0 if np.isnan(raw) else log_odds(raw) for raw in row.confidences[scored]]
    return method.model_copy(update={"calibration": calibrate(scores, (row.outcomes[scored] == 1).tolist())})


def save_row(
    gateway: Gateway, report: AnyReport, row: RowState, method: Method, name: str, overwrite: bool, accuracy: Any
) -> AnyReport:
    """Saves a row as a task, and returns the report with that task in it."""
    rows, draft = list(report.rows), gateway.tasks.get(row.resolved.target.model)
    manifest = Manifest(method=method, accuracy=accuracy, cases=rows[row.column].total)
    target = gateway.tasks.save(name, manifest, draft, overwrite).target
    rows[row.column] = replace(rows[row.column], task=target)
    return replace(report, rows=rows, task=target, recommended=report.recommended and target)


def with_choice_saved(request: EvalRequest, gateway: Gateway, report: EvalReport, rows: list[RowState]) -> EvalReport:
    """Saves the row that leads, unless no row does the task."""
    verdict = report.conclusion
    if report.leader is None or verdict.outcome == "measured":
        why = "No task was saved, since no row is known to do the task."
        return report.concluded(replace(verdict, evidence=(*verdict.evidence, why)), missed=report.missed or [why])
    row, name = rows[report.leader], str(request.save)
    report = save_row(gateway, report, row, calibrated(row), name, request.overwrite, report.rows[row.column].accuracy)
    saved = f"{report.row_names()[row.column]} was saved as {report.task}."
    return report.concluded(replace(verdict, evidence=(*verdict.evidence, saved)))
