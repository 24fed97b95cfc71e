"""An evaluation sends every case to every row, scores the replies, and measures what each row costs."""

import itertools
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from tokenpace.engine.analysis.baseline import AccuracyBaseline
from tokenpace.engine.analysis.significance import UNCHECKED
from tokenpace.engine.analysis.verdict import Verdict
from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import Incomplete, InputError, ModelError
from tokenpace.engine.core.notices import Notice, by_severity
from tokenpace.engine.core.policy import LOAD
from tokenpace.engine.core.units import count
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.grid.cells import Cell
from tokenpace.engine.grid.gateway import ResolvedTarget
from tokenpace.engine.grid.sending import with_own_defaults
from tokenpace.engine.measures.checks.base import ModelOutput, Score
from tokenpace.engine.measures.checks.case_set import CaseSet
from tokenpace.engine.measures.latency import measure_capacity, users_served
from tokenpace.engine.measures.memory import measure_footprint
from tokenpace.engine.serving.remote.failures import EndpointFault
from tokenpace.engine.studies.evaluate.judging import open_judge, with_doubts_about_judge
from tokenpace.engine.studies.evaluate.records import EvalReport, EvalRequest, JudgeRecord
from tokenpace.engine.studies.evaluate.rows import Drafts, RowState, for_saved_tasks, options_of, with_choice_saved
from tokenpace.engine.studies.evaluate.verdict import with_verdict
from tokenpace.engine.studies.kind import Publish, StudyContext, StudyKind, Work

log = logging.getLogger(__name__)

MAX_ROWS = 128
_SAMPLE_CASES = 100
_VOTED_ON = (("none", "auto"), ("free_text", "auto"))
_PUBLISH_EVERY_S = 1.0


