"""Studies, their items, and logins."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "studies",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("owner", sa.String(64)),
        sa.Column("kind", sa.String(32), nullable=False),
        *(sa.Column(name, sa.DateTime, nullable=False) for name in ("created_at", "updated_at", "heard_at")),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("runner", sa.String(64), nullable=False),
        sa.Column("cancel_asked", sa.Boolean, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("title", "outcome")),
        *(sa.Column(name, sa.JSON) for name in ("progress", "failure")),
        *(sa.Column(name, sa.Text) for name in ("form", "request", "result")),
    )
    op.create_index("ix_studies_owner", "studies", ["owner", "created_at"])
    op.create_table(
        "study_items",
        sa.Column("study", sa.String(32), primary_key=True),
        *(sa.Column(name, sa.Integer, primary_key=True, autoincrement=False) for name in ("row", "column")),
        sa.Column("key", sa.String(64), index=True),
        sa.Column("mark", sa.Text, nullable=False),
        sa.Column("content", sa.Text, nullable=False),
    )
    op.create_table(
        "logins",
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("expires_at", sa.DateTime, nullable=False),
    )
