"""Stores the open logins, so that a restart ends none of them, and Log out ends one on every replica."""

from datetime import UTC, datetime

from tokenpace.engine.history.database import Database
from tokenpace.engine.history.schema import logins


class Logins:
    """The table of open logins. Its ids are hashes, so reading the table gives nobody a login."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def open(self, login_id: str, until: datetime) -> None:
        expired = logins.delete().where(logins.c.expires_at < datetime.now(UTC))
        self._database.write(expired, logins.insert().values(id=login_id, expires_at=until))

    def is_open(self, login_id: str) -> bool:
        return bool(self._database.read(logins.select().filter_by(id=login_id)))

    def close(self, login_id: str) -> None:
        self._database.write(logins.delete().filter_by(id=login_id))
