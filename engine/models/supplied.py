"""Models that were converted elsewhere: a folder laid out like the data folder, which is only ever read."""

from pathlib import Path

from tokenpace.engine.core.environment import environment

VARIABLE = "TOKENPACE_SUPPLIED"


def with_supplied(own: Path) -> list[Path]:
    """One of the data folder's subfolders, and then its supplied twin, if there is one."""
    supplied = environment().supplied
    return [own, supplied.resolve() / own.name] if supplied else [own]
