"""The data model of a report, which the terminal, Markdown and HTML renderers share. All strings are plain text."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenpace.engine.analysis.verdict import Verdict
from tokenpace.engine.core.statistics import Interval


@dataclass(frozen=True)
class Named:
    """The name of a target, or of a row that runs it. It is drawn with that target's colour."""

    text: str
    target: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Table:
    """Rows under column headings, with notes below them. A table with no rows is left out."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    """A cell is text, or `Named`."""
    notes: Sequence[str] = ()
    detail: bool = False
    """The table holds secondary statistics, so HTML shows it collapsed."""


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    interval: Interval | None = None
    """The 95% interval of `y`."""
    label: str = ""


@dataclass(frozen=True)
class Series:
    """Points that share an entry in the legend, joined by a line. With a target, they take its colour."""

    name: str
    target: str | None
    points: Sequence[Point]


@dataclass(frozen=True)
class Guide:
    """A dashed line across a chart at some `x` or `y`, such as a limit."""

    label: str
    x: float | None = None
    y: float | None = None


@dataclass(frozen=True)
class Axis:
    """An axis, which starts at zero. With `share`, it runs from 0% to 100%."""

    title: str
    share: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    guides: Sequence[Guide] = ()
    note: str = ""


@dataclass(frozen=True)
class Bar:
    name: Named
    value: float
    text: str
    """The value as it is written beside the bar, with its unit."""
    interval: Interval | None = None


@dataclass(frozen=True)
class BarChart:
    title: str
    bars: Sequence[Bar]
    note: str = ""


@dataclass(frozen=True)
class Verbatim:
    """A text that is shown exactly, such as a prompt or a script. HTML shows it collapsed."""

    title: str
    text: str


@dataclass(frozen=True)
class CaseReply:
    """What one row of an evaluation answered to one case. `details` are shown when it is opened."""

    passed: bool | None
    text: str
    details: Sequence[Verbatim]
    run: str | None = None
    """The id of its run in the history."""


@dataclass(frozen=True)
class AnsweredCase:
    """One case with each row's answer. An answer is None if its row stopped before this case."""

    id: str
    text: str
    expected: str
    answers: Sequence[CaseReply | None]

    @property
    def fails(self) -> bool:
        return any(answer.passed is False for answer in self.answers if answer)

    @property
    def differs(self) -> bool:
        return len({answer.passed for answer in self.answers if answer}) > 1


@dataclass(frozen=True)
class AnswerGrid:
    """A grid with a line for each case and a column for each target. It may hold only some of the `total` cases."""

    names: Sequence[Named]
    cases: Sequence[AnsweredCase]
    total: int


@dataclass(frozen=True)
class Report:
    """A verdict and its evidence. The first table is the summary, and is also shown while a study runs."""

    title: str
    verdict: Verdict
    notices: Sequence[str] = ()
    tables: Sequence[Table] = ()
    charts: Sequence[Chart | BarChart] = ()
    listings: Sequence[Verbatim] = ()
    answers: AnswerGrid | None = None
    target: str | None = None
    """The target that the result leads to, which the page offers to open in Chat."""
