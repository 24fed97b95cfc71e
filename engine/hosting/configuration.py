"""Reads the server's settings from config.toml. Environment variables override the file."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tokenpace.engine.core.data_folder import config_path, read_config
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import TargetText
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.validation import Validated
from tokenpace.engine.hosting.limits import Limits

_USER = re.compile(r"[A-Za-z0-9_.@-]{1,64}")
Table = TypeVar("Table", bound=Validated)


class _Serve(Validated):
    targets: tuple[TargetText, ...] = ()
    proxy: bool = False


@dataclass(frozen=True)
class Hosting:
    """The operator's settings for the server."""

    targets: tuple[Target, ...] = ()
    proxy: bool = False
    """Whether requests come through a proxy, whose X-Forwarded-For is then trusted."""
    limits: Limits = field(default_factory=Limits)
    users: dict[str, str] = field(default_factory=dict, repr=False)
    """Each user's password, by name. If there are no users, the server has no login."""


def read_hosting(home: Path) -> Hosting:
    config, path, variables = read_config(home), config_path(home), environment()
    given = {name: text for name in _Serve.model_fields if (text := getattr(variables, name))}
    serve: dict[str, Any] = {"proxy": variables.on_a_space} | config["serve"] | given
    if isinstance(serve.get("targets"), str):
        serve["targets"] = _listed(serve["targets"])
    limits = config["limits"] | variables.limit
    served = _checked(_Serve, serve, f"[serve] in {path}, or TOKENPACE_TARGETS or TOKENPACE_PROXY")
    return Hosting(
        tuple(map(Target.parse, served.targets)),
        served.proxy,
        _checked(Limits, limits, f"[limits] in {path}, or a TOKENPACE_LIMIT_ variable"),
        _users(variables.users, config["users"], path),
    )


def _listed(text: str) -> list[str]:
    return [part.strip() for part in re.split(r"[,\n]", text) if part.strip()]


def _checked(table: type[Table], fields: dict[str, Any], origin: str) -> Table:
    try:
        return table(**fields)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error


def _users(given: str | None, filed: dict[str, Any], path: Path) -> dict[str, str]:
    pairs = [entry.partition(":")[::2] for entry in _listed(given) or [given]] if given else list(filed.items())
    for number, (name, password) in enumerate(pairs, 1):  # errors give a number, as a name may be part of a password
        if not (_USER.fullmatch(name) and isinstance(password, str) and password and password.isprintable()):
            form = "TOKENPACE_USERS is NAME:PASSWORD,…" if given else f'[users] in {path} holds "NAME" = "PASSWORD"'
            raise InputError(f"User {number} needs a name (A to Z, digits or _.@-) and a password. {form}.")
    return dict(pairs)
