"""Pieces that the reports of several kinds of study have in common."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from tokenpace.engine.core.notices import Notice, Severity, as_notice
from tokenpace.engine.core.units import format_size
from tokenpace.engine.measures.memory import MEMORY_MEANING
from tokenpace.ui.report.model import Verbatim

MEMORY_NOTE = f"Memory is {MEMORY_MEANING}."


def attributed(rows: Iterable[tuple[object, Iterable[str | None]]]) -> list[Notice]:
    """Merges the notices of (row name, notices) pairs. Each is prefixed with its rows' names, unless all have it."""
    whose: dict[str, list[str]] = {}
    rows = list(rows)
    for name, notices in rows:
        for notice in dict.fromkeys(filter(None, notices)):
            whose.setdefault(notice, []).append(str(name))
    return [
        as_notice(notice).reworded(notice if len(names) == len(rows) else f"{'; '.join(names)}: {notice}")
        for notice, names in whose.items()
    ]


def with_severity(message: str | None, severity: Severity) -> Notice | None:
    if not message:
        return None
    notice = as_notice(message)
    return Notice(notice, notice.code, field=notice.field, severity=severity)


def clipped(text: str, limit: int) -> str:
    """Returns the start of a text, on one line."""
    text = " ".join(text[: 4 * limit].split())
    return text if len(text) <= limit else text[:limit] + "…"


def machine_listing(
    machine: Mapping[str, Any], versions: Mapping[str, str], when: datetime | None, targets: Iterable[str]
) -> Verbatim:
    memory = format_size(machine.get("memory_bytes"))
    lines = [
        f"{when:%Y-%m-%d %H:%M} UTC" if when else "",
        f"{machine.get('cpu')}, {machine.get('cores')} cores, {memory}, {machine.get('os')}" if machine else "",
        ", ".join(f"{name} {version}" for name, version in versions.items()),
        *dict.fromkeys(targets),
    ]
    return Verbatim("Machine, versions and targets", "\n".join(filter(None, lines)))
