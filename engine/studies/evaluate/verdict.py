"""Turns an evaluation's rows into one answer: what to run, or why nothing can be recommended and what to try."""

import math
from dataclasses import dataclass, replace
from typing import Self

from tokenpace.engine.analysis.significance import PairedTest, more_cases
from tokenpace.engine.analysis.verdict import (
    Miss,
    Verdict,
    at_least_accurate,
    at_most,
    pick_winner,
    shortfall,
    within_memory,
)
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import count, format_seconds, format_size
from tokenpace.engine.studies.evaluate.records import EvalReport, EvalRow

USUAL_MIN_ACCURACY = 0.5
"""Unless the user sets a minimum, a row that is wrong more often than right does not do the task."""
CLEARLY_CHEAPER = 1.25
"""Rows are timed one after another, so a smaller ratio may be only the machine's drift."""
_CLEARLY_FASTER_S = 0.02
_PROMISING_ACCURACY, _PROMISING_LEAD = 0.7, 0.15
BETTER_METHOD = "Try examples in the prompt, a larger model, or tuning a task on these cases."


def with_verdict(report: EvalReport, leader: int | None = None) -> EvalReport:
    """Returns the report with its conclusion. A given `leader` is the only row that can be recommended."""
    report = _Decision(report, leader).concluded()
    control = report.commonest if report.judge and report.complete else None
    if not control or 2 * control.passed <= control.total or any(row.beats_constant for row in report.rows):
        return report
    # Nothing wins because the judge passes almost any reply, so neither the cases nor the models are to blame.
    headline = "No verdict: the judge also passes a reply that answers nothing."
    evidence = f"It passed the fixed reply “{control.answer}” in {control.passed:,} of {control.total:,} cases."
    advice = "Write a stricter rubric, choose a stronger judge, or vote on the replies yourself."
    missed = report.missed or ([headline] if "min_accuracy" in report.requirements else [])
    verdict = Verdict("undecided", headline, (evidence,), (advice,))
    return report.concluded(verdict, leader=None, closest=report.featured, missed=missed)


def requirements_missed(row: EvalRow, requirements: dict[str, float]) -> list[Miss]:
    slow = "Allow {} for a reply, or try shorter replies or a smaller model."
    limit, users = requirements.get("max_p95_s"), int(requirements.get("users", 1))
    misses = at_least_accurate(row.accuracy or 0, requirements.get("min_accuracy"))
    misses += at_most("p95", "p95", row.p95_s, limit, format_seconds, slow)
    if users > 1 or row.capacity:
        slowest = max(row.capacity, key=lambda level: level.p95_s or math.inf, default=None)
        label = f"with {count(slowest.users if slowest else users, 'user')} at once, p95"
        misses += at_most("users", label, slowest.p95_s if slowest else None, limit, format_seconds, slow)
    if row.task or not Target.recorded(row.target).remote:
        misses += within_memory(row.process_memory_bytes, requirements.get("max_memory"))
    if (change := row.baseline) and change.regressed:
        test = change.test
        text = f"accuracy regressed from the baseline, with {count(test.lost, 'case')} lost and {test.gained:,} gained"
        factor = 1 + (test.lost - test.gained) / test.cases
        misses.append(Miss("baseline", text, factor, "Look at the cases that were lost, and at what has changed."))
    return misses


@dataclass(eq=False)
class _Candidate:
    """A row that has finished, with its position and name in the report, and the requirements that it misses."""

    index: int
    name: str
    row: EvalRow
    misses: list[Miss]

    @property
    def accuracy(self) -> float:
        return self.row.accuracy or 0.0

    def cost(self) -> tuple[float, float]:
        return self.row.p50_s or math.inf, self.row.process_memory_bytes or math.inf

    def rank(self) -> tuple[object, ...]:
        return -self.row.passed, self.cost()

    def saves(self, other: Self) -> bool:
        """Says whether this row is clearly faster than `other`, or needs clearly less memory."""
        (own_s, own_bytes), their_s, their_bytes = self.cost(), other.row.p50_s or 0, other.row.process_memory_bytes
        faster = their_s >= CLEARLY_CHEAPER * own_s and their_s - own_s >= _CLEARLY_FASTER_S
        return faster or (their_bytes or 0) >= CLEARLY_CHEAPER * own_bytes

    def score_in_words(self) -> str:
        low, high = self.row.ci95 or (0, 1)
        return f"{self.row.passed:,} of {self.row.total:,} right ({self.accuracy:.0%}; likely {low:.0%} to {high:.0%})"

    def costs_in_words(self) -> str:
        row = self.row
        parts = [f"answers 95% of requests within {format_seconds(row.p95_s)}"]
        parts += [f"needs {format_size(row.process_memory_bytes)}"] if row.process_memory_bytes else []
        parts += [f"serves {count(row.users_held, 'user')} at once within your limit"] if row.users_held else []
        return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))

    def in_words(self) -> str:
        return f"gets {self.score_in_words()}, {self.costs_in_words()}" if self.row.total else self.costs_in_words()

    def misses_in_words(self) -> str:
        return "; ".join(miss.text for miss in self.misses)


