"""Keeps track of rows that cannot be read, so that one damaged row fails no query."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime

from tokenpace.engine.history.storage import log_without_message

log = logging.getLogger(__name__)
GARBLED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""The errors that parsing a damaged row can raise."""
NO_TIME = datetime(1971, 1, 1)
"""The time that is shown for a row whose own is damaged. The row is still listed, so that it can be deleted."""
_NAMED = 5
_CONSEQUENCES = {
    "run": "is left out. `tokenpace history delete ID` removes it",
    "chat": "cannot be opened. Delete it from the list of chats",
    "study": "what cannot be read is left out. `tokenpace studies delete ID` removes it",
    "vote": "is not counted",
}


class Damage:
    def __init__(self) -> None:
        self._found: frozenset[tuple[str, str]] = frozenset()

    @contextmanager
    def skipped(self, kind: str, row_id: str) -> Iterator[None]:
        """Catches a failure to parse the row in this block. It logs the row's id once, and lets the caller go on."""
        try:
            yield
        except GARBLED as error:
            log_without_message(log, f"A {kind} cannot be read", error)
            if (kind, row_id) not in self._found:
                self._found |= {(kind, row_id)}
                log.warning("%s %r is damaged, and %s.", kind.capitalize(), row_id, _CONSEQUENCES[kind])

    def ids(self, kind: str) -> list[str]:
        return sorted(row_id for each, row_id in self._found if each == kind)

    def forget(self, kind: str, ids: Iterable[str]) -> None:
        self._found -= {(kind, row_id) for row_id in ids}

    @property
    def notice(self) -> str | None:
        """A sentence that names the damaged rows, if there are any.

        Votes are left out, since they cannot be deleted.
        """
        named = [f"{kind} {row_id[:8]}" for kind, row_id in sorted(self._found) if kind != "vote"]
        listed = ", ".join(named[:_NAMED]) + (", …" if len(named) > _NAMED else "")
        return f"These are damaged, and what cannot be read is left out: {listed}." if named else None
