"""Runs an evaluation's judge, after all of the timing."""

from collections.abc import Iterable
from dataclasses import replace

from tokenpace.engine.analysis.verdict import Verdict
from tokenpace.engine.core.errors import ContextLengthError, InputError, ModelError, TokenpaceError
from tokenpace.engine.core.policy import JUDGE
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.stream import Job
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.grid.cache import fingerprint
from tokenpace.engine.grid.cells import Cell
from tokenpace.engine.grid.gateway import Gateway, PreparedTarget
from tokenpace.engine.grid.sending import Dialogue, send
from tokenpace.engine.measures.checks.base import Check, ModelOutput, Score
from tokenpace.engine.measures.checks.case_set import Commonest
from tokenpace.engine.measures.checks.judge import JudgeCheck
from tokenpace.engine.serving.remote.failures import EndpointFault
from tokenpace.engine.studies.evaluate.records import EvalReport, Judgement

CONTROL_REPLY = "Thank you for your message."
"""This answers nothing. The judge scores it for every case, and a row must clearly beat that to be recommended."""
_SAMPLES_OF_A_KIND = 2


class Judge:
    """Asks the judge's target. Once that has failed for good, `error` says why and nothing more is sent."""

    def __init__(self, gateway: Gateway, job: Job, name: str, check: JudgeCheck, study_id: str) -> None:
        self._gateway, self._job, self._check, self._study_id = gateway, job, check, study_id
        self.resolved = gateway.resolve(name)
        if self.resolved.target.task is not None:
            raise InputError("A saved task cannot be a judge. Choose a model or an endpoint.", field="judge")
        self.error: TokenpaceError | None = None
        self.samples: list[Judgement] = []
        self._target: PreparedTarget | None = None
        self._answers: dict[str, str] = {}

    def note(self, row: int, case: Case, score: Score) -> None:
        """Keeps a score among the samples that the report shows, unless its row has enough of that kind."""
        alike = sum((each.row, each.passed) == (row, score.passed) for each in self.samples)
        if score.passed is not None and alike < _SAMPLES_OF_A_KIND:
            self.samples.append(Judgement(row, str(case.id), score.passed, score.reason))

    def score(self, case: Case, cell: Cell) -> Score:
        """Scores a cell, and keeps the judge's answer in it, so that a resumed evaluation need not ask again."""
        self._check.ask = lambda request: self._answer(request, cell)
        try:
            score = self._check.score(case, ModelOutput(cell.reply, cell.tool_calls, cell.cut))
        except (InputError, ModelError, EndpointFault) as error:
            self.error = self.error if isinstance(error, ContextLengthError) else error
            score = Score(None, None, "judge_failed", f"The judge failed: {error}")
        if score.passed is None:
            cell.judgement.clear()
        return score

    def tested(self, report: EvalReport, cases: Iterable[Case]) -> tuple[EvalReport, list[bool]]:
        """Scores `CONTROL_REPLY` as the constant answer, and returns the report with that, and where it passed."""
        assert report.judge
        self._job.report("judge", "Testing the judge with a reply that answers nothing")
        # Where the judge gives no verdict, the constant answer gets the benefit of the doubt.
        passes = [self.score(case, Cell(reply=CONTROL_REPLY)).passed is not False for case in cases]
        passed = [number for number, did_pass in enumerate(passes) if did_pass]
        record = replace(report.judge, control_passes=passed, samples=list(self.samples))
        return replace(report, judge=record, commonest=Commonest(CONTROL_REPLY, len(passed), len(passes))), passes

    def _answer(self, request: Request, cell: Cell) -> str:
        # The model behind an endpoint can change unseen, so its answers serve only the study that asked for them.
        study = self._study_id if self.resolved.remote else None
        key = fingerprint([self._gateway.cache_key(self.resolved), study, request.model_dump(mode="json")])
        if (answer := cell.judgement.get(key, self._answers.get(key))) is None:
            if self.error:
                raise self.error
            self._target = self._target or self._gateway.prepare(self._job, self.resolved)
            (dialogue,) = send(self._job, self._target, [Dialogue(request)], JUDGE)
            answer = dialogue.last_run().text
        cell.judgement, self._answers[key] = {key: answer}, answer
        return answer


def open_judge(gateway: Gateway, job: Job, name: str | None, check: Check, study_id: str) -> Judge | None:
    """Returns the judge if the check needs one. It refuses a judge without that check, and that check without one."""
    if isinstance(check, JudgeCheck):
        if name is None:
            raise InputError("The check 'judge' needs a model that does the judging. Name one.", field="judge")
        return Judge(gateway, job, name, check, study_id)
    if name is not None:
        raise InputError("A judge needs a rubric. Use the check judge:RUBRIC, or leave the judge out.", field="check")
    return None


def with_doubts_about_judge(report: EvalReport) -> EvalReport:
    """Blames the judge, and not the cases or the models, if nothing wins because it passes almost any reply."""
    judge, control = report.judge, report.commonest
    if not (judge and control and report.complete and 2 * control.passed > control.total):
        return report
    if any(row.beats_constant for row in report.rows):
        return report
    evidence = f"It passed the fixed reply “{CONTROL_REPLY}” in {control.passed:,} of {control.total:,} cases."
    advice = "Write a stricter rubric, choose a stronger judge, or vote on the replies yourself."
    verdict = Verdict(
        "undecided", "No verdict: the judge also passes a reply that answers nothing.", (evidence,), (advice,)
    )
    missed = report.missed or ([verdict.headline] if "min_accuracy" in report.requirements else [])
    return report.concluded(verdict, leader=None, closest=report.featured, missed=missed)
