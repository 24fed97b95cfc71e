"""Keeping what visitors store within bounds. The operator's own is never touched."""

import sqlalchemy as sa

from tokenpace.engine.history.database import Database
from tokenpace.engine.history.history import History
from tokenpace.engine.history.rows import chunked
from tokenpace.engine.history.schema import conversations, runs


def trim_visitors_history(database: Database, kept_runs: int, kept_chats: int) -> None:
    History(database).delete(_beyond(database, runs.c.created_at, runs, kept_runs))
    for chunk in chunked(_beyond(database, conversations.c.updated_at, conversations, kept_chats)):
        with database.transaction() as connection:
            connection.execute(conversations.delete().where(conversations.c.id.in_(chunk)))


def _beyond(database: Database, time: sa.Column, table: sa.Table, kept: int) -> list[str]:
    """The ids of the oldest. Counting first reads only an index."""
    of_visitors = table.c.owner.is_not(None)
    with database.transaction() as connection:
        excess = connection.execute(sa.select(sa.func.count()).where(of_visitors)).scalar_one() - kept
        if excess <= 0:
            return []
        return list(connection.scalars(sa.select(table.c.id).where(of_visitors).order_by(time).limit(excess)))
