"""An evaluation sends every case to every row, scores the replies, and measures what each row costs."""

import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tokenpace.engine.analysis.baseline import AccuracyBaseline
from tokenpace.engine.analysis.significance import UNCHECKED
from tokenpace.engine.analysis.verdict import Verdict
from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import Incomplete, InputError, ModelError
from tokenpace.engine.core.notices import Notice, by_severity
from tokenpace.engine.core.policy import LOAD
from tokenpace.engine.core.target import TASK_PREFIX
from tokenpace.engine.core.units import count
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.grid.cells import Cell, RowRunner
from tokenpace.engine.grid.gateway import ResolvedTarget
from tokenpace.engine.grid.sending import isolated, with_own_defaults
from tokenpace.engine.measures.checks.base import ModelOutput, Score
from tokenpace.engine.measures.checks.case_set import CaseSet, Commonest
from tokenpace.engine.measures.latency import measure_capacity, users_served
from tokenpace.engine.measures.memory import measure_footprint
from tokenpace.engine.studies.evaluate.judging import open_judge
from tokenpace.engine.studies.evaluate.records import CONTROL_REPLY, EvalReport, EvalRequest
from tokenpace.engine.studies.evaluate.rows import (
    RowState,
    for_saved_tasks,
    options_of,
    unsaved_methods,
)
from tokenpace.engine.studies.evaluate.verdict import with_verdict
from tokenpace.engine.studies.kind import Publish, StudyContext, StudyKind, Work
from tokenpace.engine.tasks.method import Method
from tokenpace.engine.tasks.task import Manifest, write_manifest

MAX_ROWS = 128
_SAMPLE_CASES = 100
_VOTED_ON = (("none", "auto"), ("free_text", "auto"))
_PUBLISH_EVERY_S = 1.0
AnyReport = TypeVar("AnyReport", bound=EvalReport)


