"""A tuning tries methods as the rows of one evaluation, the cheap ones first, and saves the best as a task."""

import logging
import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tokenpace.engine.analysis.significance import NEGLIGIBLE, paired_tests, wilson
from tokenpace.engine.analysis.verdict import Verdict
from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import ContextLengthError, Incomplete, InputError, ModelError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.target import TASK_PREFIX
from tokenpace.engine.core.units import format_seconds
from tokenpace.engine.studies.evaluate.records import EvalReport
from tokenpace.engine.studies.evaluate.rows import RowState, model_fields
from tokenpace.engine.studies.evaluate.study import Evaluation
from tokenpace.engine.studies.evaluate.verdict import USUAL_MIN_ACCURACY
from tokenpace.engine.studies.kind import StudyContext, StudyKind
from tokenpace.engine.studies.tune import adapter, conclusion
from tokenpace.engine.studies.tune.budget import TimeBudget
from tokenpace.engine.studies.tune.classifiers import FittedClassifier
from tokenpace.engine.studies.tune.division import MIN_HELD_OUT, TuningCases
from tokenpace.engine.studies.tune.plan import CLASSIFIERS, PROMPTED, Trial, plan_trials, resolve_model
from tokenpace.engine.studies.tune.records import PlanStep, TuneReport, TuneRequest
from tokenpace.engine.tasks.method import Method, MethodName
from tokenpace.engine.tasks.task import MANIFEST, Manifest, write_manifest
from tokenpace.engine.tasks.training_set import DEFAULT_SHOTS

log = logging.getLogger(__name__)

_PROMPTED_SHARE = 0.3  # the share of the time left that prompts get, if an adapter is trained after them
_PAIR_SHARE = 0.3  # the share of the time kept for scoring the best method together with its `pass_to` model
_FIRST_LOOK = 8  # the fewest cases after which a row can be dropped for its accuracy
_GOOD_CLASSIFIER, _SOME_SIGNAL = 0.75, 0.1
_MIN_TRAINING_S = 10
_OUT_OF_TIME = "The time ran out."
_OVERRUN = 1.2  # a trained adapter may use this much of the budget, since stopping it would waste all the rest


