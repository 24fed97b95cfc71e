"""Adds series of similar runs, and owners. History puts the older runs into series when it first needs to."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "series",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        *(
            sa.Column(name, sa.Text, nullable=False)
            for name in ("target", "revision", "machine", "hardware", "session", "kind", "workload", "versions")
        ),
        sa.Column("condition", sa.Text, nullable=False),
    )
    op.add_column("runs", sa.Column("series", sa.BigInteger))
    op.add_column("runs", sa.Column("work", sa.BigInteger))
    op.create_index(
        "ix_runs_figures", "runs", ["series", "created_at", "work", "prompt_tokens", "ttft_s", "decode_tps", "id"]
    )
    for table in ("runs", "conversations"):
        op.add_column(table, sa.Column("owner", sa.String(64)))
    op.create_index("ix_runs_owner", "runs", ["owner", "id"])
    op.create_index("ix_conversations_owner", "conversations", ["owner"])