class Evaluation:
    """Cases, and the rows that are tried on them. A search can add, run, drop and measure rows in any order.

    The constructor reads the cases and the baseline, so that bad input is refused before any work.
    """

    def __init__(self, context: StudyContext[Any], request: EvalRequest, publish: Publish[EvalReport]) -> None:
        self._context, self._job, self._request, self._publish = context, context.job, request, publish
        self._gateway, self._cache = context.gateway, replace(context.cache, fresh=request.fresh)
        self.cases = cases = CaseSet(request)
        self.rows: list[RowState] = []
        self._baseline = AccuracyBaseline(request.baseline, cases) if request.baseline else None
        self.judge = open_judge(context, request.judge, cases.check)
        self._constant_passes = cases.has_commonest
        self._published_at = 0.0
        self.notices = by_severity(cases.notes)
        if request.template:
            self._gateway.presets.template(request.template)
        if self._baseline and self._baseline.shared < cases.checked:
            shared = f"The baseline has {self._baseline.shared:,} of these {cases.checked:,} cases."
            self.notices.append(Notice(shared, "baseline_overlap", field="baseline"))
        if 0 < cases.checked < cases.count:
            unchecked = f"No answer is expected of {count(cases.count - cases.checked, 'case')}: only times count."
            self.notices.append(Notice(unchecked, "not_checked", field="expected"))
        limits = request.model_dump(include={"min_accuracy", "max_p95_s", "max_memory"}, exclude_none=True)
        machine, versions = self._gateway.provenance
        self._report = EvalReport(
            recommended=None,
            reason="",
            rows=[],
            source=cases.name,
            case_count=cases.count,
            check=cases.check.name,
            check_description=cases.check.description,
            judge=self.judge.record if self.judge else None,
            takes_votes=cases.check.needs_judge or (cases.answers.kind, request.check_name) in _VOTED_ON,
            system=request.system,
            settings=request.settings.model_dump(mode="json", exclude_defaults=True),
            tools=[tool.model_dump() for tool in request.tools],
            requirements=limits | ({"users": max(request.users)} if request.users else {}),
            commonest=cases.commonest,
            warnings=self.notices,
            machine=machine,
            versions=versions,
            created_at=datetime.now(UTC),
            id=context.folder.name,
        )

    def add(self, resolved: ResolvedTarget, variant: str) -> RowState:
        """Adds a row for a target under one of the prompts."""
        if self._request.ranks and resolved.target.remote:
            advice = "Choose another check."
            raise InputError(f"Ranking answers needs a model's logits, and {resolved.name} is remote. {advice}")
        if len(self.rows) == MAX_ROWS:
            raise InputError(f"Targets times prompts can be {MAX_ROWS} at most. Choose fewer.", field="targets")
        self.rows.append(RowState(len(self.rows), resolved, variant, self.cases))
        return self.rows[-1]

    def add_task(self, folder: Path, variant: str) -> RowState:
        """Adds a row for the unsaved task that has been written to a folder of the study."""
        return self.add(self._gateway.resolve(f"{TASK_PREFIX}{folder}@auto"), variant)

    def add_targets(self, names: Iterable[str]) -> None:
        """Adds the rows of each target under each prompt. A model with no @ stands for its advised options."""
        request, numbers = self._request, itertools.count(1)
        if request.shots and not request.examples:
            raise InputError("There are no examples to show. Give a file of them, or ask for no shots.", field="shots")
        if request.save:
            self._gateway.tasks.check_name(request.save, request.overwrite, "save")
        found = {each.target: each for name in names for each in options_of(self._gateway, name, self.notices)}
        for resolved, variant in itertools.product(found.values(), self.cases.variants):
            is_task = resolved.target.task is not None
            if is_task or not request.save:
                self.add(resolved, variant)
            if not is_task and (request.examples or request.save):
                for method in unsaved_methods(self._gateway, request, resolved, variant):
                    folder = self._context.folder / f"{method.name}-{next(numbers)}"
                    write_manifest(folder, Manifest(method=method))
                    self.add_task(folder, variant)
        self.show_progress()

    def run(self, row: RowState, limit: int | None = None) -> None:
        """Runs a row's remaining cases, up to case number `limit`. A failure stops this row and no other."""
        self._report_case(row)
        for case, cell in self._cells(row, limit):
            row.add(case, cell)
            if self.judge:  # judging would disturb the timing, so the cell is saved and scored later
                self._context.items.put(row.item(case, cell, None))
            else:
                self.score(row)
            self._report_case(row)
            self.show_progress(at_most_every_s=_PUBLISH_EVERY_S)

    def score(self, row: RowState) -> None:
        """Scores the row's unscored cells with the check, and stores them with their scores."""
        while row.unscored:
            case, cell = row.unscored[0]
            score = self._score(row, case, cell)
            row.unscored.popleft()
            row.outcomes[case.number] = UNCHECKED if score.passed is None else score.passed
            row.scores.add(case, score)
            self._context.items.put(row.item(case, cell, score))

    def test_judge(self) -> None:
        """Has the judge score a reply that answers nothing, which then is the constant answer that rows must beat."""
        if self.judge:
            passes = self.judge.try_control_reply(self.cases.under(next(iter(self.cases.variants))))
            self._constant_passes = passes
            self._report = replace(self._report, commonest=Commonest(CONTROL_REPLY, sum(passes), len(passes)))

    def measure(self, row: RowState) -> None:
        """Load-tests a row if `users` is set, and measures its memory with that many users on its longest case."""
        if row.error or not (row.done and row.runner):
            return
        target, request = row.runner.target, self._request
        spread = itertools.islice(self.cases.under(row.variant), 0, None, self.cases.count // _SAMPLE_CASES + 1)
        samples = list(map(row.runner.request, spread)) if request.users or target.target.task else []
        changes: dict[str, Any] = {"seed": None}  # a seeded request is never batched with others
        if request.ranks and target.source:  # the load test imitates a ranking with a reply of the same length
            changes |= {"max_tokens": row.longest_reply_tokens, "ignore_eos": True}
        served = [each.model_copy(update={"settings": each.settings.replace(**changes)}) for each in samples]
        with isolated(row.fail):
            policy = with_own_defaults(LOAD, request.settings)
            row.capacity = measure_capacity(self._job, target, served, request.users, policy)
            kin = [other for other in self.rows if other.resolved.target == target.target]
            known = next((other.footprint for other in kin if other.footprint.bytes), None)
            tokens, users = max(other.longest_tokens for other in kin), max(request.users, default=1)
            row.footprint = known or measure_footprint(self._job, target, self._cache, tokens, users, samples[:4])

    def run_all(self) -> EvalReport:
        """Runs one target after another, so that only one is in memory, and publishes the verdict."""
        same_model = itertools.groupby(self.rows, lambda row: row.resolved.method.model or str(row.resolved.target))
        by_target = [list(rows) for _, rows in same_model]
        try:
            for rows in by_target:
                for step, row in itertools.product((self.run, self.measure), rows):
                    step(row)
                if len(by_target) > 1:
                    self._gateway.unload(rows[0].resolved)
        finally:
            self.show_progress()
        for row in self.rows:
            self.score(row)
        if not all(row.error for row in self.rows):
            self.test_judge()
        report = self.conclude()
        if self._request.save and report.complete:
            report = self._with_leader_saved(report, self._request.save)
        self._publish(report)
        if errors := [row.error for row in self.rows if row.error]:
            is_refusal = len(errors) == len(self.rows) and all(isinstance(error, InputError) for error in errors)
            raise errors[0] if is_refusal else Incomplete(f"{report.conclusion.headline} {errors[0]}")
        return report

    def conclude(self, leader: RowState | None = None) -> EvalReport:
        """Compares the rows with each other, the baseline and a constant answer. A search may name the `leader`."""
        if self.judge and self.judge.error:
            for row in self.rows:
                row.fail(self.judge.error)
        results = [row.result() for row in self.rows]
        scored = [row for row in self.rows if results[row.column].total and not (row.error or row.dropped)]
        for row in scored:
            result = results[row.column]
            name = (result.target, row.variant, result.method)
            change = self._baseline.change(name, row.outcomes) if self._baseline else None
            results[row.column] = replace(result, baseline=change, flips=row.flips(scored))
        if limit := self._request.max_p95_s:
            results = [
                replace(r, users_held=users_served(r.capacity, r.p95_s, limit)) if r.capacity else r for r in results
            ]
        judge, column = self.judge.record if self.judge else None, leader.column if leader else None
        report = replace(self._report, rows=results, judge=judge, complete=not any(row.error for row in self.rows))
        outcomes, constant = {row.column: row.outcomes for row in scored}, np.array(self._constant_passes, np.int8)
        return with_verdict(report.with_tests(outcomes, constant, column), column)

    def save(self, report: AnyReport, row: RowState, name: str, method: Method, accuracy: float | None) -> AnyReport:
        """Saves a row as a task with this method, and returns the report with that task in it."""
        tasks, rows = self._gateway.tasks, list(report.rows)
        manifest = Manifest(method=method, accuracy=accuracy, cases=rows[row.column].total)
        target = tasks.save(name, manifest, tasks.get(row.resolved.target.model), self._request.overwrite).target
        rows[row.column] = replace(rows[row.column], task=target)
        return replace(report, rows=rows, task=target, recommended=report.recommended and target)

    def show_progress(self, at_most_every_s: float = 0.0) -> None:
        """Publishes the rows as they stand."""
        if time.monotonic() - self._published_at >= at_most_every_s:
            done, cells = sum(row.done for row in self.rows), len(self.rows) * self.cases.count
            verdict = Verdict("incomplete", f"No verdict yet: {done:,} of {cells:,} replies are in.")
            self._publish(self._report.concluded(verdict, rows=[row.result() for row in self.rows]))
            self._published_at = time.monotonic()

    def _cells(self, row: RowState, limit: int | None) -> Iterator[tuple[Case, Cell]]:
        """Yields a row's next cells. The first call downloads and converts its target, if need be."""
        request, cases = self._request, self.cases
        with isolated(row.fail):
            if row.runner is None:
                row.resolved = self._gateway.prepare(self._job, row.resolved, request.tokenizer, request.settings.draft)
                row.runner = RowRunner(
                    self._job,
                    row.resolved,
                    cases,
                    row.variant,
                    self._cache,
                    choices=cases.choices if request.ranks else None,
                    shared_start=cases.shared_start.get(row.variant, ""),
                    longest=cases.longest[row.variant],
                    prefix_cache=request.prefix_cache,
                )
            yield from row.runner.cells(row.done, limit)

    def _score(self, row: RowState, case: Case, cell: Cell) -> Score:
        if self.judge is None:
            try:
                return self.cases.check.score(case, ModelOutput(cell.reply, cell.tool_calls, cell.cut))
            except InputError as error:  # the check itself is at fault, which ends the whole evaluation
                raise self.cases.at(case.item.line, case.number, error) from error
        done, cells = row.column * self.cases.count + case.number, len(self.rows) * self.cases.count
        self._job.report("judge", f"Judging reply {done + 1:,} of {cells:,}", done / cells)
        score = self.judge.score(case, cell)
        if score.passed is None:
            row.fail(ModelError(score.reason, "judge_failed", field="judge"))
        self.judge.keep_sample(row.column, case, score)
        return score

    def _with_leader_saved(self, report: EvalReport, name: str) -> EvalReport:
        verdict = report.conclusion
        if report.leader is None or verdict.outcome == "measured":
            why = "No task was saved, since no row is known to do the task."
            return report.concluded(verdict.with_evidence(why), missed=report.missed or [why])
        row = self.rows[report.leader]
        report = self.save(report, row, name, row.calibrated(), report.rows[row.column].accuracy)
        return report.concluded(verdict.with_evidence(f"{report.row_names()[row.column]} was saved as {report.task}."))

    def _report_case(self, row: RowState) -> None:
        if row.done < (total := self.cases.count):
            done = sum(each.done for each in self.rows) / (len(self.rows) * total)
            name = row.resolved.method.label if row.resolved.target.task else short_name(str(row.resolved.target))
            prompt = f", prompt {letter}" if (letter := self.cases.variants.get(row.variant)) else ""
            self._job.report("evaluate", f"Case {row.done + 1:,} of {total:,} on {name}{prompt}", done)


def _prepare(request: EvalRequest, context: StudyContext[EvalReport]) -> Work:
    request, notices = for_saved_tasks(request, context.gateway)
    evaluation = Evaluation(context, request, context.publish)
    evaluation.notices += notices
    evaluation.add_targets(request.targets)
    return evaluation.run_all


def _title(request: EvalRequest) -> str:
    source = request.file.name if request.file else "Built-in tasks" if request.built_in else "Typed cases"
    return f"{source} on {', '.join(map(short_name, request.targets))}"


EVALUATE_STUDY = StudyKind(
    name="evaluate",
    request=EvalRequest,
    result=EvalReport,
    activity="an evaluation",
    title=_title,
    outcome=lambda report: report.conclusion.headline,
    prepare=_prepare,
    timed=True,
)
