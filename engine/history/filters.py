"""The filters that select runs, and the values that they can be set to."""

import json
import re
from dataclasses import dataclass
from datetime import date, datetime, time
from typing import Any, Self
from zoneinfo import ZoneInfo

import sqlalchemy as sa
from pydantic import Field, ValidationInfo, field_validator, model_validator

from tokenpace.engine.core.machine import describe_machine
from tokenpace.engine.core.validation import Text, Validated
from tokenpace.engine.history.schema import runs, series
from tokenpace.engine.history.series import CONDITIONS

YEARS = range(1971, 3000)  # the years that every operating system can convert to local time
_VERSION = re.compile(r"\s*([^=\s]+)(?:\s*==?\s*|\s+)([^=\s]\S*)\s*")
_CLOCK = re.compile(r"[T ](\d\d(?::?\d\d){0,2})(?![\d:.,])", re.IGNORECASE)
_LAST = {"minute": 59, "second": 59, "microsecond": 999_999}


class RunFilter(Validated):
    """Selects the runs that meet every field that is given. docs/history.md describes them."""

    target: Text | None = None
    targets: tuple[Text, ...] = ()
    machine: Text | None = None
    session: Text | None = None
    kind: Text | None = None
    workload: Text | None = None
    version: Text | None = None
    condition: Text | None = None
    without_conditions: tuple[Text, ...] = ()
    min_prompt_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    max_prompt_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    zone: ZoneInfo | None = None
    """The time zone of `since` and `until`, unless they name their own. None means this machine's."""
    since: datetime | None = None
    until: datetime | None = None
    owner: Text | None = None
    of_visitors: bool = False

    @field_validator("since", "until", mode="before")
    @classmethod
    def _moment(cls, value: Any, field: ValidationInfo) -> Any:
        if isinstance(value, str):
            value = _parse_moment(value.strip(), last=field.field_name == "until")
        if not isinstance(value, date):
            return value
        if value.year not in YEARS:
            raise ValueError(f"The year must be from {YEARS[0]} to {YEARS[-1]}")
        if not isinstance(value, datetime):
            value = datetime.combine(value, time.min if field.field_name == "since" else time.max)
        return (value if value.tzinfo else value.replace(tzinfo=field.data.get("zone"))).astimezone()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.since and self.until and self.since > self.until:
            raise ValueError("The first date is after the last. Swap them")
        for condition in filter(None, (self.condition, *self.without_conditions)):
            if condition not in CONDITIONS:
                raise ValueError(f"There is no condition {condition!r}. Use {', '.join(CONDITIONS)}")
        if self.version and not _VERSION.fullmatch(self.version):
            raise ValueError(f"{self.version!r} is not a library and a version. Write it as torch=2.14")
        return self

    def of_series(self, connection: sa.Connection) -> list[sa.ColumnElement[bool]]:
        """Returns the WHERE clauses for the `series` table."""
        column = series.c
        machine = describe_machine()["id"] if self.machine == "this" else self.machine
        exact = {"machine": machine, "session": self.session, "kind": self.kind, "workload": self.workload}
        clauses = [column[name] == value for name, value in exact.items() if value]
        if self.target:
            clauses.append(column.target.icontains(self.target, autoescape=True))
        if self.targets:
            clauses.append(column.target.in_(self.targets))
        if self.condition:
            clauses.append(column.condition.contains(self.condition))
        clauses += [~column.condition.contains(condition) for condition in self.without_conditions]
        if self.version:
            known = connection.scalars(sa.select(column.versions).distinct())
            clauses.append(column.versions.in_([text for text in known if self._has_version(json.loads(text))]))
        return clauses

    def of_runs(self) -> list[sa.ColumnElement[bool]]:
        """Returns the WHERE clauses for the `runs` table."""
        clauses: list[sa.ColumnElement[bool]] = []
        # The owner is looked up in its index, since reading it from a row would read the row's long texts first.
        other = runs.alias()
        if self.owner is not None:
            clauses.append(runs.c.id.in_(sa.select(other.c.id).where(other.c.owner == self.owner)))
        if self.of_visitors:
            clauses.append(runs.c.id.not_in(sa.select(other.c.id).where(other.c.owner.is_(None))))
        if self.min_prompt_tokens is not None:
            clauses.append(runs.c.prompt_tokens >= self.min_prompt_tokens)
        if self.max_prompt_tokens is not None:
            clauses.append(runs.c.prompt_tokens <= self.max_prompt_tokens)
        if self.since:
            clauses.append(runs.c.created_at >= self.since)
        if self.until:
            clauses.append(runs.c.created_at <= self.until)
        return clauses

    def _has_version(self, versions: dict[str, str]) -> bool:
        """Matches by whole parts of a version: 2.14 matches 2.14.1 and 2.14+cpu, and 2.1 matches neither."""
        library, wanted = _VERSION.findall(self.version or "")[0]
        found = {name.lower(): version for name, version in versions.items()}.get(library.lower(), "")
        return bool(re.match(rf"{re.escape(wanted)}($|[.+-])", found))


@dataclass(frozen=True)
class Choices:
    """The values that each filter can be set to."""

    targets: list[str]
    """The targets, in the order in which they first ran."""
    machines: dict[str, str]
    """Each machine's processor, by the machine's id."""
    sessions: dict[str, datetime]
    """When each session began, newest first."""
    kinds: list[str]
    workloads: list[str]
    versions: list[str]


def read_choices(connection: sa.Connection, wanted: RunFilter) -> Choices:
    own = sa.select(runs.c.created_at).where(runs.c.series == series.c.id, *wanted.of_runs())
    began = own.order_by(runs.c.created_at).limit(1).scalar_subquery().label("began")
    rows = [row for row in connection.execute(sa.select(series, began).order_by(began)) if row.began]
    sessions = {row.session: row.began for row in reversed(rows)}
    versions = {pair for text in {row.versions for row in rows} for pair in json.loads(text).items()}
    return Choices(
        targets=list(dict.fromkeys(row.target for row in rows)),
        machines={row.machine: row.hardware for row in rows if row.machine},
        sessions=dict(sorted(sessions.items(), key=lambda item: item[1], reverse=True)),
        kinds=sorted({row.kind for row in rows}),
        workloads=sorted({row.workload for row in rows} - {""}),
        versions=[f"{name}={version}" for name, version in sorted(versions)],
    )


def _parse_moment(text: str, last: bool) -> date | None:
    """Parses a date or a time. With `last`, a time is rounded up: 16:32 becomes 16:32:59.999999."""
    if not text:
        return None
    try:
        if len(text) <= len("2026-12-31"):
            return date.fromisoformat(text)
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text[:40]!r} is not a date. Write it as 2026-12-31, or 2026-12-31 14:30") from None
    clock = _CLOCK.search(text)
    unsaid = list(_LAST.items())[len(clock[1].replace(":", "")) // 2 - 1 :] if last and clock else []
    return moment.replace(**dict(unsaid))  # type: ignore[arg-type]
