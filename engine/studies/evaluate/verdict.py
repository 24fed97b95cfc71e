"""Turns an evaluation's rows into one answer: what to run, or why nothing can be recommended and what to try."""

import math
from dataclasses import replace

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
    return _Judge(report, leader).concluded()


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


class _Judge:
    """Rows are known by their positions in the report."""

    def __init__(self, report: EvalReport, leader: int | None) -> None:
        live = [i for i, row in enumerate(report.rows) if not (row.error or row.dropped)]
        self._misses = {i: requirements_missed(report.rows[i], report.requirements) for i in live}
        self._rows = [replace(row, missed=self._texts(i)) for i, row in enumerate(report.rows)]
        self._report, self._names = replace(report, rows=self._rows), report.row_names()
        self._tests = {(each.row, each.other): each.test for each in report.comparisons}
        self._live = [leader] if leader in live else live
        self._eligible = [i for i in self._live if not self._misses[i]]
        self._floor = report.requirements.get("min_accuracy", USUAL_MIN_ACCURACY)
        self._constant = report.commonest.passed / report.commonest.total if report.commonest else 0.0

    def concluded(self) -> EvalReport:
        useful = [i for i in self._eligible if self._rows[i].beats_constant and self._accuracy(i) >= self._floor]
        if not self._report.complete or not self._live:
            return self._incomplete()
        if useful:
            return self._chosen(useful)
        if self._eligible and not any(row.total for row in self._rows):
            return self._only_timed()
        promising = [i for i in self._eligible if self._is_promising(i)]
        return self._too_few_cases(min(promising, key=self._rank)) if promising else self._none()

    def _incomplete(self) -> EvalReport:
        stopped = [i for i, row in enumerate(self._rows) if row.error or not self._live]
        who = self._names[stopped[0]] if len(stopped) == 1 else f"{len(stopped)} of {len(self._rows)} rows"
        evidence = list(dict.fromkeys(self._rows[i].error or "" for i in stopped))[:3]
        best = min(self._live, key=self._rank, default=None)
        evidence += (
            [f"Of those that finished, {self._names[best]} {self._described(best)}."] if best is not None else []
        )
        advice = "Put that right and resume the evaluation, which asks only for the replies that are missing."
        verdict = Verdict("incomplete", f"No verdict: {who} did not finish.", tuple(evidence), (advice,))
        return self._report.concluded(verdict, complete=False, closest=best, missed=self._regressions())

    def _chosen(self, useful: list[int]) -> EvalReport:
        rows, names = self._rows, self._names
        ranked = sorted(useful, key=self._rank)

        def as_good(row: int, best: int) -> bool:
            return rows[row].passed == rows[best].passed or self._test(row, best).negligible

        pick, contenders = pick_winner(ranked, self._beats, as_good, self._cost)
        # Two wordings that cannot be told apart leave no doubt about which target to run.
        others = [i for i in contenders if (rows[i].target, rows[i].task) != (rows[pick].target, rows[pick].task)]
        rivals = [i for i in others if not (self._test(pick, i).negligible or self._cheaper(pick, i))]
        rest = sorted(self._misses.keys() - {pick}, key=lambda i: (bool(self._misses[i]), self._rank(i)))
        runner_up = next((i for i in (*rivals, *rest) if not self._misses[i]), None)
        changes = {"leader": pick, "runner_up": runner_up, "missed": self._regressions()}
        costs, excluded = f"It {self._costs(pick)}.", self._more_accurate_than(pick)
        if not rivals:
            headline = f"Run {names[pick]}: it gets {self._score(pick)}."
            verdict = Verdict("use", headline, (costs, *self._against(pick, runner_up), *excluded))
            return self._report.concluded(verdict, recommended=rows[pick].target, **changes)
        more = more_cases(self._test(pick, rivals[0]), len(self._tests))
        headline = f"No winner yet: these cases cannot tell {names[pick]} from {names[rivals[0]]}."
        evidence = [f"{names[i]} {self._described(i)}." for i in (pick, rivals[0])]
        verdict = Verdict(
            "undecided", headline, (*evidence, *excluded), (f"Add about {more:,} more cases to settle it.",)
        )
        return self._report.concluded(verdict, more_cases=more, **changes)

    def _only_timed(self) -> EvalReport:
        fastest = min(self._eligible, key=self._cost)
        headline = "No recommendation: the replies were only timed, since no case has an expected answer."
        evidence = f"{self._names[fastest]}{' is the fastest, and' * (len(self._eligible) > 1)} {self._costs(fastest)}."
        verdict = Verdict(
            "measured",
            headline,
            (evidence,),
            ("Add a column of expected answers, have a judge score the replies, or vote on them.",),
        )
        return self._report.concluded(verdict, leader=fastest)

    def _too_few_cases(self, best: int) -> EvalReport:
        headline = f"These cases are too few or too alike to recommend {self._names[best]}."
        evidence = (f"It {self._described(best)}.", *self._constant_answer(best), *self._more_accurate_than(best))
        verdict = Verdict("undecided", headline, evidence, ("Add more cases, with a variety of expected answers.",))
        return self._report.concluded(verdict, leader=best, missed=self._regressions())

    def _none(self) -> EvalReport:
        def distance(i: int) -> float:
            too_inaccurate = at_least_accurate(self._accuracy(i), max(self._floor, self._constant))
            others = [miss for miss in self._misses[i] if miss.name != "accuracy"]
            return shortfall(others + (too_inaccurate if self._rows[i].total else []))

        closest = min(self._live, key=lambda i: (distance(i), self._rank(i)))
        row, misses = self._rows[closest], self._misses[closest]
        who = f"The closest is {self._names[closest]}, which" if len(self._rows) > 1 else self._names[closest]
        evidence = [f"{who} {self._described(closest)}."]
        evidence += [f"It misses a requirement: {'; '.join(row.missed)}."] if misses else []
        evidence += [*self._constant_answer(closest), *self._more_accurate_than(closest)]
        steps = [miss.advice for miss in misses if miss.advice]
        if row.total and not (self._does_task(closest) and self._accuracy(closest) >= self._floor):
            steps.append(row.diagnosis or BETTER_METHOD)
        # A useless row must not pass the gate for another that has regressed, or does the task but misses a limit.
        regressed = [i for i in self._live if any(miss.name == "baseline" for miss in self._misses[i])]
        fails = not self._eligible or regressed or any(self._misses[i] and self._does_task(i) for i in self._live)
        missed = [self._line(i) for i in self._live if self._misses[i]] if fails else self._regressions()
        headline = f"None of these does your task{' within your requirements' * bool(misses)}."
        if closest in regressed:
            headline = f"{self._names[closest]} has regressed from the baseline."
        verdict = Verdict("reject", headline, tuple(evidence), tuple(dict.fromkeys(map(str, steps))))
        return self._report.concluded(verdict, closest=closest, missed=missed)

    def _does_task(self, i: int) -> bool:
        return self._is_promising(i) or (self._rows[i].beats_constant and self._accuracy(i) >= USUAL_MIN_ACCURACY)

    def _is_promising(self, i: int) -> bool:
        """Says whether a row looks good enough that only more cases could be missing."""
        leads = self._accuracy(i) - self._constant >= _PROMISING_LEAD or self._constant == 1
        return leads and self._accuracy(i) >= _PROMISING_ACCURACY

    def _regressions(self) -> list[str]:
        changes = ((i, self._rows[i].baseline) for i in self._misses)
        return [self._line(i) for i, change in changes if change and change.regressed and change.same_row]

    def _texts(self, i: int) -> list[str]:
        return [miss.text for miss in self._misses.get(i, ())]

    def _line(self, i: int) -> str:
        return f"{self._names[i]}: {'; '.join(self._texts(i))}."

    def _accuracy(self, i: int) -> float:
        return self._rows[i].accuracy or 0.0

    def _rank(self, i: int) -> tuple[object, ...]:
        return -self._rows[i].passed, self._cost(i)

    def _cost(self, i: int) -> tuple[float, float]:
        return self._rows[i].p50_s or math.inf, self._rows[i].process_memory_bytes or math.inf

    def _test(self, row: int, other: int) -> PairedTest:
        return self._tests[row, other] if row < other else self._tests[other, row].swapped()

    def _beats(self, row: int, other: int) -> bool:
        return row != other and self._test(row, other).clearly_better

    def _cheaper(self, i: int, other: int) -> bool:
        """Says whether a row is clearly faster or smaller than another, and not clearly worse in the other way."""
        return _saves(self._rows[i], self._rows[other]) and not _saves(self._rows[other], self._rows[i])

    def _score(self, i: int) -> str:
        row = self._rows[i]
        low, high = row.ci95 or (0, 1)
        return f"{row.passed:,} of {row.total:,} right ({row.accuracy:.0%}; likely {low:.0%} to {high:.0%})"

    def _costs(self, i: int) -> str:
        row = self._rows[i]
        parts = [f"answers 95% of requests within {format_seconds(row.p95_s)}"]
        parts += [f"needs {format_size(row.process_memory_bytes)}"] if row.process_memory_bytes else []
        parts += [f"serves {count(row.users_held, 'user')} at once within your limit"] if row.users_held else []
        return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))

    def _described(self, i: int) -> str:
        return f"gets {self._score(i)}, {self._costs(i)}" if self._rows[i].total else self._costs(i)

    def _against(self, pick: int, other: int | None) -> list[str]:
        if other is None:
            return ["No other row meets your requirements."] if len(self._misses) > 1 else []
        rival, test = self._rows[other], self._test(pick, other)
        said = f"The runner-up, {self._names[other]}, gets {rival.passed:,} right and {self._costs(other)}."
        if test.clearly_better:
            return [said, "It is clearly less accurate."]
        risk = count(max(0, math.ceil(-100 * test.ci95[0])), "point")
        return [said, f"The difference could be chance, and the choice risks at most {risk} of accuracy."]

    def _constant_answer(self, i: int) -> list[str]:
        if (commonest := self._report.commonest) is None or self._rows[i].beats_constant:
            return []
        constant = f"always answering “{commonest.answer[:40]}”, which gets {commonest.passed:,}"
        return [f"That is not clearly better than {constant}."]

    def _more_accurate_than(self, i: int) -> list[str]:
        best = min(self._misses, key=self._rank)
        if not self._misses[best] or self._rows[best].passed <= self._rows[i].passed:
            return []
        return [f"{self._names[best]} gets {self._rows[best].passed:,} right, but {self._misses[best][0].text}."]


def _saves(row: EvalRow, other: EvalRow) -> bool:
    own, theirs = row.p50_s or math.inf, other.p50_s or 0
    faster = theirs >= CLEARLY_CHEAPER * own and theirs - own >= _CLEARLY_FASTER_S
    return faster or (other.process_memory_bytes or 0) >= CLEARLY_CHEAPER * (row.process_memory_bytes or math.inf)
