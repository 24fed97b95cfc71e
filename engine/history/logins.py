"""Stores the open logins, so that a restart ends none of them, and Log out ends one on every replica."""

from datetime import UTC, datetime

import sqlalchemy as sa

from tokenpace.engine.history.database import Database, to_stored_time
from tokenpace.engine.history.schema import logins


class Logins:
    """The table of open logins. Its ids are hashes, so reading the table gives nobody a login."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def open(self, login_id: str, until: datetime) -> None:
        with self._database.transaction() as connection:
            connection.execute(logins.delete().where(logins.c.expires_at < to_stored_time(datetime.now(UTC))))
            connection.execute(logins.insert(), {"id": login_id, "expires_at": to_stored_time(until)})

    def is_open(self, login_id: str) -> bool:
        with self._database.transaction() as connection:
            return connection.scalar(sa.select(logins.c.id).where(logins.c.id == login_id)) is not None

    def close(self, login_id: str) -> None:
        with self._database.transaction() as connection:
            connection.execute(logins.delete().where(logins.c.id == login_id))
