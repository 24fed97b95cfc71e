"""A tuning tries methods as the rows of one evaluation, the cheap ones first, and saves the best as a task."""

import logging
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tokenpace.engine.analysis.significance import NEGLIGIBLE, paired_tests, wilson
from tokenpace.engine.analysis.verdict import Verdict
from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import ContextLengthError, Incomplete, InputError, ModelError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.target import DEFAULT_MODEL, TASK_PREFIX
from tokenpace.engine.core.units import count, format_seconds
from tokenpace.engine.grid.gateway import ResolvedTarget
from tokenpace.engine.studies.evaluate.records import EvalReport
from tokenpace.engine.studies.evaluate.rows import RowState, calibrated, model_fields, save_row
from tokenpace.engine.studies.evaluate.study import Evaluation
from tokenpace.engine.studies.evaluate.verdict import USUAL_MIN_ACCURACY
from tokenpace.engine.studies.kind import StudyContext, StudyKind
from tokenpace.engine.studies.tune import adapter, conclusion
from tokenpace.engine.studies.tune.budget import TimeBudget
from tokenpace.engine.studies.tune.classifiers import FittedClassifier, encoders_for
from tokenpace.engine.studies.tune.division import MIN_HELD_OUT, TuningCases
from tokenpace.engine.studies.tune.records import PlanStep, StepState, TuneReport, TuneRequest
from tokenpace.engine.tasks.classifier import word_counts
from tokenpace.engine.tasks.encoders import encode_all
from tokenpace.engine.tasks.method import Method, MethodName
from tokenpace.engine.tasks.task import MANIFEST, Manifest, write_manifest
from tokenpace.engine.tasks.training_set import DEFAULT_SHOTS, input_text

log = logging.getLogger(__name__)

SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALLEST_MODEL_BELOW_MINUTES = 5
_PROMPTED: tuple[MethodName, ...] = ("prompt", "examples", "nearest")
_PROMPTED_SHARE = 0.3  # of the time, if an adapter is to be trained after them
_FIRST_LOOK = 8  # cases, before a row can be called hopeless
_MAX_FIXED_SHOTS = 16
_GOOD_CLASSIFIER, _SOME_SIGNAL = 0.75, 0.1
_MIN_TRAINING_S = 10
_OVERRUN = 1.2  # a trained adapter may use this much of the budget, since stopping it would waste all the rest


@dataclass(eq=False)
class Trial:
    """One step of the plan: a method on a model, and its row once it has one."""

    method: Method
    model: ResolvedTarget | None
    variant: str
    named: bool = False
    """The user named its model, so a failure leaves the result incomplete."""
    state: StepState = "waiting"
    note: str = ""
    row: RowState | None = None
    fitted: FittedClassifier | None = None


