"""Models that were converted elsewhere: a folder laid out like the data folder, which is only ever read."""

import os
from pathlib import Path

VARIABLE = "TOKENPACE_SUPPLIED"


def with_supplied(own: Path) -> list[Path]:
    """One of the data folder's subfolders, and then its supplied twin, if there is one."""
    supplied = os.environ.get(VARIABLE)
    return [own, Path(supplied).expanduser().resolve() / own.name] if supplied else [own]
