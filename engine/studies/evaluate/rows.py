"""The rows of an evaluation: what each adds up while it runs, and which rows a request stands for."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenpace.engine.analysis.baseline import shown_prompt
from tokenpace.engine.analysis.significance import UNCHECKED, Outcomes, discordant
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.notices import WITH_CODES, Notice, by_severity
from tokenpace.engine.core.statistics import percentile
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import count
from tokenpace.engine.datasets.answers import survey_answers
from tokenpace.engine.datasets.cases import Case, CaseReader
from tokenpace.engine.datasets.splits import duplicate_key
from tokenpace.engine.grid.cells import Cell, RowRunner
from tokenpace.engine.grid.gateway import Gateway, ResolvedTarget
from tokenpace.engine.history.study_items import StudyItem
from tokenpace.engine.measures.checks.base import Score
from tokenpace.engine.measures.checks.case_set import CaseSet
from tokenpace.engine.measures.checks.summary import ScoreTally
from tokenpace.engine.measures.latency import Capacity
from tokenpace.engine.measures.memory import Footprint
from tokenpace.engine.studies.evaluate.records import FAILED, PASSED, EvalRequest, EvalRow, Flips
from tokenpace.engine.tasks.confidence import calibrate, log_odds
from tokenpace.engine.tasks.method import Method
from tokenpace.engine.tasks.training_set import TrainingSet, input_text, plain_cases

MAX_NOTICES = 5


class RowState:
    """A row while it runs. Its cells are reduced to a few numbers each, so memory hardly grows with the cases."""

    def __init__(self, column: int, resolved: ResolvedTarget, variant: str, cases: CaseSet) -> None:
        self.column, self.resolved, self.variant, self._cases = column, resolved, variant, cases
        self.runner: RowRunner | None = None
        self.outcomes: Outcomes = np.full(cases.count, UNCHECKED, dtype=np.int8)
        self.confidences = np.full(cases.count, np.nan)
        self.scores = ScoreTally(cases)
        self.unscored: deque[tuple[Case, Cell]] = deque()
        self.capacity: list[Capacity] = []
        self.footprint = Footprint(None)
        self.error: TokenpaceError | None = None
        self.dropped: str | None = None
        """Why a search gave up on this row. Unlike an error, this does not make the result incomplete."""
        self.done = self.longest_tokens = self.longest_reply_tokens = 0
        self._times = np.full((cases.count, 2), np.nan)  # to the first token, and to the last
        self._trusted = np.zeros(cases.count, dtype=bool)
        self._counts: Counter[str] = Counter()
        self._notices: list[Notice] = []

    def fail(self, error: TokenpaceError) -> None:
        self.error = self.error or error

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
        trusted = timed & self._trusted
        firsts, lasts = self._times[trusted if trusted.any() else timed].T
        notices = [*self._notices, *self.footprint.notices]
        if counts["cut"]:
            notices.append(Notice(f"In {count(counts['cut'], 'case')}, the reply was cut at the length limit.", "cut"))
        if counts["busy"] * 20 > done:  # that is enough to move the 95th percentile
            busy = f"The machine was busy during {count(counts['busy'], 'case')}, so these times are high."
            notices.append(Notice(busy, "busy_machine"))
        row = EvalRow(
            target=(method.model or method.label) if is_unsaved else str(target),
            variant=self.variant,
            variant_name=self._cases.variants.get(self.variant, ""),
            method=method.name,
            method_label=method.label if is_unsaved else "",
            task=None if target.task is None else str(target),
            done=done,
            confusion=scores.confusion,
            fields=scores.fields,
            field_f1=scores.field_f1,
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
        return row.scored(self.outcomes)

    def calibrated(self, method: Method | None = None, among: Any = True) -> Method:
        """Calibrates `method`, by default the row's own, on the outcomes of the cases in the mask `among`."""
        method, scored = method or self.resolved.method, (self.outcomes != UNCHECKED) & among
        if method.calibration or not scored.any():
            return method
        calibration = calibrate(_log_odds(self.confidences[scored]), (self.outcomes[scored] == 1).tolist())
        return method.model_copy(update={"calibration": calibration})

    def calibrated_confidences(self) -> np.ndarray:
        """Returns the confidence that the saved task would have given each of the row's answers."""
        calibration = self.calibrated().calibration
        if self.resolved.method.calibration or not calibration:
            return self.confidences
        return np.array([calibration.confidence(score) for score in _log_odds(self.confidences)])


