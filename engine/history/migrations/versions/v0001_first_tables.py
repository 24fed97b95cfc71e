"""Runs, conversations and votes."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "runs",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("created_at", sa.DateTime, nullable=False, index=True),
        sa.Column("session", sa.String(32), nullable=False),
        sa.Column("kind", sa.String(32), nullable=False),
        sa.Column("target", sa.Text, nullable=False),
        *(sa.Column(f"{name}_tokens", sa.Integer, nullable=False) for name in ("prompt", "cached", "completion")),
        sa.Column("finish_reason", sa.String(16), nullable=False),
        sa.Column("load_s", sa.Float),
        sa.Column("queue_s", sa.Float, nullable=False),
        *(sa.Column(name, sa.Float) for name in ("ttft_s", "total_s", "decode_tps", "prefill_tps")),
        sa.Column("cold", sa.Boolean, nullable=False),
        sa.Column("contended", sa.Boolean, nullable=False),
        sa.Column("batch_size", sa.Integer, nullable=False),
        sa.Column("peak_memory_bytes", sa.BigInteger),
        sa.Column("details", sa.JSON, nullable=False),
    )
    op.create_table(
        "conversations",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("updated_at", sa.DateTime, nullable=False, index=True),
        sa.Column("title", sa.Text, nullable=False),
        sa.Column("content", sa.JSON, nullable=False),
    )
    op.create_table(
        "votes",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("content", sa.JSON, nullable=False),
    )
