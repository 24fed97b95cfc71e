"""From the rows to one answer: what to run, or why that cannot be said yet."""

import math
from dataclasses import replace

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import count, format_seconds, format_size
from tokenpace.engine.studies.evaluate.results import EvalReport, EvalRow, PairedTest
from tokenpace.engine.studies.evaluate.significance import NEGLIGIBLE, more_cases

CLEARLY_CHEAPER = 1.25
"""Rows are timed one after another, so a smaller ratio may be only the machine's drift."""
_CLEARLY_FASTER_S = 0.02


def row_names(report: EvalReport, palette: Palette | None = None) -> list[str]:
    palette = palette or Palette(row.target for row in report.rows)
    return [
        palette.name(row.target) + (f", prompt {row.variant_name}" if row.variant_name else "") for row in report.rows
    ]


def requirements_missed(row: EvalRow, requirements: dict[str, float]) -> list[str]:
    if row.error:
        return [f"it did not run ({row.error.rstrip('.')})"]
    missed = []
    if (least := requirements.get("min_accuracy")) and (row.accuracy or 0) < least:
        missed.append(f"accuracy {row.accuracy or 0:.1%} is under the minimum of {least:.1%}")
    if (longest := requirements.get("max_p95_s")) and (row.p95_s is None or row.p95_s > longest):
        missed.append(f"p95 {format_seconds(row.p95_s)} is over the limit of {format_seconds(longest)}")
    if (most := requirements.get("max_memory")) and not Target.recorded(row.target).remote:
        if row.process_memory_bytes is None:
            missed.append(f"memory could not be measured against the limit of {format_size(most)}")
        elif row.process_memory_bytes > most:
            missed.append(f"memory {format_size(row.process_memory_bytes)} is over the limit of {format_size(most)}")
    if (change := row.baseline) and change.regressed:
        test = change.test
        missed.append(
            f"accuracy regressed from the baseline, with {count(test.lost, 'case')} lost and {test.gained:,} gained "
            f"(p = {test.p_value:.2g})"
        )
    return missed


def with_verdict(report: EvalReport, beats_commonest: list[bool]) -> EvalReport:
    return _Judge(report, beats_commonest).verdict()