def _log_odds(confidences: np.ndarray) -> list[float]:
    return [0.0 if np.isnan(each) else log_odds(each) for each in confidences]


def options_of(gateway: Gateway, name: str, notices: list[Notice]) -> list[ResolvedTarget]:
    """Returns the targets that a name stands for, and adds to `notices` what is left out or must be converted."""
    usual = gateway.resolve(name)
    if "@" in name or not usual.source:
        return [usual]
    available = [each for each in gateway.expand(name) if each.option and not each.option.unavailable]
    options = [each for each in available if not each.problem]
    notices += [Notice(f"{e.target} was left out: {e.problem}.", "left_out") for e in available if e.problem]
    if new := sum(not gateway.is_stored(each) for each in options):
        stands_for = f"{usual.target.model} stands for {count(len(options), 'option')}"
        advice = "To run only the usual one, end its name with @auto."
        message = f"{stands_for}, with {new} to download or convert first. {advice}"
        notices.append(Notice(message, "several_options", field="targets", severity="info"))
    return options


def for_saved_tasks(request: EvalRequest, gateway: Gateway) -> tuple[EvalRequest, list[Notice]]:
    """Leaves out the cases that any target task was trained on, and uses a task's prompt template if it is needed."""
    methods = {name: gateway.tasks.get(name).method for name in request.targets if Target.parse(name).task is not None}
    request = request.with_prompts_of(methods.values())
    seen = {key for method in methods.values() for key in method.seen}
    if not seen or gateway.owner is not None:  # a visitor must not find out which texts a task learnt from
        return request, []
    reader = CaseReader(request.model_copy(update={"only": None}))
    cases = (c for c in reader.under(next(iter(reader.variants))) if c.number in (request.only or [c.number]))
    is_new = {case.number: duplicate_key(input_text(case)) not in seen for case in cases}
    only = tuple(number for number, new in is_new.items() if new)
    if len(only) == len(is_new):
        return request, []
    names = " or ".join(name for name, method in methods.items() if method.seen)
    if not only:
        raise InputError(f"{names} learnt from every one of these cases, so a score would mean nothing. Use new ones.")
    left_out = f"Left out {count(len(is_new) - len(only), 'case')} that {names} learnt from."
    return request.model_copy(update={"only": only}), [Notice(left_out, "seen_cases")]


def unsaved_methods(gateway: Gateway, request: EvalRequest, resolved: ResolvedTarget, variant: str) -> list[Method]:
    """Returns the methods that a model is tried with when an evaluation has examples, or saves its choice."""
    cases = shown = plain_cases(CaseReader(request), variant)
    if request.examples:
        source = request.model_copy(update={"file": request.examples, "cases": None, "only": None})
        shown = [case for case in plain_cases(CaseReader(source), variant) if case.expected is not None]
        if not shown:
            raise InputError(f"No case of {request.examples.name} has an expected answer.", field="examples")
    answers = survey_answers([*shown, *cases] if request.examples else cases, request.choices)
    if request.ranks and not answers.labels:
        raise InputError("A task can rank only labels that all cases share. Choose another check.", field="check")
    training, model = TrainingSet(request, variant, shown, answers), model_fields(gateway, resolved)
    methods = []
    if request.save:  # the bare prompt runs as a task too, so the saved task gives the very replies that were scored
        labels = answers.labels if request.ranks else ()
        methods.append(training.as_given(*model).model_copy(update={"labels": labels}))
    if request.examples:
        methods += [training.method(name, *model, request.shots) for name in ("examples", "nearest")]
    return methods


def model_fields(gateway: Gateway, resolved: ResolvedTarget) -> tuple[str, str | None]:
    """Returns the model name and revision to store in a task. They do not depend on the working folder or presets."""
    if resolved.source is None:
        return str(resolved.target), None
    named, by_id = map(gateway.presets.model, (Target.parse(resolved.name).model, resolved.target.model))
    is_same = (named.template, named.tokenizer) == (by_id.template, by_id.tokenizer)
    return str(resolved.target) if is_same else resolved.exact_name, resolved.source.revision