class Evaluation:
    """Cases, and the rows that are tried on them. A search can add, run, drop and measure rows in any order.

    Making one reads the cases and the baseline, so that a bad one is refused before any work.
    """

    def __init__(self, context: StudyContext[Any], request: EvalRequest, publish: Publish[EvalReport]) -> None:
        self._context, self._job, self._request, self._publish = context, context.job, request, publish
        self._gateway, self._cache = context.gateway, replace(context.cache, fresh=request.fresh)
        self.cases = cases = CaseSet(request)
        self.rows: list[RowState] = []
        self._baseline = AccuracyBaseline(request.baseline, cases) if request.baseline else None
        self._judge = open_judge(self._gateway, self._job, request.judge, cases.check, context.folder.name)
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
            judge=JudgeRecord(str(self._judge.resolved.target), cases.check.argument.strip()) if self._judge else None,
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

    def add(self, target: str | ResolvedTarget, variant: str | None = None) -> RowState:
        """Adds a row, by default under the first prompt."""
        resolved = self._gateway.resolve(target) if isinstance(target, str) else target
        if self._request.ranks and resolved.target.remote:
            advice = "Choose another check."
            raise InputError(f"Ranking answers needs a model's logits, and {resolved.name} is remote. {advice}")
        if len(self.rows) == MAX_ROWS:
            raise InputError(f"Targets times prompts can be {MAX_ROWS} at most. Choose fewer.", field="targets")
        variant = next(iter(self.cases.variants)) if variant is None else variant
        self.rows.append(RowState(len(self.rows), resolved, variant, self.cases))
        return self.rows[-1]

    def add_targets(self, names: Iterable[str]) -> None:
        """Adds the rows of each target under each prompt. A model with no @ stands for its advised options."""
        drafts = Drafts(self._request, self._context)
        found = {each.target: each for name in names for each in options_of(self._gateway, name, self.notices)}
        for resolved, variant in itertools.product(found.values(), self.cases.variants):
            for target in drafts.rows_for(resolved, variant):
                self.add(target, variant)
        self.show_progress()

    def run(self, row: RowState, limit: int | None = None) -> None:
        """Asks a row's cases from where it was, up to case number `limit`. A failure stops this row and no other."""
        with self._stopping(row):
            self._report_case(row)
            for case, cell in row.runner(self._job, self._gateway, self._cache, self._request).cells(row.done, limit):
                row.add(case, cell)
                if self.cases.check.needs_judge:  # it would disturb the timing, so the cell waits, saved but unscored
                    self._context.items.put(row.item(case, cell, None))
                else:
                    self.score([row])
                self._report_case(row)
                if time.monotonic() - self._published_at > _PUBLISH_EVERY_S:
                    self.show_progress()

    def score(self, rows: Sequence[RowState]) -> None:
        """The scoring pass: gives each cell that has no score yet to the check, and stores it."""
        for row in rows:
            for case, cell in row.unscored:
                score = self._score(row, case, cell)
                row.outcomes[case.number] = UNCHECKED if score.passed is None else score.passed
                row.scores.add(case, score)
                self._context.items.put(row.item(case, cell, score))
            row.unscored.clear()

    def measure(self, row: RowState) -> None:
        """Measures a row's capacity, if users were named, and its memory with that many on its longest case."""
        if row.error or not row.done:
            return
        runner, request = row.runner(self._job, self._gateway, self._cache, self._request), self._request
        spread = itertools.islice(self.cases.under(row.variant), 0, None, self.cases.count // _SAMPLE_CASES + 1)
        samples = list(map(runner.request, spread)) if request.users or row.resolved.target.task else []
        # A seeded request shares no step. A ranking is served as a reply that is as long as the longest answer.
        ranked = (
            {"max_tokens": row.longest_reply_tokens, "ignore_eos": True}
            if request.ranks and row.resolved.source
            else {}
        )
        served = [each.model_copy(update={"settings": each.settings.replace(seed=None, **ranked)}) for each in samples]
        with self._stopping(row):
            policy = with_own_defaults(LOAD, request.settings)
            row.capacity = measure_capacity(self._job, runner.target, served, request.users, policy)
            kin = [other for other in self.rows if other.resolved.target == row.resolved.target]
            footprint = next((other.footprint for other in kin if other.footprint.bytes), None)
            tokens, users = max(other.longest_tokens for other in kin), max(request.users, default=1)
            size = (tokens, users, samples[:4])
            row.footprint = footprint or measure_footprint(self._job, runner.target, self._cache, *size)

    def drop(self, row: RowState, why: str) -> None:
        """Gives up on a row. It leaves the result complete, and is never recommended."""
        row.dropped = why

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
        report = self.conclude()
        if self._request.save and report.complete:
            report = with_choice_saved(self._request, self._gateway, report, self.rows)
        self._publish(report)
        if errors := [row.error for row in self.rows if row.error]:
            is_refusal = len(errors) == len(self.rows) and all(isinstance(error, InputError) for error in errors)
            raise errors[0] if is_refusal else Incomplete(f"{report.conclusion.headline} {errors[0]}")
        return report

    def conclude(self, leader: RowState | None = None) -> EvalReport:
        """Compares the rows with each other, the baseline and a constant answer. A search may name the `leader`."""
        self.score(self.rows)
        report, constant = self._report, self.cases.has_commonest
        if self._judge and not all(row.error for row in self.rows):
            report, constant = self._judge.tested(report, self.cases.under(self.rows[0].variant))
            for row in self.rows:
                row.error = row.error or self._judge.error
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
        report = replace(report, rows=results, complete=not any(r.error for r in results))
        column = leader.column if leader else None
        outcomes = {row.column: row.outcomes for row in scored}
        report = report.with_tests(outcomes, np.array(constant, dtype=np.int8), column)
        return with_doubts_about_judge(with_verdict(report, column))

    def show_progress(self) -> None:
        done, cells = sum(row.done for row in self.rows), len(self.rows) * self.cases.count
        verdict = Verdict("incomplete", f"No verdict yet: {done:,} of {cells:,} replies are in.")
        self._publish(self._report.concluded(verdict, rows=[row.result() for row in self.rows]))
        self._published_at = time.monotonic()

    def _score(self, row: RowState, case: Case, cell: Cell) -> Score:
        if self._judge is None:
            try:
                return self.cases.check.score(case, ModelOutput(cell.reply, cell.tool_calls, cell.cut))
            except InputError as error:
                raise _CheckFailed(str(self.cases.at(case.item.line, case.number, error))) from error
        done, cells = row.column * self.cases.count + case.number, len(self.rows) * self.cases.count
        self._job.report("judge", f"Judging reply {done + 1:,} of {cells:,}", done / cells)
        if (score := self._judge.score(case, cell)).passed is None:
            row.error = row.error or ModelError(score.reason, "judge_failed", field="judge")
        self._judge.note(row.column, case, score)
        return score

    @contextmanager
    def _stopping(self, row: RowState) -> Iterator[None]:
        try:
            yield
        except _CheckFailed:
            raise
        except (InputError, ModelError, EndpointFault) as error:
            log.info("%s could not be evaluated", row.resolved.target, exc_info=True)
            row.error = error

    def _report_case(self, row: RowState) -> None:
        if row.done < (total := self.cases.count):
            done = sum(each.done for each in self.rows) / (len(self.rows) * total)
            name = row.resolved.method.label if row.resolved.target.task else short_name(str(row.resolved.target))
            prompt = f", prompt {letter}" if (letter := self.cases.variants.get(row.variant)) else ""
            self._job.report("evaluate", f"Case {row.done + 1:,} of {total:,} on {name}{prompt}", done)


class _CheckFailed(InputError):
    """The check itself failed on a reply, which ends the whole evaluation."""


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