class Tuning:
    """Searches for the best method for a task. Creating one refuses bad cases and models before any work."""

    def __init__(self, request: TuneRequest, context: StudyContext[TuneReport]) -> None:
        self._request, self._context, self._gateway = request, context, context.gateway
        self._gateway.tasks.check_name(request.name, request.overwrite)
        self._budget = TimeBudget(context.job, request.minutes * 60, self._gateway.clock)
        self._search_s = self._budget.seconds * (1 - _PAIR_SHARE if request.pass_to else 1)
        self._judging_s = 0.0
        """How long the judge takes over one row, if there is a judge."""
        self._cases = TuningCases(request)
        self._labels = self._cases.answers.labels
        self._loss = list(context.earlier.loss) if context.earlier else []
        self._fallback = resolve_model(self._gateway, request.pass_to, "pass_to") if request.pass_to else None
        self._trials = plan_trials(self._gateway, request, self._cases)
        self._divide(hold_out=not self._labels and request.wants("lora"))
        self._evaluation.show_progress()

    def run(self) -> None:
        try:
            for trial in self._waiting(*CLASSIFIERS):
                self._attempt(trial, self._fit, self._search_s)
            for trial in self._waiting("lora"):
                self._decide_on_adapter(trial)
            self._time_the_judge()
            for trial in self._waiting(*CLASSIFIERS):
                # With no judge, scoring is quick, so it has no deadline: a late search then still has a result.
                self._attempt(trial, self._score_classifier, self._search_s if self._request.judge else math.inf)
            self._try_prompts()
            for trial in self._waiting("lora"):
                self._attempt(trial, self._train, self._search_s * _OVERRUN)
            self._finish_the_best()
            report = self._conclude()
        except BaseException:
            self._evaluation.show_progress()
            raise
        self._context.publish(report)
        if not report.complete:
            raise Incomplete(str(report.conclusion))

    @property
    def _left_s(self) -> float:
        return self._search_s - self._budget.spent_s

    def _divide(self, hold_out: bool) -> None:
        self._division = self._cases.divide(hold_out)
        context = replace(self._context, job=self._budget.job)
        self._evaluation = Evaluation(context, self._division.evaluation, self._publish)

    def _waiting(self, *names: MethodName) -> list[Trial]:
        return [trial for trial in self._trials if trial.state == "waiting" and trial.method.name in names]

    def _attempt(self, trial: Trial, step: Callable[[Trial], None], until_s: float) -> None:
        """Does one step of the plan, with any judging, and notes why if it was not finished by `until_s`."""
        trial.running, problem = True, _OUT_OF_TIME
        self._evaluation.show_progress()
        with self._budget.until(until_s):
            self._budget.job.check_cancelled()
            try:
                step(trial)
                if trial.row and not trial.note:
                    self._evaluation.score(trial.row)
                problem = ""
            except (InputError, ModelError) as error:
                if trial.named:
                    raise
                log.info("%s could not be tried", trial.method.label, exc_info=True)
                problem = str(error)
                self._evaluation.notices.append(Notice(f"It could not try {trial.method.label}. {error}", error.code))
        if (row := trial.row) and row.error:
            was_asked_for = trial.named or row.error.field == "judge"
            if not was_asked_for or row.error.code == ContextLengthError.code:
                problem, row.error = str(row.error), None
        if problem:
            trial.give_up(problem)
        trial.running = False

    def _fit(self, trial: Trial) -> None:
        training = self._division.training[trial.variant]
        trial.fitted = FittedClassifier(self._budget.job, self._gateway.encoders, trial.method, training, trial.vectors)

    def _best_classifier(self) -> FittedClassifier | None:
        return max((trial.fitted for trial in self._trials if trial.fitted), key=lambda f: f.accuracy, default=None)

    def _decide_on_adapter(self, trial: Trial) -> None:
        """Skips an adapter that is unlikely to beat the classifiers, and else holds cases out to score it on."""
        request, classifier, fewest_cases = self._request, self._best_classifier(), 0
        if classifier and not request.methods:
            counts = self._cases.answers.counts.values()
            has_signal = classifier.accuracy > max(counts) / sum(counts) + _SOME_SIGNAL
            is_weak = has_signal and classifier.accuracy < max(_GOOD_CLASSIFIER, request.min_accuracy or 0)
            if not (is_weak or request.targets):
                why = "seldom beats it" if has_signal else "is unlikely to find what it cannot"
                return trial.give_up(f"A classifier gets {classifier.accuracy:.0%}, and an adapter {why}.")
            fewest_cases = (4 if is_weak else 8) * MIN_HELD_OUT
        if self._division.cross_validated and len(self._cases.distinct) >= fewest_cases:
            self._divide(hold_out=True)
            for other in self._trials:
                other.fitted = None
        if self._division.cross_validated:
            trial.give_up("There are too few cases to hold some out. Add more, or a test file.")

    def _time_the_judge(self) -> None:
        """Tests the judge before any row, which shows how much time each row must leave for its judging."""
        if judge := self._evaluation.judge:
            began_s = self._budget.spent_s
            with self._budget.until(self._search_s):
                self._evaluation.test_judge()
            self._judging_s = self._budget.spent_s - began_s
            if judge.error:
                raise judge.error
            for trial in self._waiting("lora") if self._left_s < 0 else ():  # scores from an untested judge are void
                trial.give_up(_OUT_OF_TIME)

    def _score_classifier(self, trial: Trial) -> None:
        if not trial.fitted:
            self._fit(trial)
        assert trial.fitted
        trial.fitted.write(self._folder(trial), self._division.cross_validated)
        self._evaluation.run(self._add(trial))

    def _try_prompts(self) -> None:
        share = _PROMPTED_SHARE if self._waiting("lora") else 0.9
        end_s = self._budget.spent_s + self._left_s * share
        for trial in self._waiting(*PROMPTED):
            assert trial.model
            converting_s = 0 if self._gateway.is_stored(trial.model) else adapter.converting_s(trial.model)
            if converting_s and self._budget.spent_s + converting_s > end_s:
                trial.give_up("There is too little time to convert its model.")
                continue
            self._attempt(trial, partial(self._race, end_s=end_s), self._search_s)
            if not (self._waiting("lora") or any(later.model is trial.model for later in self._waiting(*PROMPTED))):
                self._gateway.unload(trial.model)

    def _method(self, trial: Trial) -> Method:
        """Returns the method for a language model's trial, with its examples, labels and schema filled in."""
        assert trial.model
        training, model = self._division.training[trial.variant], model_fields(self._gateway, trial.model)
        return training.method(trial.method.name, *model, trial.method.shots)

    def _race(self, trial: Trial, end_s: float) -> None:
        """Runs a prompt a few cases at a time, and drops it once it cannot win, or cannot finish by `end_s`."""
        trial.method = self._method(trial)
        write_manifest(self._folder(trial), Manifest(method=trial.method))
        row, total = self._add(trial), self._evaluation.cases.count
        # The later rows are likelier to win, so this row may use only part of the time that is left.
        share = 1 / math.sqrt(1 + len(self._waiting(*PROMPTED)))
        while row.done < total and not trial.note:
            self._evaluation.run(row, row.done + max(1, row.done // 4))
            if 3 <= row.done < total and not row.error:
                row.dropped = self._why_drop(row, (end_s - self._budget.spent_s) * share - self._judging_s)

    def _why_drop(self, row: RowState, allowed_s: float) -> str | None:
        pace_s, had_first_look = row.result().p50_s or 0, row.done >= _FIRST_LOOK
        if pace_s > (self._request.max_p95_s or math.inf):
            return f"It takes {format_seconds(pace_s)} for a case, which is over your limit."
        if had_first_look and (why := self._why_hopeless(row)):
            return why
        cases_left = self._evaluation.cases.count - row.done
        if pace_s * (cases_left if had_first_look else min(cases_left, _FIRST_LOOK)) > allowed_s:
            return f"At {format_seconds(pace_s)} for a case, it could not finish in the time."
        return None

    def _why_hopeless(self, row: RowState) -> str | None:
        result, request = row.result(), self._request
        # A sorted file starts with only one label, which says too little of the accuracy.
        if not result.total or (self._labels and len(result.confusion or "ab") < 2):
            return None
        score = f"It got {result.passed:,} of its first {result.total:,} cases right"
        if wilson(result.passed, result.total)[1] < (request.min_accuracy or USUAL_MIN_ACCURACY):
            return f"{score}, which is too few."
        for other in self._finished():
            if (other.result().p95_s or 0) <= (request.max_p95_s or math.inf):
                to_gain = NEGLIGIBLE if other.resolved.method.is_classifier else 0
                at_best = 1 - (result.total - result.passed) / self._evaluation.cases.checked
                could_gain = min(paired_tests([(row.outcomes, other.outcomes)])[0].ci95[1], at_best - _accuracy(other))
                if could_gain <= to_gain:
                    return f"{score}, and will not clearly beat {other.resolved.method.label}."
        return None

    def _train(self, trial: Trial) -> None:
        assert trial.model
        folder, evaluation = self._folder(trial), self._evaluation
        if not (folder / MANIFEST).is_file():  # a resumed study may have trained it already
            paces = [t.row.result().p50_s for t in self._trials if t.row and t.model is trial.model and t.row.done]
            case_s = min(filter(None, paces), default=None)
            after_s = adapter.finishing_s(trial.model, evaluation.cases.count, case_s) + self._judging_s
            if self._left_s - after_s < adapter.STARTING_S + _MIN_TRAINING_S:
                return trial.give_up("There is too little time to train it. Allow more minutes.")
            self._gateway.unload(trial.model)
            job, training, method = self._budget.job, self._division.training[trial.variant], self._method(trial)
            adapter.train(self._gateway, job, method, training, folder, lambda: self._left_s - after_s, self._note_loss)
        row = self._add(trial)
        evaluation.run(row)
        self._gateway.tasks.remove_merge(row.resolved.target.model)

    def _note_loss(self, data: dict[str, Any]) -> None:
        self._loss = [*(point for point in self._loss if point[0] < data["epochs"]), (data["epochs"], data["loss"])]
        self._evaluation.show_progress(at_most_every_s=1)

    def _finish_the_best(self) -> None:
        """If every row was dropped, the best of them is run to its end, so that the verdict has a figure."""
        dropped = {trial.row: trial for trial in self._trials if trial.row and trial.row.dropped and trial.row.done}
        if dropped and not self._finished():
            best = max(dropped, key=_accuracy)
            best.dropped = None
            self._attempt(dropped[best], lambda trial: self._evaluation.run(best), self._search_s)

    def _folder(self, trial: Trial) -> Path:
        return self._context.folder / f"{trial.method.name}-{self._trials.index(trial) + 1}"

    def _add(self, trial: Trial) -> RowState:
        trial.row = self._evaluation.add_task(self._folder(trial), trial.variant)
        return trial.row

    def _finished(self) -> list[RowState]:
        rows = self._evaluation.rows
        return [row for row in rows if row.done == self._evaluation.cases.count and not (row.dropped or row.error)]

    def _conclude(self) -> TuneReport:
        evaluation, request, budget, fitted = self._evaluation, self._request, self._budget, self._best_classifier()
        with budget.until(math.inf):
            for row in self._finished() if request.max_memory or request.users else ():
                evaluation.measure(row)
        rivals = self._finished()
        alone = conclusion.choose(evaluation.conclude(), rivals, may_miss=self._fallback is not None)
        chosen = self._score_pair(alone) if alone and self._fallback else alone
        with budget.until(math.inf):
            if chosen and not chosen.footprint.bytes:
                evaluation.measure(chosen)
            more_examples = fitted.more_examples() if fitted else ""
        with budget.until(budget.seconds):
            for row in evaluation.rows:
                if not row.footprint.bytes and budget.spent_s + adapter.MEASURING_S < budget.seconds:
                    evaluation.measure(row)
        suspects = [*self._cases.contradictions(), *(fitted.suspects() if fitted else ())]
        report = replace(self._as_tuned(evaluation.conclude(chosen)), more_examples=more_examples, suspects=suspects)
        report = conclusion.with_findings(report, request, rivals, alone, chosen)
        if not (alone and chosen and report.conclusion.outcome == "use"):
            return conclusion.unsaved(report)
        method = chosen.calibrated().model_copy(update={"threshold": request.threshold})
        if method.fallback:
            passed_on = alone.calibrated_confidences() < (request.threshold or 0)
            method = method.model_copy(update={"fallback": chosen.calibrated(method.fallback, passed_on)})
        return evaluation.save(report, chosen, request.name, method, report.accuracy)

    def _score_pair(self, alone: RowState) -> RowState:
        """Adds the row in which the best method passes the inputs that it is unsure of to the larger model."""
        pair = Trial(Method(name="nearest", shots=DEFAULT_SHOTS), self._fallback, alone.variant, named=True)
        fields = {"threshold": self._request.threshold, "fallback": self._method(pair)}
        pair.method = alone.calibrated().model_copy(update=fields)
        self._trials.append(pair)
        draft = self._gateway.tasks.get(alone.resolved.target.model)
        shutil.copytree(draft.folder, self._folder(pair), dirs_exist_ok=True)
        write_manifest(self._folder(pair), draft.manifest.model_copy(update={"method": pair.method}))
        row = self._add(pair)
        self._attempt(pair, lambda trial: self._evaluation.run(row), self._budget.seconds)
        if row.dropped:  # the user asked for this fallback, so a row without it must not be saved instead
            row.error, row.dropped = Incomplete(row.dropped), None
        return row

    def _publish(self, report: EvalReport) -> None:
        best = max((row for row in self._finished() if row.scores.total), key=_accuracy, default=None)
        headline = "No method has been scored yet."
        if best:
            headline = f"Best so far: {report.row_names()[best.column]}, with {_accuracy(best):.0%} right."
            self._budget.note = f" · best so far {_accuracy(best):.0%}"
        self._context.publish(self._as_tuned(report.concluded(Verdict("incomplete", headline))))

    def _as_tuned(self, report: EvalReport) -> TuneReport:
        def step(trial: Trial) -> PlanStep:
            method, letter = trial.method, self._cases.all.variants[trial.variant]
            parts = [method.model and short_name(method.model), method.label, letter and f"prompt {letter}"]
            return PlanStep(", ".join(filter(None, parts)), trial.state, trial.note)

        # Votes could not change the saved task, so a tuning takes none.
        report = replace(report, check_description=self._cases.all.check.description, takes_votes=False)
        plan, scoring = list(map(step, self._trials)), self._division.description
        return TuneReport(**vars(report), plan=plan, scoring=scoring, loss=self._loss, seconds=self._budget.spent_s)


def _accuracy(row: RowState) -> float:
    return row.result().accuracy or 0.0


TUNE_STUDY = StudyKind(
    name="tune",
    request=TuneRequest,
    result=TuneReport,
    activity="a tuning",
    title=lambda request: f"{TASK_PREFIX}{request.name} from {request.file.name if request.file else 'typed cases'}",
    outcome=lambda report: report.conclusion.headline,
    prepare=lambda request, context: Tuning(request, context).run,
    timed=True,
)
