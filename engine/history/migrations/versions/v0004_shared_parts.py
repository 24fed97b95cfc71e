"""Adds the parts that rows share. Clearing a run's `series` makes History deduplicate its prompt later."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "parts",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("parent", sa.String(32), index=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "holdings",
        sa.Column("holder", sa.String(32), primary_key=True),
        sa.Column("kind", sa.String(8), primary_key=True),
        sa.Column("part", sa.String(32), primary_key=True, index=True),
        sa.Column("owner", sa.String(64)),
        sa.Column("picture_bytes", sa.Integer, nullable=False, index=True),
        sa.Column("since", sa.DateTime, nullable=False),
    )
    op.execute("UPDATE runs SET series = NULL WHERE prompt_tokens > 400 AND kind IN ('chat', 'api', 'compare')")
