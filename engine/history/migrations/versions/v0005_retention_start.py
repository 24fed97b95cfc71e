"""Notes when a database with visitors' rows was upgraded, so that no retention limit deletes those rows."""

from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    table = op.create_table("retention_start", sa.Column("at", sa.DateTime, primary_key=True))
    owned = (f"SELECT 1 FROM {name} WHERE owner IS NOT NULL LIMIT 1" for name in ("runs", "conversations", "studies"))
    if any(op.get_bind().scalar(sa.text(query)) for query in owned):
        op.bulk_insert(table, [{"at": datetime.now(UTC).replace(tzinfo=None)}])