class _Judge:
    def __init__(self, report: EvalReport, beats_commonest: list[bool]) -> None:
        self._report, self._rows, self._names = report, report.rows, row_names(report)
        self._beats_commonest = beats_commonest
        self._tests = {(each.row, each.other): each.test for each in report.comparisons}
        self._eligible = [index for index, row in enumerate(self._rows) if not row.missed]

    def verdict(self) -> EvalReport:
        rows, eligible = self._rows, self._eligible
        regressed = [
            i for i, row in enumerate(rows) if row.baseline and row.baseline.regressed and row.baseline.same_row
        ]
        missed = [
            f"{self._names[i]}: {'; '.join(rows[i].missed)}." for i in (regressed if eligible else range(len(rows)))
        ]
        if not eligible:
            closest = min(range(len(rows)), key=lambda i: (bool(rows[i].error), len(rows[i].missed), -rows[i].passed))
            reason = (
                f"Nothing meets your requirements. The closest is {self._names[closest]}: "
                f"{'; '.join(rows[closest].missed)}."
            )
            return replace(self._report, reason=reason, missed=missed)
        ranked = sorted(eligible, key=lambda i: (-rows[i].passed, self._cost(i)))
        top = ranked[0]
        level = [i for i in ranked if i == top or not self._beats(top, i)]
        pick = min((i for i in level if rows[i].passed == rows[top].passed or self._as_good(i, top)), key=self._cost)
        # Two wordings that cannot be told apart leave no doubt about which target to run.
        others = [i for i in level if rows[i].target != rows[pick].target]
        rivals = [i for i in others if not (self._as_good(pick, i) or self._cheaper(pick, i))]
        runner_up = next((i for i in (*rivals, *ranked) if i != pick), None)
        report = replace(self._report, leader=pick, runner_up=runner_up, missed=missed)
        if not rivals:
            reason = f"Run {self._names[pick]}: it {self._described(pick)}{self._against(pick, runner_up)}."
            return replace(report, recommended=rows[pick].target, reason=reason + self._caveats(pick))
        rival = rivals[0]
        if not rows[pick].total:
            reason = f"No winner: {self._names[pick]} and {self._names[rival]} cost about the same"
            return replace(report, reason=f"{reason}. The first {self._described(pick)}.{self._caveats(pick)}")
        more = more_cases(self._test(pick, rival), len(self._tests))
        reason = (
            f"No winner yet: {self._names[pick]} got {self._score(pick)} and {self._names[rival]} got "
            f"{rows[rival].passed:,}, which these cases cannot tell apart; "
            f"about {more:,} more cases would settle it. Until then the first is the safest choice: "
            f"it {self._costs(pick)}."
        )
        return replace(report, reason=reason + self._caveats(pick), more_cases=more)

    def _test(self, row: int, other: int) -> PairedTest:
        if (row, other) in self._tests:
            return self._tests[row, other]
        test = self._tests[other, row]
        return replace(test, gained=test.lost, lost=test.gained, ci95=(-test.ci95[1], -test.ci95[0]))

    def _beats(self, row: int, other: int) -> bool:
        return bool(self._tests) and (test := self._test(row, other)).significant and test.gained > test.lost

    def _as_good(self, row: int, other: int) -> bool:
        """Any difference between them is shown to be negligible."""
        return bool(self._tests) and row != other and max(map(abs, self._test(row, other).ci95)) <= NEGLIGIBLE

    def _cost(self, index: int) -> tuple[int, float, float]:
        row = self._rows[index]
        return row.errors, row.p50_s or math.inf, row.process_memory_bytes or math.inf

    def _cheaper(self, index: int, other_index: int) -> bool:
        """Clearly so in time or in memory, and not clearly dearer in the other."""
        row, other = self._rows[index], self._rows[other_index]
        return (_faster(row, other) or _smaller(row, other)) and not (_faster(other, row) or _smaller(other, row))

    def _score(self, index: int) -> str:
        row = self._rows[index]
        low, high = row.ci95 or (0, 1)
        return f"{row.passed:,} of {row.total:,} right ({row.accuracy:.0%}; likely {low:.0%} to {high:.0%})"

    def _costs(self, index: int) -> str:
        row = self._rows[index]
        parts = [f"answers 95% of requests within {format_seconds(row.p95_s)}"]
        parts += [f"needs {format_size(row.process_memory_bytes)}"] if row.process_memory_bytes else []
        parts += [f"holds {count(row.users_held, 'user')} within your limit"] if row.users_held is not None else []
        return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))

    def _described(self, index: int) -> str:
        score = f"gets {self._score(index)}, " if self._rows[index].total else ""
        return f"{score}{self._costs(index)}"

    def _against(self, pick: int, other: int | None) -> str:
        if other is None:
            return "; no other meets your requirements" if len(self._rows) > 1 else ""
        row, rival = self._rows[pick], self._rows[other]
        costs = [
            format_seconds(rival.p95_s),
            *([format_size(rival.process_memory_bytes)] if rival.process_memory_bytes else []),
        ]
        said = f"; the runner-up, {self._names[other]}, takes {' and '.join(costs)}"
        if not row.total:
            return said
        if self._beats(pick, other):
            return f"{said} and is clearly less accurate, with {rival.passed:,} right"
        either = "either prompt will do" if rival.target == row.target else "the choice is by cost"
        loss = max(0, math.ceil(-100 * self._test(pick, other).ci95[0]))
        test = self._test(pick, other)
        unsettled = not self._as_good(pick, other)
        settling = f" (about {more_cases(test, len(self._tests)):,} more cases would settle it)" if unsettled else ""
        return (
            f"{said} and gets {rival.passed:,} right, which these cases cannot tell apart{settling}, so {either}, "
            f"at the risk of up to {count(loss, 'point')} of accuracy"
        )

    def _caveats(self, pick: int) -> str:
        row, commonest = self._rows[pick], self._report.commonest
        if commonest is None:
            return " No case has an expected answer, so the replies were only timed."
        said = ""
        best = max(range(len(self._rows)), key=lambda i: (not self._rows[i].error, self._rows[i].passed))
        if best not in self._eligible and self._rows[best].passed > row.passed:
            said = f" {self._names[best]} gets {self._rows[best].passed:,} right, but {self._rows[best].missed[0]}."
        if commonest.passed > 1 and not self._beats_commonest[pick]:
            said += (
                f" It is not clearly better than always answering “{commonest.answer[:40]}”, which gets "
                f"{commonest.passed:,}."
            )
        return said


def _faster(row: EvalRow, other: EvalRow) -> bool:
    own, theirs = row.p50_s or math.inf, other.p50_s or 0
    return theirs >= CLEARLY_CHEAPER * own and theirs - own >= _CLEARLY_FASTER_S


def _smaller(row: EvalRow, other: EvalRow) -> bool:
    return (other.process_memory_bytes or 0) >= CLEARLY_CHEAPER * (row.process_memory_bytes or math.inf)
