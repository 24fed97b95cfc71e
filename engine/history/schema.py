"""The database's tables. Any change to them needs a migration."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

REVISION = "0005"
"""The number of the newest migration."""
NO_TIME = datetime(1971, 1, 1, tzinfo=UTC)
"""Stands in for a damaged timestamp, so that its row is still listed and can be deleted."""


class _Time(sa.TypeDecorator):
    """A timestamp, stored as naive UTC. A damaged value reads as None, so that it fails only its own row."""

    impl, cache_ok = sa.DateTime, True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> datetime:
        return value.astimezone(UTC).replace(tzinfo=None)

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> Callable[[Any], datetime | None]:
        def read(stored: Any) -> datetime | None:
            try:
                return datetime.fromisoformat(str(stored)).replace(tzinfo=UTC)
            except ValueError:
                return None

        return read


metadata = sa.MetaData()

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("created_at", _Time, nullable=False, index=True),
    sa.Column("session", sa.String(32), nullable=False),
    sa.Column("kind", sa.String(32), nullable=False),
    sa.Column("target", sa.Text, nullable=False),
    sa.Column("prompt_tokens", sa.Integer, nullable=False),
    sa.Column("cached_tokens", sa.Integer, nullable=False),
    sa.Column("completion_tokens", sa.Integer, nullable=False),
    sa.Column("finish_reason", sa.String(16), nullable=False),
    sa.Column("load_s", sa.Float),
    sa.Column("queue_s", sa.Float, nullable=False),
    sa.Column("ttft_s", sa.Float),
    sa.Column("total_s", sa.Float),
    sa.Column("decode_tps", sa.Float),
    sa.Column("prefill_tps", sa.Float),
    sa.Column("cold", sa.Boolean, nullable=False),
    sa.Column("contended", sa.Boolean, nullable=False),
    sa.Column("batch_size", sa.Integer, nullable=False),
    sa.Column("peak_memory_bytes", sa.BigInteger),
    # The run's other fields. After the figures, so that reading those does not read the text.
    sa.Column("details", sa.JSON, nullable=False),
    sa.Column("series", sa.BigInteger),  # null for a migrated run until `History._place_older_runs` fills it in
    sa.Column("work", sa.BigInteger),
    sa.Column("owner", sa.String(64)),
    # A covering index for the overview's query, which then never reads the wide rows.
    sa.Index("ix_runs_figures", "series", "created_at", "work", "prompt_tokens", "ttft_s", "decode_tps", "id"),
    sa.Index("ix_runs_owner", "owner", "id"),
)

series = sa.Table(
    "series",
    metadata,
    sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("target", sa.Text, nullable=False),
    sa.Column("revision", sa.Text, nullable=False),
    sa.Column("machine", sa.Text, nullable=False),
    sa.Column("hardware", sa.Text, nullable=False),
    sa.Column("session", sa.Text, nullable=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("workload", sa.Text, nullable=False),
    sa.Column("versions", sa.Text, nullable=False),
    sa.Column("condition", sa.Text, nullable=False),
)

votes = sa.Table(
    "votes",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("created_at", _Time, nullable=False),
    sa.Column("content", sa.JSON, nullable=False),
)

conversations = sa.Table(
    "conversations",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("updated_at", _Time, nullable=False, index=True),
    sa.Column("title", sa.Text, nullable=False),
    sa.Column("content", sa.JSON, nullable=False),
    sa.Column("owner", sa.String(64), index=True),
)

studies = sa.Table(
    "studies",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("owner", sa.String(64)),
    sa.Column("kind", sa.String(32), nullable=False),
    sa.Column("created_at", _Time, nullable=False),
    sa.Column("updated_at", _Time, nullable=False),
    sa.Column("heard_at", _Time, nullable=False),  # the runner's last heartbeat
    sa.Column("state", sa.String(16), nullable=False),
    sa.Column("runner", sa.String(64), nullable=False),
    sa.Column("cancel_asked", sa.Boolean, nullable=False),
    sa.Column("title", sa.Text, nullable=False),
    sa.Column("outcome", sa.Text, nullable=False),
    sa.Column("progress", sa.JSON),
    sa.Column("failure", sa.JSON),
    # JSON in text columns, since a figure can be infinite and PostgreSQL's JSON cannot.
    sa.Column("form", sa.Text),
    sa.Column("request", sa.Text),
    sa.Column("result", sa.Text),
    sa.Index("ix_studies_owner", "owner", "created_at"),
)

study_items = sa.Table(
    "study_items",
    metadata,
    sa.Column("study", sa.String(32), primary_key=True),
    sa.Column("row", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("column", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("key", sa.String(64), index=True),
    sa.Column("mark", sa.Text, nullable=False),
    sa.Column("content", sa.Text, nullable=False),
)

parts = sa.Table(
    "parts",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),  # a hash of `parent` and `data`
    sa.Column("parent", sa.String(32), index=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

holdings = sa.Table(
    "holdings",
    metadata,
    sa.Column("holder", sa.String(32), primary_key=True),
    sa.Column("kind", sa.String(8), primary_key=True),
    sa.Column("part", sa.String(32), primary_key=True, index=True),
    sa.Column("owner", sa.String(64)),
    sa.Column("picture_bytes", sa.Integer, nullable=False, index=True),  # 0 for a prompt
    sa.Column("since", _Time, nullable=False),
)

logins = sa.Table(
    "logins",
    metadata,
    sa.Column("id", sa.String(64), primary_key=True),
    sa.Column("expires_at", _Time, nullable=False),
)

# A migration that comes with a new or lower retention limit adds a row here.
retention_start = sa.Table("retention_start", metadata, sa.Column("at", _Time, primary_key=True))


def may_expire(time: sa.Column) -> sa.ColumnElement[bool]:
    """Selects the rows that retention limits count and delete: those that were written after the last upgrade."""
    start = sa.select(sa.func.max(retention_start.c.at)).scalar_subquery()
    return start.is_(None) | (time > start)
