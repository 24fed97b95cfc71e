"""The data folder: its config.toml, and keeping its chats, prompts and passwords from the machine's other users."""

import logging
import os
import stat
import tomllib
from pathlib import Path
from typing import Any

from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import read_text

log = logging.getLogger(__name__)

CONFIG_NAME = "config.toml"
TABLES = ("endpoints", "serve", "limits", "users")
_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_FOLDERS_WITH_TEXT = ("studies", "tasks", "presets", "adapters", "scratch")


def make_data_folder(home: Path) -> None:
    """Creates the folder for its owner alone, or closes an existing one to others.

    A folder such as /tmp or ~ is not ours to close, so there only what Tokenpace puts in it is made private.
    """
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if home.stat().st_mode & stat.S_ISVTX or Path.home().resolve().is_relative_to(home):
            for name in _FOLDERS_WITH_TEXT:
                (home / name).mkdir(mode=0o700, exist_ok=True)
        else:
            make_private(home)
        for entry in (*home.glob("tokenpace*.db*"), *(home / name for name in ("config.toml", *_FOLDERS_WITH_TEXT))):
            make_private(entry)
    except (OSError, RuntimeError):  # the code that first writes to the folder reports the error
        log.info("The data folder could not be made", exc_info=True)


def make_private(path: Path) -> None:
    """Removes group and other permissions. A mounted bucket, or a disk without permissions, stays as it is."""
    try:
        if not path.is_symlink() and path.exists() and (mode := path.stat().st_mode) & _OTHERS:
            path.chmod(stat.S_IMODE(mode) & ~_OTHERS)
    except OSError:
        log.debug("The permissions of %s could not be changed", path, exc_info=True)


def config_path(home: Path) -> Path:
    return environment().config or home / CONFIG_NAME


def read_config(home: Path) -> dict[str, dict[str, Any]]:
    """Returns every table of config.toml, empty where the file lacks it. The code that uses a table checks it."""
    path = config_path(home)
    expected = path != home / CONFIG_NAME  # a mistyped TOKENPACE_CONFIG must not drop the login and the limits
    try:
        document = tomllib.loads(read_text(path)) if expected or os.path.lexists(path) else {}
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Repair or remove it.") from None
    for name, table in document.items():
        if name not in TABLES or not isinstance(table, dict):
            raise InputError(f"{path}: {name[:40]!r} is not one of its tables, which are: {', '.join(TABLES)}.")
    return {name: document.get(name, {}) for name in TABLES}
