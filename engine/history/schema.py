"""The database's tables. Any change to them needs a migration."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    DateTime,
    Float,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    func,
    select,
)
from sqlalchemy.dialects import sqlite

REVISION = "0005"
"""The number of the newest migration."""


class _TimeAsText(sqlite.DATETIME):
    """A time column in which a damaged value reads as None, so that it fails its own row and not the query."""

    def result_processor(self, dialect: Any, coltype: Any) -> Callable[[Any], datetime | None]:
        def read(text: Any) -> datetime | None:
            try:
                return datetime.fromisoformat(text)
            except (ValueError, TypeError):
                return None

        return read


_TIME = DateTime().with_variant(_TimeAsText(), "sqlite")

metadata = MetaData()

runs = Table(
    "runs",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("created_at", _TIME, nullable=False, index=True),  # UTC
    Column("session", String(32), nullable=False),
    Column("kind", String(32), nullable=False),
    Column("target", Text, nullable=False),
    Column("prompt_tokens", Integer, nullable=False),
    Column("cached_tokens", Integer, nullable=False),
    Column("completion_tokens", Integer, nullable=False),
    Column("finish_reason", String(16), nullable=False),
    Column("load_s", Float),
    Column("queue_s", Float, nullable=False),
    Column("ttft_s", Float),
    Column("total_s", Float),
    Column("decode_tps", Float),
    Column("prefill_tps", Float),
    Column("cold", Boolean, nullable=False),
    Column("contended", Boolean, nullable=False),
    Column("batch_size", Integer, nullable=False),
    Column("peak_memory_bytes", BigInteger),
    # The run's other fields. After the figures, so that reading those does not read the text.
    Column("details", JSON, nullable=False),
    Column("series", BigInteger),  # null until the history has placed the run
    Column("work", BigInteger),
    Column("owner", String(64)),
    # Holds all that an overview reads, so that it never touches the wide rows.
    Index("ix_runs_figures", "series", "created_at", "work", "prompt_tokens", "ttft_s", "decode_tps", "id"),
    Index("ix_runs_owner", "owner", "id"),
)

series = Table(
    "series",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("target", Text, nullable=False),
    Column("revision", Text, nullable=False),
    Column("machine", Text, nullable=False),
    Column("hardware", Text, nullable=False),
    Column("session", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("workload", Text, nullable=False),
    Column("versions", Text, nullable=False),
    Column("condition", Text, nullable=False),
)

votes = Table(
    "votes",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("created_at", _TIME, nullable=False),  # UTC
    Column("content", JSON, nullable=False),
)

conversations = Table(
    "conversations",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("updated_at", _TIME, nullable=False, index=True),  # UTC
    Column("title", Text, nullable=False),
    Column("content", JSON, nullable=False),
    Column("owner", String(64), index=True),
)

studies = Table(
    "studies",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("owner", String(64)),
    Column("kind", String(32), nullable=False),
    Column("created_at", _TIME, nullable=False),  # UTC, as are the next two
    Column("updated_at", _TIME, nullable=False),
    Column("heard_at", _TIME, nullable=False),  # the runner's last sign of life
    Column("state", String(16), nullable=False),
    Column("runner", String(64), nullable=False),
    Column("cancel_asked", Boolean, nullable=False),
    Column("title", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("progress", JSON),
    Column("failure", JSON),
    # JSON in text columns, since a figure can be infinite and PostgreSQL's JSON cannot.
    Column("form", Text),
    Column("request", Text),
    Column("result", Text),
    Index("ix_studies_owner", "owner", "created_at"),
)

study_items = Table(
    "study_items",
    metadata,
    Column("study", String(32), primary_key=True),
    Column("row", Integer, primary_key=True, autoincrement=False),
    Column("column", Integer, primary_key=True, autoincrement=False),
    Column("key", String(64), index=True),
    Column("mark", Text, nullable=False),
    Column("content", Text, nullable=False),
)

parts = Table(
    "parts",
    metadata,
    Column("id", String(32), primary_key=True),  # a hash of the other two
    Column("parent", String(32), index=True),
    Column("data", LargeBinary, nullable=False),
)

holdings = Table(
    "holdings",
    metadata,
    Column("holder", String(32), primary_key=True),
    Column("kind", String(8), primary_key=True),
    Column("part", String(32), primary_key=True, index=True),
    Column("owner", String(64)),
    Column("picture_bytes", Integer, nullable=False, index=True),  # 0 for a prompt
    Column("since", _TIME, nullable=False),  # UTC
)

logins = Table(
    "logins",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("expires_at", _TIME, nullable=False),  # UTC
)

# A migration that comes with a new or lower retention limit adds a row here.
retention_start = Table("retention_start", metadata, Column("at", _TIME, primary_key=True))  # UTC


def may_expire(time: Column) -> ColumnElement[bool]:
    """Selects the rows that retention limits count and delete: those that were written after the last upgrade."""
    start = select(func.max(retention_start.c.at)).scalar_subquery()
    return start.is_(None) | (time > start)
