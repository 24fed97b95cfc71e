"""What the filters can be set to."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime

import sqlalchemy as sa

from tokenpace.engine.history.filters import RunFilter
from tokenpace.engine.history.schema import runs, series


@dataclass(frozen=True)
class Choices:
    targets: list[str]
    """In the order in which they first ran."""
    machines: dict[str, str]
    """Each one's processor, by id."""
    sessions: dict[str, datetime]
    """When each began, newest first."""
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
        sessions={
            session: moment.replace(tzinfo=UTC)
            for session, moment in sorted(sessions.items(), key=lambda item: item[1], reverse=True)
        },
        kinds=sorted({row.kind for row in rows}),
        workloads=sorted({row.workload for row in rows} - {""}),
        versions=[f"{name}={version}" for name, version in sorted(versions)],
    )
