"""An earlier evaluation's answers, set beside this one's case by case."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import read_text
from tokenpace.engine.core.validation import explain
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.datasets.cells import as_text, folded
from tokenpace.engine.studies.evaluate.results import BaselineChange
from tokenpace.engine.studies.evaluate.significance import UNCHECKED, Outcomes, paired_tests
from tokenpace.engine.studies.evaluate.tally import RowTally


class _EarlierCase(BaseModel):
    id: Any
    expected: Any
    passed: bool | None


class _EarlierRow(BaseModel):
    target: str
    variant: str
    cases: list[_EarlierCase]


class _EarlierReport(BaseModel):
    rows: list[_EarlierRow] = Field(min_length=1)
    leader: int | None = None


class EvalBaseline:
    def __init__(self, path: Path, cases: Iterable[Case]) -> None:
        try:
            report = _EarlierReport.model_validate_json(read_text(path))
        except ValidationError as error:
            raise InputError(
                f"{path.name} is not what `tokenpace eval --json` printed: {explain(error)[:200]}"
            ) from None  # its traceback would quote the replies
        places = {key: number for number, key in enumerate(_keys(cases))}
        self._rows: dict[tuple[str, str], Outcomes] = {}
        for row in report.rows:
            outcomes = np.full(len(places), UNCHECKED, dtype=np.int8)
            for key, case in zip(_keys(row.cases), row.cases, strict=True):
                if key in places and case.passed is not None:
                    outcomes[places[key]] = case.passed
            if (outcomes != UNCHECKED).any():
                self._rows[row.target, row.variant] = outcomes
        if not self._rows:
            raise InputError(f"{path.name} has none of these cases, by id and expected answer. Make a new baseline.")
        names = {number: (row.target, row.variant) for number, row in enumerate(report.rows)}
        best = max(self._rows, key=lambda name: int((self._rows[name] == 1).sum()))
        self._best = (
            leader
            if (leader := names.get(report.leader or 0, best)) in self._rows and report.leader is not None
            else best
        )
        shared = int((self._rows[self._best] != UNCHECKED).sum())
        self.notes = [f"The baseline has {shared:,} of these {len(places):,} cases."] if shared < len(places) else []

    def changes(self, tallies: Sequence[RowTally]) -> list[BaselineChange]:
        """A row that is new, such as another precision or wording, stands against what the baseline would run."""
        own = [(str(tally.target), tally.variant) for tally in tallies]
        names = [name if name in self._rows else self._best for name in own]
        tests = paired_tests([(tally.outcomes, self._rows[name]) for tally, name in zip(tallies, names, strict=True)])
        return [BaselineChange(*name, name == mine, test) for name, mine, test in zip(names, own, tests, strict=True)]


def _keys(cases: Iterable[Case | _EarlierCase]) -> Iterator[tuple[int, int]]:
    seen = Counter[int]()
    for case in cases:
        seen[key := hash((as_text(case.id), folded(case.expected)))] += 1
        yield key, seen[key]
