"""Blind votes on an evaluation's replies. They take the place of scores, and the verdict is worked out again."""

import random
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from tokenpace.engine.analysis.significance import UNCHECKED
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.units import count
from tokenpace.engine.datasets.cells import as_text
from tokenpace.engine.studies.evaluate.records import EvalCase, EvalReport
from tokenpace.engine.studies.evaluate.verdict import with_verdict
from tokenpace.engine.studies.studies import Studies
from tokenpace.engine.studies.study import Study

TRUSTED_AGREEMENT, ENOUGH_TO_DISTRUST = 0.7, 10
"""A judge that agrees with less than this share of at least this many votes is set aside."""


@dataclass(frozen=True)
class Ballot:
    """One case and its replies, shuffled and without names. Rows that gave the same reply share one entry."""

    case: int
    prompt: str
    reference: str
    """The case's expected answer, if it has one."""
    replies: tuple[str, ...]
    voted: int
    """How many cases have a vote already."""
    total: int


def next_ballot(studies: Studies, study_id: str) -> Ballot | None:
    """Returns a case that has no vote yet. The order is random, so that the cases voted on are a fair sample."""
    study, report = _open(studies, study_id)
    order = random.Random(study_id).sample(range(report.case_count), report.case_count)
    if (case := next((number for number in order if number not in report.votes), None)) is None:
        return None
    cells, replies = _replies(study, case)
    reference = "" if cells[0].expected is None else as_text(cells[0].expected)
    return Ballot(case, cells[0].prompt, reference, tuple(replies), len(report.votes), report.case_count)


def cast_vote(studies: Studies, study_id: str, case: int, good: Collection[int]) -> EvalReport:
    """Records which of a ballot's replies are good, by their positions, and returns the report with that counted."""
    study, report = _open(studies, study_id)
    if case not in range(report.case_count):
        raise InputError(f"This evaluation has {count(report.case_count, 'case')}. Vote on one of those.")
    cells, replies = _replies(study, case)
    if not set(good) <= set(range(len(replies))):
        raise InputError(f"This case has {len(replies)} different replies. Vote for some of those, or for none.")
    vote = [replies.index(_shown(cell)) in good for cell in cells]
    judged = np.full((len(report.rows), report.case_count), UNCHECKED, dtype=np.int8)
    for item in study.items.each() if report.judge else ():
        judged[item.column, item.row] = UNCHECKED if item.content["passed"] is None else item.content["passed"]
    amended = studies.amend(study_id, lambda old: _with_votes(replace(old, votes=old.votes | {case: vote}), judged))
    return amended.result()


def votable(study: Study[EvalReport]) -> EvalReport:
    """Returns a study's result so far, and refuses a study that will take no votes."""
    if study.kind != "evaluate" or not (study.latest and study.latest.takes_votes):
        raise InputError("Votes are for an evaluation whose cases have no exact answers, and this is not one.")
    return study.latest


def _open(studies: Studies, study_id: str) -> tuple[Study[EvalReport], EvalReport]:
    study = studies.open(study_id)
    report = votable(study)
    if not (study.done and report.complete):
        raise InputError("This evaluation has not finished. Wait for it or resume it, and then vote.")
    return study, report


def _replies(study: Study[EvalReport], case: int) -> tuple[list[EvalCase], list[str]]:
    """Returns a case's cell in each row, and their different replies in the order of the ballot."""
    cells = [EvalCase.of(item) for row in study.items.page(case, 1) for item in row]
    replies = sorted(set(map(_shown, cells)))
    random.Random(f"{study.id} {case}").shuffle(replies)
    return cells, replies


def _shown(cell: EvalCase) -> str:
    return "\n".join([cell.reply.strip(), *map(as_text, cell.tool_calls)]).strip()


def _with_votes(report: EvalReport, judged: np.ndarray) -> EvalReport:
    """Scores each case by its vote or, if it has none, by the judge. `judged` is [rows, cases]."""
    voted, votes = list(report.votes), np.array(list(report.votes.values()), dtype=np.int8).T
    outcomes, constant = judged.copy(), np.zeros(report.case_count, dtype=np.int8)
    description = f"A reply passes if you voted it good. You have voted on {count(len(voted), 'case')}."
    warnings = [notice for notice in report.warnings if notice.code != "judge_set_aside"]
    if judge := report.judge:
        agreed, compared = int((judged[:, voted] == votes).sum()), votes.size
        trusted = compared < ENOUGH_TO_DISTRUST or agreed >= TRUSTED_AGREEMENT * compared
        judge = replace(judge, agreed=agreed, compared=compared, trusted=trusted)
        agreement = f"The judge agrees with you on {agreed:,} of {compared:,} replies ({agreed / compared:.0%})"
        description += f" {agreement}, and scores the other cases." if trusted else f" {agreement}."
        if trusted:
            constant[[case for case in judge.control_passes if case not in report.votes]] = 1
        else:
            outcomes[:] = UNCHECKED
            warnings.append(Notice(f"{agreement}, so only your votes count.", "judge_set_aside", field="judge"))
    outcomes[:, voted] = votes
    rows = [
        replace(row.scored(own), confusion=None, diagnosis=None, flips=None)
        for row, own in zip(report.rows, outcomes, strict=True)
    ]
    commonest = report.commonest if judge and judge.trusted else None
    report = replace(
        report,
        rows=rows,
        judge=judge,
        warnings=warnings,
        check=report.check if judge else "votes",
        check_description=description,
        commonest=commonest and replace(commonest, passed=int(constant.sum())),
    )
    undecided = replace(report, recommended=None, leader=None, runner_up=None, closest=None, more_cases=None, missed=[])
    return with_verdict(undecided.with_tests(dict(enumerate(outcomes)), constant))
