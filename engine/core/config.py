"""config.toml, in the data folder or at TOKENPACE_CONFIG. Each table is checked by the code that uses it."""

import os
import tomllib
from pathlib import Path
from typing import Any

from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import read_text

CONFIG_NAME = "config.toml"
TABLES = ("endpoints", "serve", "limits", "users")


def config_path(home: Path) -> Path:
    return environment().config or home / CONFIG_NAME


def read_config(home: Path) -> dict[str, dict[str, Any]]:
    """Every table, empty where the file lacks it."""
    path = config_path(home)
    expected = path != home / CONFIG_NAME  # a mistyped name must not drop the login and the limits
    try:
        document = tomllib.loads(read_text(path)) if expected or os.path.lexists(path) else {}
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Repair or remove it.") from None
    for name, table in document.items():
        if name not in TABLES or not isinstance(table, dict):
            raise InputError(f"{path}: {name[:40]!r} is not one of its tables, which are: {', '.join(TABLES)}.")
    return {name: document.get(name, {}) for name in TABLES}
