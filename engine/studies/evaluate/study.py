"""An evaluation sends every case to every row, scores the replies, and measures what each row costs."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from tokenpace.engine.analysis.baseline import AccuracyBaseline, shown_prompt
from tokenpace.engine.analysis.significance import UNCHECKED, Outcomes, discordant, wilson
from tokenpace.engine.analysis.verdict import Verdict
from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import Incomplete, InputError, ModelError, TokenpaceError
from tokenpace.engine.core.notices import WITH_CODES, Notice, by_severity
from tokenpace.engine.core.policy import LOAD
from tokenpace.engine.core.statistics import percentile
from tokenpace.engine.core.units import count
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.grid.cells import Cell, RowRunner
from tokenpace.engine.grid.gateway import ResolvedTarget
from tokenpace.engine.grid.sending import with_own_defaults
from tokenpace.engine.history.study_items import StudyItem
from tokenpace.engine.measures.checks.base import Reply, Score
from tokenpace.engine.measures.checks.case_set import CaseSet, Commonest
from tokenpace.engine.measures.checks.summary import ScoreTally
from tokenpace.engine.measures.latency import Capacity, measure_capacity, users_served
from tokenpace.engine.measures.memory import Footprint, measure_footprint
from tokenpace.engine.serving.remote.failures import EndpointFault
from tokenpace.engine.studies.evaluate.judging import CONTROL_REPLY, open_judge, with_doubts_about_judge
from tokenpace.engine.studies.evaluate.results import FAILED, PASSED, EvalReport, EvalRow, Flips, JudgeRecord
from tokenpace.engine.studies.evaluate.spec import EvalRequest
from tokenpace.engine.studies.evaluate.task_rows import Drafts, for_saved_tasks, with_choice_saved
from tokenpace.engine.studies.evaluate.verdict import with_verdict
from tokenpace.engine.studies.kind import Publish, StudyContext, StudyKind, Work

log = logging.getLogger(__name__)

MAX_ROWS = 128
MAX_NOTICES = 5
_SAMPLE_CASES = 100
_VOTED_ON = (("none", "auto"), ("free_text", "auto"))
_PUBLISH_EVERY_S = 1.0


class Row:
    """A row while it runs. Its cells are reduced to a few numbers each, so memory hardly grows with the cases."""

    def __init__(self, column: int, resolved: ResolvedTarget, variant: str, cases: CaseSet) -> None:
        self.column, self.resolved, self.variant, self._cases = column, resolved, variant, cases
        self.runner: RowRunner | None = None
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

    def result(self) -> EvalRow:
        scores, counts, done = self.scores.summary(), self._counts, self.done
        target, method = self.resolved.target, self.resolved.method
        is_draft = self.resolved.is_draft
        timed = ~np.isnan(self._times).any(axis=1)
        firsts, lasts = self._times[trusted if (trusted := timed & self._trusted).any() else timed].T
        notices = [*self._notices, *self.footprint.notices]
        if counts["cut"]:
            notices.append(Notice(f"In {count(counts['cut'], 'case')}, the reply was cut at the length limit.", "cut"))
        if counts["busy"] * 20 > done:  # that is enough to move the 95th percentile
            busy = f"The machine was busy during {count(counts['busy'], 'case')}, so these times are high."
            notices.append(Notice(busy, "busy_machine"))
        return EvalRow(
            target=(method.model or method.label) if is_draft else str(target),
            variant=self.variant,
            variant_name=self._cases.variants.get(self.variant, ""),
            method=method.name,
            method_label=method.label if is_draft else "",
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


class Evaluation:
    """Cases, and the rows that are tried on them. A search can add, run, drop and measure rows in any order.

    Making one reads the cases and the baseline, so that a bad one is refused before any work.
    """

    def __init__(self, context: StudyContext[Any], request: EvalRequest, publish: Publish[EvalReport]) -> None:
        self._context, self._job, self._request, self._publish = context, context.job, request, publish
        self._gateway, self._cache = context.gateway, replace(context.cache, fresh=request.fresh)
        self.cases = cases = CaseSet(request)
        self.rows: list[Row] = []
        self._baseline = AccuracyBaseline(request.baseline, cases) if request.baseline else None
        self._judge = open_judge(self._gateway, self._job, request.judge, cases.check, context.folder.name)
        self._constant: Outcomes = np.array(cases.has_commonest, dtype=np.int8)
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

    def add(self, target: str | ResolvedTarget, variant: str | None = None) -> Row:
        """Adds a row, by default under the first prompt."""
        resolved = self._gateway.resolve(target) if isinstance(target, str) else target
        if self._request.ranks and resolved.target.remote:
            advice = "Choose another check."
            raise InputError(f"Ranking answers needs a model's logits, and {resolved.name} is remote. {advice}")
        if len(self.rows) == MAX_ROWS:
            raise InputError(f"Targets times prompts can be {MAX_ROWS} at most. Choose fewer.", field="targets")
        variant = next(iter(self.cases.variants)) if variant is None else variant
        self.rows.append(Row(len(self.rows), resolved, variant, self.cases))
        return self.rows[-1]

    def add_targets(self, names: Iterable[str]) -> None:
        """Adds the rows of each target under each prompt. A model with no @ stands for its advised options."""
        drafts = Drafts(self._request, self._context)
        found = {resolved.target: resolved for name in names for resolved in self._options(name)}
        for resolved, variant in itertools.product(found.values(), self.cases.variants):
            for target in drafts.rows_for(resolved, variant):
                self.add(target, variant)
        self.show_progress()

    def run(self, row: Row, limit: int | None = None) -> None:
        """Asks a row's cases from where it was, up to case number `limit`. A failure stops this row and no other."""
        with self._stopping(row):
            waiting = itertools.islice(self.cases.under(row.variant), row.done, limit)
            self._report_case(row)
            for case, cell in self._runner(row).cells(waiting, self._longest_case(row)):
                row.add(case, cell)
                if self.cases.check.needs_judge:  # it would disturb the timing, so the cell waits, saved but unscored
                    self._store(row, case, cell, None)
                else:
                    self.score([row])
                self._report_case(row)
                if time.monotonic() - self._published_at > _PUBLISH_EVERY_S:
                    self.show_progress()

    def score(self, rows: Sequence[Row]) -> None:
        """The scoring pass: gives each cell that has no score yet to the check, and stores it."""
        for row in rows:
            for case, cell in row.unscored:
                score = self._score(row, case, cell)
                row.outcomes[case.number] = UNCHECKED if score.passed is None else score.passed
                row.scores.add(case, score)
                self._store(row, case, cell, score)
            row.unscored.clear()

    def measure(self, row: Row) -> None:
        """Measures a row's capacity, if users were named, and its memory on the longest case of its target."""
        if row.error or not row.done:
            return
        runner, request = self._runner(row), self._request
        spread = itertools.islice(self.cases.under(row.variant), 0, None, self.cases.count // _SAMPLE_CASES + 1)
        samples = list(map(runner.request, spread))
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
            tokens = max(other.longest_tokens for other in kin)
            row.footprint = footprint or measure_footprint(
                self._job, runner.target, self._cache, tokens, 1, samples[:4]
            )

    def drop(self, row: Row, why: str) -> None:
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

    def conclude(self, leader: Row | None = None) -> EvalReport:
        """Compares the rows with each other, the baseline and a constant answer. A search may name the `leader`."""
        self.score(self.rows)
        self._test_judge()
        results = [row.result() for row in self.rows]
        scored = [row for row in self.rows if results[row.column].total and not (row.error or row.dropped)]
        for row in scored:
            result = results[row.column]
            name = (result.target, row.variant, result.method)
            change = self._baseline.change(name, row.outcomes) if self._baseline else None
            results[row.column] = replace(result, baseline=change, flips=_flips(row, scored))
        if limit := self._request.max_p95_s:
            results = [
                replace(r, users_held=users_served(r.capacity, r.p95_s, limit)) if r.capacity else r for r in results
            ]
        report = replace(self._report, rows=results, complete=not any(r.error for r in results))
        column = leader.column if leader else None
        report = report.with_tests({row.column: row.outcomes for row in scored}, self._constant, column)
        return with_doubts_about_judge(with_verdict(report, column))

    def show_progress(self) -> None:
        done, cells = sum(row.done for row in self.rows), len(self.rows) * self.cases.count
        verdict = Verdict("incomplete", f"No verdict yet: {done:,} of {cells:,} replies are in.")
        self._publish(self._report.concluded(verdict, rows=[row.result() for row in self.rows]))
        self._published_at = time.monotonic()

    def _score(self, row: Row, case: Case, cell: Cell) -> Score:
        if self._judge is None:
            try:
                return self.cases.check.score(case, Reply(cell.reply, cell.tool_calls, cell.cut))
            except InputError as error:
                raise _CheckFailed(str(self.cases.at(case.item.line, case.number, error))) from error
        done, cells = row.column * self.cases.count + case.number, len(self.rows) * self.cases.count
        self._job.report("judge", f"Judging reply {done + 1:,} of {cells:,}", done / cells)
        if (score := self._judge.score(case, cell)).passed is None:
            row.error = row.error or ModelError(score.reason, "judge_failed", field="judge")
        self._judge.note(row.column, case, score)
        return score

    def _test_judge(self) -> None:
        """Has the judge score a reply that answers nothing, which then stands for the constant answer."""
        if not (self._judge and self._report.judge) or all(row.error for row in self.rows):
            return
        passes = self._judge.control(self.cases.under(self.rows[0].variant))
        for row in self.rows:
            row.error = row.error or self._judge.error
        # Where the judge gave no verdict, the constant answer gets the benefit of the doubt.
        self._constant = np.array([passed is not False for passed in passes], dtype=np.int8)
        control_passes = np.flatnonzero(self._constant).tolist()
        judge = replace(self._report.judge, control_passes=control_passes, samples=list(self._judge.samples))
        commonest = Commonest(CONTROL_REPLY, len(judge.control_passes), self.cases.count)
        self._report = replace(self._report, judge=judge, commonest=commonest)

    def _options(self, name: str) -> list[ResolvedTarget]:
        usual = self._gateway.resolve(name)
        if "@" in name or not usual.source:
            return [usual]
        options = []
        for each in self._gateway.expand(name):
            if each.option and each.option.problem is None:
                options.append(each)
            elif each.option and not each.option.unavailable:
                self.notices.append(Notice(f"{each.target} was left out: {each.option.problem}.", "left_out"))
        if new := sum(not self._gateway.is_stored(each) for each in options):
            stands_for = f"{usual.target.model} stands for {count(len(options), 'option')}"
            advice = "To run only the usual one, end its name with @auto."
            message = f"{stands_for}, with {new} to download or convert first. {advice}"
            self.notices.append(Notice(message, "several_options", field="targets", severity="info"))
        return options

    def _runner(self, row: Row) -> RowRunner:
        if row.runner is None:
            request, cases = self._request, self.cases
            row.resolved = self._gateway.prepare(self._job, row.resolved, request.tokenizer, request.settings.draft)
            row.runner = RowRunner(
                self._job,
                row.resolved,
                cases,
                self._cache,
                choices=cases.choices if request.ranks else None,
                shared_start=cases.shared_start.get(row.variant, ""),
                prefix_cache=request.prefix_cache,
            )
        return row.runner

    def _longest_case(self, row: Row) -> Case | None:
        def size(case: Case) -> int:
            return len(case.item.prompt or "") + sum(message.characters for message in case.item.messages)

        return max(self.cases.under(row.variant), key=size) if row.resolved.source and not row.done else None

    @contextmanager
    def _stopping(self, row: Row) -> Iterator[None]:
        try:
            yield
        except _CheckFailed:
            raise
        except (InputError, ModelError, EndpointFault) as error:
            log.info("%s could not be evaluated", row.resolved.target, exc_info=True)
            row.error = error

    def _store(self, row: Row, case: Case, cell: Cell, score: Score | None) -> None:
        content = cell.model_dump(context=WITH_CODES) | {"key": case.key, "id": case.id, "expected": case.expected}
        content |= {"text": case.text, "prompt": shown_prompt(case), "passed": None}
        if score:
            content |= {name: getattr(score, name) for name in ("passed", "answer", "failure", "reason")}
        mark = {True: PASSED, False: FAILED, None: ""}[score.passed if score else None]
        self._context.items.put(StudyItem(case.number, row.column, content, cell.key, mark))

    def _report_case(self, row: Row) -> None:
        if row.done < (total := self.cases.count):
            done = sum(each.done for each in self.rows) / (len(self.rows) * total)
            name = row.resolved.method.label if row.resolved.target.task else short_name(str(row.resolved.target))
            prompt = f", prompt {letter}" if (letter := self.cases.variants.get(row.variant)) else ""
            self._job.report("evaluate", f"Case {row.done + 1:,} of {total:,} on {name}{prompt}", done)


class _CheckFailed(InputError):
    """The check itself failed on a reply, which ends the whole evaluation."""


def _flips(row: Row, rows: Sequence[Row]) -> Flips | None:
    same = (row.resolved.target.model, row.variant)
    kin = [each for each in rows if each.resolved.source and (each.resolved.target.model, each.variant) == same]
    reference = max(kin, key=lambda each: each.resolved.target.fidelity) if row in kin else row
    _, gained, lost = discordant(row.outcomes, reference.outcomes)
    return None if reference is row else Flips(str(reference.resolved.target), lost, gained)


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
