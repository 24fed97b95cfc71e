"""Reads the endpoints that the operator has named, and keeps their keys out of whatever is shown or logged.

No message here repeats a URL or a value, which may hold a key.
"""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, urlsplit

from pydantic import Field

from tokenpace.engine.core.data_folder import config_path, read_config
from tokenpace.engine.core.environment import Environment
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.target import is_endpoint_name
from tokenpace.engine.core.validation import Validated

HIDDEN = "[key]"
# Shorter keys are placeholders such as "EMPTY" or "none", and redacting those would alter ordinary replies.
MIN_SECRET_LENGTH = 8
_HTTP_LOGGERS = ("httpx", "httpcore.http11")
DEFAULT_TIMEOUT_S = 120.0
KNOWN_SERVERS = {
    "ollama": ("Ollama", "http://127.0.0.1:11434/v1"),
    "lmstudio": ("LM Studio", "http://127.0.0.1:1234/v1"),
}
"""Maps an endpoint's name to its program, and to the address where that listens by default."""


class _Entry(Validated):
    url: str
    key_env: str | None = Field(default=None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    timeout_s: float = Field(default=DEFAULT_TIMEOUT_S, gt=0, le=86_400)


@dataclass(frozen=True)
class Endpoint:
    name: str
    url: str
    """The part of the URL that comes before /chat/completions."""
    key_env: str
    key: str = field(repr=False)
    needs_key: bool
    timeout_s: float
    path_is_guessed: bool = False
    """The endpoint's URL was given without a path, so /v1 was added."""

    @property
    def problem(self) -> str | None:
        if self.needs_key and not self.key:
            return f"The endpoint {self.name} has no key. Set {self.key_env}, then start Tokenpace again."
        if not (self.key.isascii() and self.key.isprintable()):
            return f"{self.key_env} holds a character that no key has. Copy the key again, then restart Tokenpace."
        return None


@dataclass(frozen=True)
class FoundServer:
    """A known server, such as Ollama, that answered on this machine. Servers are probed only when the user asks."""

    name: str
    """The name of the endpoint that stands for this server."""
    program: str
    url: str
    targets: list[str]


def load_endpoints(home: Path, urls: Mapping[str, str]) -> dict[str, Endpoint]:
    """Merges config.toml's endpoints with `urls`. A URL replaces the whole entry, so it never inherits a `key_env`."""
    entries = read_config(home)["endpoints"]
    try:
        filed = [make_endpoint(name, fields) for name, fields in _unique(entries).items()]
    except InputError as error:
        raise InputError(f"{config_path(home)}: {error}") from None
    given = [make_endpoint(name, {"url": url}) for name, url in _unique(urls).items()]
    return {endpoint.name: endpoint for endpoint in (*filed, *given)}


def _unique(entries: Mapping[str, object]) -> dict[str, object]:
    by_name = {name.strip().lower(): entry for name, entry in entries.items()}
    if len(by_name) < len(entries):
        raise InputError("Two endpoints have names that differ only in case. Rename one.")
    return by_name


def make_endpoint(name: str, fields: object) -> Endpoint:
    if not is_endpoint_name(name):
        raise InputError(
            "An endpoint's name has 1 to 40 letters, digits, - or _, starts with a letter, and is not that of a "
            "device or precision (cpu, gpu, int8…). Choose one such as vllm or gpu-box."
        )
    key_env = f"TOKENPACE_ENDPOINT_{name.upper().replace('-', '_')}_KEY"
    try:
        if not isinstance(fields, dict):
            raise InputError(f"it should be a table, headed [endpoints.{name}], with a url.")
        if any(re.fullmatch(r"(api.?)?key|token|password", known, re.IGNORECASE) for known in fields):
            raise InputError(f"keys come only from the environment. Set {key_env}, or name a variable in key_env.")
        entry = _Entry(**fields)
        key_env = entry.key_env or key_env
        url = _base_url(entry.url, key_env)
    except InputError as error:
        raise InputError(f"Endpoint {name}: {error}") from None
    guessed = not urlsplit(entry.url.strip()).path.strip("/")
    return Endpoint(name, url, key_env, Environment.secret(key_env), bool(entry.key_env), entry.timeout_s, guessed)


def _base_url(text: str, key_env: str) -> str:
    text = text.strip()
    if "@" in text or "?" in text or "#" in text:
        raise InputError(f"its URL cannot have a user name, password or query. A key goes in {key_env}.")
    try:
        parts = urlsplit(text)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or " " in text or not text.isprintable():
        raise InputError("its URL should look like http://localhost:8000/v1.")
    path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/")) if parts.path.strip("/") else "/v1"
    return f"{parts.scheme}://{parts.netloc}{path}"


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


def _spellings(key: str) -> set[str]:
    in_json = json.dumps(key)[1:-1]
    return {key, in_json, in_json.replace("/", "\\/"), quote(key, safe="", errors="replace")}
