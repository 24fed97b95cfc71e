"""Deletes visitors' oldest rows beyond a limit. The operator's rows, and those from before an upgrade, are kept."""

from collections import Counter

import sqlalchemy as sa

from tokenpace.engine.history.conversations import Conversations
from tokenpace.engine.history.database import Database
from tokenpace.engine.history.history import History
from tokenpace.engine.history.parts import Holder
from tokenpace.engine.history.schema import conversations, holdings, may_expire, runs


def trim_visitors_history(database: Database, kept_runs: int, kept_chats: int) -> None:
    History(database).delete(_beyond(database, runs.c.created_at, kept_runs))
    Conversations(database).delete(*_beyond(database, conversations.c.updated_at, kept_chats))


def trim_visitors_pictures(database: Database, kept_bytes: int, kept_bytes_each: int) -> set[tuple[str, str]]:
    """Deletes the runs and chats with the least recently used pictures. Returns (owner, id) of studies to delete."""
    holders = _holders_beyond(database, kept_bytes, kept_bytes_each)
    History(database).delete(holder.id for holder in holders if holder.kind == "run")
    Conversations(database).delete(*(holder.id for holder in holders if holder.kind == "chat"))
    return {(str(holder.owner), holder.id) for holder in holders if holder.kind not in ("run", "chat")}


def _holders_beyond(database: Database, kept_bytes: int, kept_bytes_each: int) -> set[Holder]:
    """Finds the rows whose pictures are over a limit. A picture counts once for each visitor who holds it."""
    held = holdings.c
    # An old run's pictures move into parts after the upgrade, so the run's `created_at` counts, and not `since`.
    is_older_run = sa.exists().where(runs.c.id == held.holder, ~may_expire(runs.c.created_at))
    expiring = sa.and_(held.picture_bytes > 0, may_expire(held.since), ~is_older_run)
    pictures = sa.select(held.owner, held.part, held.picture_bytes).where(expiring)
    pictures = pictures.where(held.owner.is_not(None)).group_by(held.owner, held.part, held.picture_bytes)
    holders = sa.select(held.kind, held.holder, held.owner).where(expiring)
    used: Counter[str] = Counter()
    total, found = 0, set[Holder]()
    with database.transaction() as connection:
        for owner, part, size in connection.execute(pictures.order_by(sa.func.max(held.since).desc())).all():
            used[owner] += size
            total += size if used[owner] <= kept_bytes_each else 0  # one visitor's excess evicts nobody else's
            if used[owner] > kept_bytes_each or total > kept_bytes:
                found.update(map(Holder._make, connection.execute(holders.filter_by(owner=owner, part=part))))
    return found


def _beyond(database: Database, time: sa.Column, kept: int) -> list[str]:
    """Returns the ids of visitors' oldest rows beyond the number `kept`, in the table that has this time column."""
    of_visitors = time.table.c.owner.is_not(None)
    if database.read(sa.select(sa.func.count()).where(of_visitors))[0][0] <= kept:  # this reads only an index
        return []
    newest_first = sa.select(time.table.c.id).where(of_visitors, may_expire(time)).order_by(time.desc())
    return [row.id for row in database.read(newest_first.offset(kept))]
