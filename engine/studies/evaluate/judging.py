"""Runs an evaluation's judge, after all of the timing."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tokenpace.engine.core.errors import ContextLengthError, InputError, ModelError, TokenpaceError
from tokenpace.engine.core.policy import JUDGE
from tokenpace.engine.core.request import Request
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.grid.cache import fingerprint
from tokenpace.engine.grid.cells import Cell
from tokenpace.engine.grid.gateway import PreparedTarget
from tokenpace.engine.grid.sending import Dialogue, send
from tokenpace.engine.measures.checks.base import Check, ModelOutput, Score
from tokenpace.engine.measures.checks.judge import JudgeCheck
from tokenpace.engine.serving.remote.failures import EndpointFault
from tokenpace.engine.studies.evaluate.records import CONTROL_REPLY, Judgement, JudgeRecord
from tokenpace.engine.studies.kind import StudyContext

_SAMPLES_OF_A_KIND = 2


class Judge:
    """Has a model score replies. Once that model has failed for good, `error` says why and nothing more is sent."""

    def __init__(self, context: StudyContext[Any], name: str, check: JudgeCheck) -> None:
        self._gateway, self._job, self._check = context.gateway, context.job, check
        self._resolved = context.gateway.resolve(name)
        if self._resolved.target.task is not None:
            raise InputError("A saved task cannot be a judge. Choose a model or an endpoint.", field="judge")
        # The model behind an endpoint can change unseen, so its answers serve only the study that asked for them.
        self._study_id = context.folder.name if self._resolved.remote else None
        self.record = JudgeRecord(str(self._resolved.target), check.argument.strip())
        self.error: TokenpaceError | None = None
        self._target: PreparedTarget | None = None
        self._answers: dict[str, str] = {}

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

    def keep_sample(self, row: int, case: Case, score: Score) -> None:
        """Keeps a score as a sample for the report, up to two passes and two failures for each row."""
        alike = sum((each.row, each.passed) == (row, score.passed) for each in self.record.samples)
        if score.passed is not None and alike < _SAMPLES_OF_A_KIND:
            sample = Judgement(row, str(case.id), score.passed, score.reason)
            self.record = replace(self.record, samples=[*self.record.samples, sample])

    def try_control_reply(self, cases: Iterable[Case]) -> list[bool]:
        """Returns whether the judge passes `CONTROL_REPLY` in each case. No verdict counts as a pass."""
        self._job.report("judge", "Testing the judge with a reply that answers nothing")
        passes = [self.score(case, Cell(reply=CONTROL_REPLY)).passed is not False for case in cases]
        self.record = replace(self.record, control_passes=[number for number, passed in enumerate(passes) if passed])
        return passes

    def _answer(self, request: Request, cell: Cell) -> str:
        key = fingerprint([self._gateway.cache_key(self._resolved), self._study_id, request.model_dump(mode="json")])
        if (answer := cell.judgement.get(key, self._answers.get(key))) is None:
            if self.error:
                raise self.error
            self._target = self._target or self._gateway.prepare(self._job, self._resolved)
            (dialogue,) = send(self._job, self._target, [Dialogue(request)], JUDGE)
            answer = dialogue.last_run().text
        cell.judgement, self._answers[key] = {key: answer}, answer
        return answer


def open_judge(context: StudyContext[Any], name: str | None, check: Check) -> Judge | None:
    """Returns the judge if the check needs one. It raises if only one of a judge and the `judge` check is given."""
    if isinstance(check, JudgeCheck):
        if name is None:
            raise InputError("The check 'judge' needs a model that does the judging. Name one.", field="judge")
        return Judge(context, name, check)
    if name is not None:
        raise InputError("A judge needs a rubric. Use the check judge:RUBRIC, or leave the judge out.", field="check")
    return None