class Tuning:
    """Making one reads the cases and looks up the named models, so that bad input is refused before any work."""

    def __init__(self, request: TuneRequest, context: StudyContext[TuneReport]) -> None:
        self._request, self._context, self._gateway = request, context, context.gateway
        self._gateway.tasks.check_name(request.name, request.overwrite)
        self._budget = TimeBudget(context.job, request.minutes * 60)
        self._cases = TuningCases(request)
        self._labels = self._cases.answers.labels
        self._features: dict[str | None, dict[str, Any]] = {}
        self._loss = list(context.earlier.loss) if context.earlier else []
        self._shown_at = 0.0
        self._fallback = self._named(request.pass_to, "pass_to") if request.pass_to else None
        self._trials = self._plan([self._named(name, "targets") for name in dict.fromkeys(request.targets)])
        self._divide(hold_out=not self._labels and self._wants("lora"))
        self._evaluation.show_progress()

    def run(self) -> TuneReport:
        budget = self._budget
        if self._fallback or self._request.judge:  # the pair and the judge come last, and run to their end
            budget.seconds *= 1 - _PROMPTED_SHARE
        try:
            with budget.running():
                self._try_classifiers()
                self._try_prompts()
                for trial in self._waiting("lora"):
                    self._attempt(trial, partial(self._train, trial), budget.seconds * _OVERRUN)
                self._finish_the_best()
                report = self._conclude()
        except BaseException:
            self._evaluation.show_progress()
            raise
        self._context.publish(report)
        if not report.complete:
            raise Incomplete(str(report.conclusion))
        return report

    def _named(self, name: str, field: str) -> ResolvedTarget:
        if (resolved := self._gateway.resolve(name)).target.task is not None:
            raise InputError(f"{name} is a task, and tuning needs a model. Name one.", field=field)
        return resolved

    def _wants(self, name: MethodName) -> bool:
        return not self._request.methods or name in self._request.methods

    def _plan(self, named: list[ResolvedTarget]) -> list[Trial]:
        encoders = [each for each in named if each.source and each.source.is_encoder]
        models, first, trials = [each for each in named if each not in encoders], self._cases.variants[0], []
        if not self._labels and (encoders or {"words", "encoder"} & set(self._request.methods)):
            raise InputError("A classifier needs labels, and these cases expect other answers. Leave it out.")
        if self._labels and self._wants("words"):
            trials.append(Trial(Method(name="words"), None, first))
        if self._labels and self._wants("encoder"):
            texts = [input_text(case) for case in self._cases.distinct]
            for name in [str(each.target) for each in encoders] or encoders_for(texts):
                trials.append(Trial(Method(name="encoder", model=name), None, first, bool(encoders)))
        if not named and any(map(self._wants, (*_PROMPTED, "lora"))):
            try:
                models = [self._default_model()]
            except (InputError, ModelError) as error:
                if not trials:
                    raise
                trials.append(Trial(Method(model=DEFAULT_MODEL), None, first, state="skipped", note=str(error)))
        fixed = min(max(len(self._labels), DEFAULT_SHOTS), _MAX_FIXED_SHOTS)
        for model, variant, name in ((m, v, n) for m in models for v in self._cases.variants for n in _PROMPTED):
            shots = self._request.shots or (fixed if name == "examples" else DEFAULT_SHOTS)
            method = Method(name=name, model=model.exact_name, shots=shots)
            trials += [Trial(method, model, variant, bool(named))] * self._wants(name)
        if self._wants("lora") and (base := next((m for m in models if m.source and m.source.weight_files), None)):
            trials.append(Trial(Method(name="lora", model=base.exact_name), base, first))
        if not trials:
            raise InputError("None of these methods suits these models. Choose others.", field="methods")
        return trials

    def _default_model(self) -> ResolvedTarget:
        """Returns the default model, or a smaller one if the time or the memory is too short for it."""
        usual, limit = self._gateway.resolve(DEFAULT_MODEL), self._request.max_memory or math.inf
        assert usual.option
        is_short = self._request.minutes < _SMALLEST_MODEL_BELOW_MINUTES and not usual.target.traits.own_memory
        too_large = (usual.option.process_bytes or 0) > limit
        return self._gateway.resolve(SMALLEST_MODEL) if is_short or too_large else usual

    def _divide(self, hold_out: bool) -> None:
        self._division = self._cases.divide(hold_out)
        self._training = {variant: self._cases.training(self._division, variant) for variant in self._cases.variants}
        context = replace(self._context, job=self._budget.job)
        self._evaluation = Evaluation(context, self._division.evaluation, self._publish)

    def _waiting(self, *names: MethodName) -> list[Trial]:
        return [trial for trial in self._trials if trial.state == "waiting" and trial.method.name in names]

    def _try_classifiers(self) -> None:
        trials = self._waiting("words", "encoder")
        for trial in trials:
            self._attempt(trial, partial(self._fit, trial), self._budget.seconds, "waiting")
        self._decide_on_an_adapter(max((trial.fitted.accuracy for trial in trials if trial.fitted), default=None))
        for trial in self._waiting("words", "encoder"):
            # Scoring a fitted classifier takes a moment, and without it a search that is late would have nothing.
            self._attempt(trial, partial(self._score_classifier, trial), math.inf)

    def _fit(self, trial: Trial) -> None:
        job, training, model = self._budget.job, self._training[trial.variant], trial.method.model
        texts = [example.text for example in training.examples]
        if model:
            encoder, known = self._gateway.encoders.open(job, model), self._features.setdefault(model, {})
            job.report("tune", f"Encoding {count(len(texts), 'case')} with {short_name(model)}")
            if new := [text for text in texts if text not in known]:
                windows = [encoder.windows(encoder.config.default_prompt + text) for text in new]
                known.update(zip(new, encode_all(job, encoder, windows), strict=True))
            trial.method = trial.method.model_copy(update={"revision": encoder.revision})
        job.report("tune", f"Fitting {trial.method.label}")
        features = np.stack([known[text] for text in texts]) if model else word_counts(texts)
        trial.fitted = FittedClassifier(job, trial.method, training, features)

    def _decide_on_an_adapter(self, classified: float | None) -> None:
        """For labels, an adapter is tried where it may win. It needs held-out cases, which cost the others some."""
        if not (trial := next(iter(self._waiting("lora")), None)):
            return
        request, size, counts = self._request, len(self._cases.distinct), self._cases.answers.counts.values()
        if self._labels and classified is not None and not request.methods:
            has_signal = classified > max(counts) / sum(counts) + _SOME_SIGNAL
            is_weak = has_signal and classified < max(_GOOD_CLASSIFIER, request.min_accuracy or 0)
            can_spare = not self._division.cross_validated or size >= (4 if is_weak else 8) * MIN_HELD_OUT
            if not (is_weak or request.targets):
                why = "seldom beats it" if has_signal else "is unlikely to find what it cannot"
                trial.state, trial.note = "skipped", f"A classifier gets {classified:.0%}, and an adapter {why}."
                return
        else:
            can_spare = True
        if can_spare and self._division.cross_validated:
            self._divide(hold_out=True)
            for other in self._trials:
                other.fitted = None
        if self._division.cross_validated:
            trial.state, trial.note = "skipped", "There are too few cases to hold some out. Add more, or a test file."

    def _score_classifier(self, trial: Trial) -> None:
        if not trial.fitted:
            self._fit(trial)
        assert trial.fitted
        trial.fitted.write(self._folder(trial), self._division.cross_validated)
        self._evaluation.run(self._add(trial))

    def _try_prompts(self) -> None:
        budget, trials = self._budget, self._waiting(*_PROMPTED)
        share = _PROMPTED_SHARE if self._waiting("lora") else 0.9
        end_s = budget.spent_s + budget.left_s * share
        for number, trial in enumerate(trials):
            assert trial.model
            if not self._gateway.is_stored(trial.model) and adapter.converting_s(trial.model) > end_s - budget.spent_s:
                trial.state, trial.note = "skipped", "There is too little time to convert its model."
                continue
            self._attempt(trial, partial(self._prompt, trial, end_s, len(trials) - number), budget.seconds)
            if all(later.model is not trial.model for later in trials[number + 1 :]) and not self._waiting("lora"):
                self._gateway.unload(trial.model)

    def _prompt(self, trial: Trial, end_s: float, rows_left: int) -> None:
        trial.method = self._method(trial.method.name, trial, trial.method.shots)
        write_manifest(self._folder(trial), Manifest(method=trial.method))
        # The later rows are likelier to win, so this one leaves them their share.
        self._race(self._add(trial), lambda: (end_s - self._budget.spent_s) / math.sqrt(rows_left))

    def _method(self, name: MethodName, trial: Trial, shots: int = 0) -> Method:
        assert trial.model
        return self._training[trial.variant].method(name, *model_fields(self._gateway, trial.model), shots)

    def _race(self, row: RowState, allowed_s: Callable[[], float]) -> None:
        """Runs a row a few cases at a time, and drops it once it cannot win or cannot finish."""
        evaluation, total = self._evaluation, self._evaluation.cases.count
        while row.done < total and not (row.error or row.dropped):
            evaluation.run(row, row.done + max(1, row.done // 4))
            if min(3, total) <= row.done < total and not row.error:
                pace_s, limit_s = row.result().p50_s or 0, self._request.max_p95_s or math.inf
                if pace_s > limit_s:
                    evaluation.drop(row, f"It takes {format_seconds(pace_s)} for a case, which is over your limit.")
                elif row.done >= _FIRST_LOOK and (why := self._why_hopeless(row)):
                    evaluation.drop(row, why)
                elif pace_s * (total - row.done) > allowed_s() and (
                    row.done >= _FIRST_LOOK or pace_s * 8 > allowed_s()
                ):
                    evaluation.drop(row, f"At {format_seconds(pace_s)} for a case, it could not finish in the time.")

    def _why_hopeless(self, row: RowState) -> str | None:
        result, request = row.result(), self._request
        if not result.total or (self._labels and len(result.confusion or "ab") < 2):  # a sorted file starts with one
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
        folder, evaluation, budget = self._folder(trial), self._evaluation, self._budget
        if not (folder / MANIFEST).is_file():  # a resumed study may have trained it already
            paces = [t.row.result().p50_s for t in self._trials if t.row and t.model is trial.model and t.row.done]
            after_s = adapter.finishing_s(trial.model, evaluation.cases.count, min(filter(None, paces), default=None))
            if budget.left_s - after_s < adapter.STARTING_S + _MIN_TRAINING_S:
                trial.state, trial.note = "skipped", "There is too little time to train it. Allow more minutes."
                return
            self._gateway.unload(trial.model)
            training, method = self._training[trial.variant], self._method("lora", trial)
            left_s = lambda: budget.left_s - after_s  # noqa: E731
            adapter.train(self._gateway, budget.job, method, training, folder, left_s, self._note_loss)
        evaluation.run(row := self._add(trial))
        self._gateway.tasks.remove_merge(row.resolved.target.model)

    def _note_loss(self, data: dict[str, Any]) -> None:
        self._loss = [*(point for point in self._loss if point[0] < data["epochs"]), (data["epochs"], data["loss"])]
        if time.monotonic() - self._shown_at > 1:
            self._evaluation.show_progress()

    def _finish_the_best(self) -> None:
        """If every row was dropped, the best of them is run to its end, so that the verdict has a figure."""
        dropped = [trial for trial in self._trials if trial.row and trial.row.dropped and trial.row.done]
        if dropped and not self._finished():
            best = max(dropped, key=lambda trial: _accuracy(trial.row))
            assert best.row
            best.row.dropped, best.note = None, ""
            self._attempt(best, partial(self._evaluation.run, best.row), self._budget.seconds)

    def _attempt(self, trial: Trial, work: Callable[[], None], until_s: float, then: StepState = "done") -> None:
        """Does one step of the plan, and notes how it ended. Only a cancel of the study is raised."""
        trial.state, problem = "running", "The time ran out."
        self._evaluation.show_progress()
        with self._budget.until(until_s):
            try:
                if self._budget.spent_s < until_s:
                    work()
                    problem = ""
            except (InputError, ModelError) as error:
                if trial.named:
                    raise
                log.info("%s could not be tried", trial.method.label, exc_info=True)
                problem = str(error)
                self._evaluation.notices.append(Notice(f"It could not try {trial.method.label}. {error}", error.code))
        if (row := trial.row) and row.error and (not trial.named or row.error.code == ContextLengthError.code):
            problem, row.error = str(row.error), None
        if row and problem:
            self._evaluation.drop(row, problem)
        trial.note = (row and (row.dropped or str(row.error or ""))) or problem or trial.note
        if trial.state == "running":
            trial.state = then if not trial.note else "dropped" if row else "skipped"

    def _folder(self, trial: Trial) -> Path:
        return self._context.folder / f"{trial.method.name}-{self._trials.index(trial) + 1}"

    def _add(self, trial: Trial) -> RowState:
        trial.row = self._evaluation.add(f"{TASK_PREFIX}{self._folder(trial)}@auto", trial.variant)
        return trial.row

    def _finished(self) -> list[RowState]:
        rows = self._evaluation.rows
        return [row for row in rows if row.done == self._evaluation.cases.count and not (row.dropped or row.error)]

    def _conclude(self) -> TuneReport:
        evaluation, request, budget = self._evaluation, self._request, self._budget
        with budget.until(math.inf):
            for row in self._finished() if request.max_memory or request.users else ():
                evaluation.measure(row)
            rows = evaluation.conclude()
            alone = chosen = conclusion.choose(rows, self._finished(), may_miss=self._fallback is not None)
            if alone and self._fallback:
                chosen = self._score_pair(alone)
            if chosen and not chosen.footprint.bytes:
                evaluation.measure(chosen)
            fitted = max((t.fitted for t in self._trials if t.fitted), key=lambda f: f.accuracy, default=None)
            more_examples = fitted.more_examples() if fitted else ""
        with budget.until(budget.seconds):
            for row in evaluation.rows:
                if not row.footprint.bytes and budget.left_s > adapter.MEASURING_S:
                    evaluation.measure(row)
        rivals = [row for row in self._finished() if row is alone or row is not chosen]
        report = self._as_tuned(evaluation.conclude(chosen) if chosen else evaluation.conclude())
        suspects = [*self._cases.contradictions(), *(fitted.suspects() if fitted else ())]
        report = replace(report, more_examples=more_examples, suspects=suspects)
        report = conclusion.with_findings(report, request, rivals, alone, chosen)
        if not (chosen and report.conclusion.outcome == "use"):
            return conclusion.unsaved(report)
        method = self._pair_method(alone, chosen) if alone and alone is not chosen else calibrated(chosen)
        method = method.model_copy(update={"threshold": request.threshold})
        return save_row(self._gateway, report, chosen, method, request.name, request.overwrite, report.accuracy)

    def _score_pair(self, alone: RowState) -> RowState:
        """Adds the row in which the best method passes the inputs that it is unsure of to the larger model."""
        pair = Trial(Method(name="nearest"), self._fallback, alone.variant, named=True)
        fields = {"threshold": self._request.threshold, "fallback": self._method("nearest", pair, DEFAULT_SHOTS)}
        pair.method = calibrated(alone).model_copy(update=fields)
        self._trials.append(pair)
        draft = self._gateway.tasks.get(alone.resolved.target.model)
        shutil.copytree(draft.folder, self._folder(pair), dirs_exist_ok=True)
        write_manifest(self._folder(pair), draft.manifest.model_copy(update={"method": pair.method}))
        self._attempt(pair, partial(self._evaluation.run, row := self._add(pair)), math.inf)
        return row

    def _pair_method(self, alone: RowState, pair: RowState) -> Method:
        method, passed_on = pair.resolved.method, conclusion.confidences(alone) < (self._request.threshold or 0)
        return method.model_copy(update={"fallback": calibrated(pair, method.fallback, passed_on)})

    def _publish(self, report: EvalReport) -> None:
        best = max((row for row in self._finished() if row.scores.total), key=_accuracy, default=None)
        headline = "No method has been scored yet."
        if best:
            headline = f"Best so far: {report.row_names()[best.column]}, with {_accuracy(best):.0%} right."
            self._budget.note = f" · best so far {_accuracy(best):.0%}"
        self._shown_at = time.monotonic()
        self._context.publish(self._as_tuned(report.concluded(Verdict("incomplete", headline))))

    def _as_tuned(self, report: EvalReport) -> TuneReport:
        def step(trial: Trial) -> PlanStep:
            method, letter = trial.method, self._cases.all.variants[trial.variant]
            name = ", ".join(
                filter(None, [method.model and short_name(method.model), method.label, letter and f"prompt {letter}"])
            )
            return PlanStep(name, trial.state, trial.note)

        own: dict[str, Any] = {
            "scoring": self._division.description,
            "loss": self._loss,
            "seconds": self._budget.spent_s,
        }
        own |= {"plan": list(map(step, self._trials)), "check_description": self._cases.all.check.description}
        own["takes_votes"] = False  # votes could not change the saved task
        return TuneReport(**vars(report) | own)


def _accuracy(row: RowState | None) -> float:
    return (row and row.result().accuracy) or 0.0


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
