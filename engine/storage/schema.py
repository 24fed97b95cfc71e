"""The tables as they are today. Any change needs a migration."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Float,
    Integer,
    MetaData,
    String,
    Table,
    Text,
)

metadata = MetaData()

runs = Table(
    "runs",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("created_at", DateTime, nullable=False, index=True),  # UTC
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
    # The run's other fields. Last, so that reading the figures does not read the text.
    Column("details", JSON, nullable=False),
)

votes = Table(
    "votes",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("created_at", DateTime, nullable=False),  # UTC
    Column("content", JSON, nullable=False),
)

conversations = Table(
    "conversations",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("updated_at", DateTime, nullable=False, index=True),  # UTC
    Column("title", Text, nullable=False),
    Column("content", JSON, nullable=False),
)
