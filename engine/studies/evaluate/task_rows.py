"""The rows of an evaluation that are tasks: saved ones, those with examples, and the one that is to be saved."""

import itertools
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tokenpace.engine.analysis.significance import UNCHECKED
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.target import TASK_PREFIX, Target
from tokenpace.engine.core.units import count
from tokenpace.engine.datasets.answers import survey_answers
from tokenpace.engine.datasets.cases import CaseReader
from tokenpace.engine.datasets.splits import duplicate_key
from tokenpace.engine.grid.gateway import Gateway, ResolvedTarget
from tokenpace.engine.studies.evaluate.results import EvalReport
from tokenpace.engine.studies.evaluate.rows import RowState
from tokenpace.engine.studies.evaluate.spec import EvalRequest
from tokenpace.engine.studies.kind import StudyContext
from tokenpace.engine.tasks.confidence import calibrate, log_odds
from tokenpace.engine.tasks.method import Method
from tokenpace.engine.tasks.task import Manifest, write_manifest
from tokenpace.engine.tasks.training_set import TrainingSet, input_text, plain_cases

AnyReport = TypeVar("AnyReport", bound=EvalReport)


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
