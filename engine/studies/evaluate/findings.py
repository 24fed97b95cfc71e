"""Sets the rows beside each other, the baseline and the requirements."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokenpace.engine.measures.checks.case_set import CaseSet
from tokenpace.engine.studies.bench.capacity import users_held
from tokenpace.engine.studies.evaluate.baseline import EvalBaseline
from tokenpace.engine.studies.evaluate.results import EvalReport, EvalRow, Flips, RowComparison
from tokenpace.engine.studies.evaluate.significance import discordant, paired_tests
from tokenpace.engine.studies.evaluate.tally import RowTally
from tokenpace.engine.studies.evaluate.verdict import requirements_missed, with_verdict


def so_far(report: EvalReport, tallies: Sequence[RowTally], cases: CaseSet) -> EvalReport:
    done, cells = sum(tally.done for tally in tallies), len(tallies) * cases.count
    reason = f"No verdict yet: {done:,} of {cells:,} replies are in."
    return replace(report, reason=reason, rows=[tally.row(cases.labels) for tally in tallies])


def concluded(
    report: EvalReport, tallies: Sequence[RowTally], cases: CaseSet, baseline: EvalBaseline | None
) -> EvalReport:
    rows = [tally.row(cases.labels) for tally in tallies]
    scored = [index for index, row in enumerate(rows) if row.total and not row.error]
    pairs = list(itertools.combinations(scored, 2))
    tests = paired_tests([(tallies[first].outcomes, tallies[second].outcomes) for first, second in pairs])
    changes = dict(zip(scored, baseline.changes([tallies[i] for i in scored]), strict=True)) if baseline else {}
    limit = report.requirements.get("max_p95_s")

    def judged(index: int, row: EvalRow) -> EvalRow:
        row = replace(
            row,
            flips=_flips(tallies[index], [tallies[other] for other in scored]) if index in scored else None,
            baseline=changes.get(index),
            users_held=users_held(row.capacity, limit) if row.capacity and limit else None,
        )
        return replace(row, missed=requirements_missed(row, report.requirements))

    report = replace(
        report,
        rows=list(itertools.starmap(judged, enumerate(rows))),
        comparisons=[RowComparison(*pair, test) for pair, test in zip(pairs, tests, strict=True)],
        complete=True,
    )
    constant = np.array(cases.has_commonest, dtype=np.int8)
    against_constant = paired_tests([(tally.outcomes, constant) for tally in tallies])
    return with_verdict(report, [test.significant and test.gained > test.lost for test in against_constant])


def _flips(tally: RowTally, tallies: Sequence[RowTally]) -> Flips | None:
    """Against the same model and prompt at the highest precision among the rows."""
    if tally.target.remote:
        return None
    kin = [t for t in tallies if (t.target.model, t.variant) == (tally.target.model, tally.variant)]
    reference = max(kin, key=lambda t: record.fidelity if (record := t.target.precision_record) else (0, 0))
    if reference is tally:
        return None
    _, gained, lost = discordant(tally.outcomes, reference.outcomes)
    return Flips(str(reference.target), lost, gained)