class _Decision:
    """Works out which kind of verdict a report gets, and words it."""

    def __init__(self, report: EvalReport, leader: int | None) -> None:
        self._names, rows = report.row_names(), list(report.rows)
        self._finished = [
            _Candidate(index, self._names[index], row, requirements_missed(row, report.requirements))
            for index, row in enumerate(rows)
            if not (row.error or row.dropped)
        ]
        for each in self._finished:
            rows[each.index] = replace(each.row, missed=[miss.text for miss in each.misses])
        self._report = replace(report, rows=rows)
        self._tests = {(each.row, each.other): each.test for each in report.comparisons}
        self._live = [each for each in self._finished if each.index == leader] or self._finished
        self._eligible = [each for each in self._live if not each.misses]
        self._floor = report.requirements.get("min_accuracy", USUAL_MIN_ACCURACY)
        self._constant = report.commonest.passed / report.commonest.total if report.commonest else 0.0

    def concluded(self) -> EvalReport:
        if not self._report.complete or not self._live:
            return self._incomplete()
        if useful := [each for each in self._eligible if each.row.beats_constant and each.accuracy >= self._floor]:
            return self._chosen(sorted(useful, key=_Candidate.rank))
        if self._eligible and not any(row.total for row in self._report.rows):
            return self._only_timed(min(self._eligible, key=_Candidate.cost))
        promising = list(filter(self._is_promising, self._eligible))
        return self._too_few_cases(min(promising, key=_Candidate.rank)) if promising else self._none()

    def _incomplete(self) -> EvalReport:
        rows, best = self._report.rows, min(self._live, key=_Candidate.rank, default=None)
        stopped = [index for index, row in enumerate(rows) if row.error or not best]
        who = self._names[stopped[0]] if len(stopped) == 1 else f"{len(stopped)} of {len(rows)} rows"
        evidence = list(dict.fromkeys(rows[index].error or "" for index in stopped))[:3]
        evidence += [f"Of those that finished, {best.name} {best.in_words()}."] if best else []
        advice = "Put that right and resume the evaluation, which asks only for the replies that are missing."
        verdict = Verdict("incomplete", f"No verdict: {who} did not finish.", tuple(evidence), (advice,))
        return self._report.concluded(verdict, complete=False, closest=best and best.index, missed=self._regressions())

    def _chosen(self, ranked: list[_Candidate]) -> EvalReport:
        def beats(one: _Candidate, other: _Candidate) -> bool:
            return one is not other and self._test(one, other).clearly_better

        def as_good(one: _Candidate, best: _Candidate) -> bool:
            return one.row.passed == best.row.passed or self._test(one, best).negligible

        def is_rival(other: _Candidate) -> bool:
            # Two wordings that cannot be told apart leave no doubt about which target to run.
            if (other.row.target, other.row.task) == (pick.row.target, pick.row.task):
                return False
            return not (self._test(pick, other).negligible or (pick.saves(other) and not other.saves(pick)))

        pick, contenders = pick_winner(ranked, beats, as_good, _Candidate.cost)
        rivals = list(filter(is_rival, contenders))
        others = (each for each in self._finished if each is not pick and not each.misses)
        runner_up = rivals[0] if rivals else min(others, key=_Candidate.rank, default=None)
        changes = {"leader": pick.index, "runner_up": runner_up and runner_up.index, "missed": self._regressions()}
        if not rivals:
            evidence = (f"It {pick.costs_in_words()}.", *self._against(pick, runner_up), *self._ruled_out(pick))
            verdict = Verdict("use", f"Run {pick.name}: it gets {pick.score_in_words()}.", evidence)
            return self._report.concluded(verdict, recommended=pick.row.target, **changes)
        more = more_cases(self._test(pick, rivals[0]), len(self._tests))
        headline = f"No winner yet: these cases cannot tell {pick.name} from {rivals[0].name}."
        evidence = (*(f"{each.name} {each.in_words()}." for each in (pick, rivals[0])), *self._ruled_out(pick))
        verdict = Verdict("undecided", headline, evidence, (f"Add about {more:,} more cases to settle it.",))
        return self._report.concluded(verdict, more_cases=more, **changes)

    def _only_timed(self, fastest: _Candidate) -> EvalReport:
        headline = "No recommendation: the replies were only timed, since no case has an expected answer."
        who = f"{fastest.name} is the fastest, and" if len(self._eligible) > 1 else fastest.name
        evidence = f"{who} {fastest.costs_in_words()}."
        advice = "Add a column of expected answers, have a judge score the replies, or vote on them."
        return self._report.concluded(Verdict("measured", headline, (evidence,), (advice,)), leader=fastest.index)

    def _too_few_cases(self, best: _Candidate) -> EvalReport:
        headline = f"These cases are too few or too alike to recommend {best.name}."
        evidence = (f"It {best.in_words()}.", *self._constant_answer(best), *self._ruled_out(best))
        verdict = Verdict("undecided", headline, evidence, ("Add more cases, with a variety of expected answers.",))
        return self._report.concluded(verdict, leader=best.index, missed=self._regressions())

    def _none(self) -> EvalReport:
        def distance(each: _Candidate) -> tuple[object, ...]:
            too_inaccurate = at_least_accurate(each.accuracy, max(self._floor, self._constant))
            others = [miss for miss in each.misses if miss.name != "accuracy"]
            return shortfall(others + (too_inaccurate if each.row.total else [])), each.rank()

        closest = min(self._live, key=distance)
        who = f"The closest is {closest.name}, which" if len(self._names) > 1 else closest.name
        evidence = [f"{who} {closest.in_words()}."]
        evidence += [f"It misses a requirement: {closest.misses_in_words()}."] if closest.misses else []
        evidence += [*self._constant_answer(closest), *self._ruled_out(closest)]
        steps = [miss.advice for miss in closest.misses if miss.advice]
        if closest.row.total and not (self._does_task(closest) and closest.accuracy >= self._floor):
            steps.append(closest.row.diagnosis or BETTER_METHOD)
        # The gate fails if any row has regressed, or does the task but misses a limit, even if a useless row fits.
        missing = [each for each in self._live if each.misses]
        regressed = [each for each in missing if each.row.baseline and each.row.baseline.regressed]
        fails = not self._eligible or regressed or any(map(self._does_task, missing))
        missed = [f"{each.name}: {each.misses_in_words()}." for each in missing] if fails else self._regressions()
        headline = f"None of these does your task{' within your requirements' if closest.misses else ''}."
        if closest in regressed:
            headline = f"{closest.name} has regressed from the baseline."
        verdict = Verdict("reject", headline, tuple(evidence), tuple(dict.fromkeys(map(str, steps))))
        return self._report.concluded(verdict, closest=closest.index, missed=missed)

    def _does_task(self, each: _Candidate) -> bool:
        return self._is_promising(each) or (each.row.beats_constant and each.accuracy >= USUAL_MIN_ACCURACY)

    def _is_promising(self, each: _Candidate) -> bool:
        """Says whether a row scores so well that more cases would probably confirm it."""
        leads = each.accuracy - self._constant >= _PROMISING_LEAD or self._constant == 1
        return leads and each.accuracy >= _PROMISING_ACCURACY

    def _regressions(self) -> list[str]:
        own = (each for each in self._finished if each.row.baseline and each.row.baseline.same_row)
        return [f"{e.name}: {e.misses_in_words()}." for e in own if any(miss.name == "baseline" for miss in e.misses)]

    def _test(self, one: _Candidate, other: _Candidate) -> PairedTest:
        return self._tests.get((one.index, other.index)) or self._tests[other.index, one.index].swapped()

    def _against(self, pick: _Candidate, other: _Candidate | None) -> list[str]:
        if other is None:
            return ["No other row meets your requirements."] if len(self._finished) > 1 else []
        said = f"The runner-up, {other.name}, gets {other.row.passed:,} right and {other.costs_in_words()}."
        if (test := self._test(pick, other)).clearly_better:
            return [said, "It is clearly less accurate."]
        risk = count(max(0, math.ceil(-100 * test.ci95[0])), "point")
        return [said, f"The difference could be chance, and the choice risks at most {risk} of accuracy."]

    def _constant_answer(self, each: _Candidate) -> list[str]:
        if (commonest := self._report.commonest) is None or each.row.beats_constant:
            return []
        constant = f"always answering “{commonest.answer[:40]}”, which gets {commonest.passed:,}"
        return [f"That is not clearly better than {constant}."]

    def _ruled_out(self, chosen: _Candidate) -> list[str]:
        """Names the most accurate row, if it beats the chosen one but misses a requirement."""
        best = min(self._finished, key=_Candidate.rank)
        if not best.misses or best.row.passed <= chosen.row.passed:
            return []
        return [f"{best.name} gets {best.row.passed:,} right, but {best.misses[0].text}."]
