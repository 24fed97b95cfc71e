"""Keeps keys out of whatever a server sends back."""

import json
import logging
import re
from collections.abc import Iterable
from urllib.parse import quote

HIDDEN = "[key]"
# Shorter ones are stand-ins such as "EMPTY" or "none", and hiding those would change honest replies.
MIN_SECRET_LENGTH = 8
_HTTP_LOGGERS = ("httpx", "httpcore.http11")


class KeyRedactor(logging.Filter):
    """Replaces the endpoints' keys in messages and log records, however they are escaped."""

    def __init__(self, keys: Iterable[str]) -> None:
        super().__init__()
        spellings = {spelling for key in keys if key for spelling in _spellings(key)}
        self._all = sorted(spellings, key=len, reverse=True)
        self.secrets = [spelling for spelling in self._all if len(spelling) >= MIN_SECRET_LENGTH]

    def hide(self, message: str) -> str:
        for key in self._all:
            pattern = re.escape(key) if key in self.secrets else rf"(?<!\w){re.escape(key)}(?!\w)"
            message = re.sub(pattern, HIDDEN, message)
        return message

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.hide(record.getMessage()), ()
        return True

    def guard_logs(self, on: bool) -> None:
        """Filters the HTTP library's loggers, which show a server's status line and headers if logging is on."""
        for logger in map(logging.getLogger, _HTTP_LOGGERS if self._all else ()):
            (logger.addFilter if on else logger.removeFilter)(self)


class StreamRedactor:
    """Hides keys in a text that arrives in pieces, and holds back only what may still become one."""

    def __init__(self, redactor: KeyRedactor) -> None:
        self._secrets = redactor.secrets
        self._held = ""

    def push(self, piece: str) -> str:
        text = self._held + piece
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        starts = range(max(0, len(text) - max(map(len, self._secrets), default=0)), len(text))
        cut = next((i for i in starts if any(secret.startswith(text[i:]) for secret in self._secrets)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _spellings(key: str) -> set[str]:
    in_json = json.dumps(key)[1:-1]
    return {key, in_json, in_json.replace("/", "\\/"), quote(key, safe="", errors="replace")}
