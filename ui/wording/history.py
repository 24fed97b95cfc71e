"""Phrases about the history that the page and the commands share."""

from collections.abc import Callable, Mapping
from datetime import tzinfo
from typing import TYPE_CHECKING

from tokenpace.engine.core.units import count, format_rate, format_seconds
from tokenpace.ui.wording import common as wording

if TYPE_CHECKING:
    from tokenpace.engine.core.run import Run
    from tokenpace.engine.history.changes import Change
    from tokenpace.engine.history.history import Imported
    from tokenpace.engine.history.overview import BatchTotals, Overview

FIGURE_NAMES = {"decode_tps": "Decode speed", "ttft_s": "First-token time"}
FORMATS = {"decode_tps": format_rate, "ttft_s": format_seconds}
BATCH_COLUMNS = ("Batches", "Replies", "All replies together")
_CONDITION_WORDS = {
    "warm": "nothing unusual",
    "cached": "prompt partly reused",
    "speculative": "speculative decoding",
    "remote": wording.MARK_WORDS["network"],
    "no-kv-cache": "no KV cache",
    "cancelled": "stopped",
}
PLOT_MARKS = {
    "cold": "first after loading (cold)",
    "cached": "prompt partly reused (cached)",
    "contended": "machine was busy",
    "unusual": "unusual settings, or failed",
    "batch": "a batch, all replies together",
}


def condition_word(condition: str) -> str:
    return (wording.MARK_WORDS | _CONDITION_WORDS).get(condition, condition)


def machine_name(machine: str, processors: Mapping[str, str]) -> str:
    return f"{machine or 'unknown'} ({processors[machine]})" if processors.get(machine) else machine or "unknown"


def made_by(run: "Run") -> str:
    return f"{run.kind}: {run.workload}" if run.workload else run.kind


def batch_row(totals: "BatchTotals") -> list[str]:
    return [f"{totals.batches:,}", f"{totals.replies:,}", format_rate(totals.tokens_per_second)]


def left_out_sentence(runs: int) -> str:
    return f"The medians leave out {count(runs, 'run')} that shared the machine, in a batch or with other work."


def change_sentence(
    change: "Change", overview: "Overview", name: Callable[[str], str] = str, zone: tzinfo | None = None
) -> str:
    prompt = f"a prompt of {count(change.prompt_tokens, 'token')}"
    work = f"{change.workload} ({prompt})" if change.workload else prompt
    machine = f" on machine {change.machine}" if len(overview.machines) > 1 else ""
    show, (low, high) = FORMATS[change.figure], change.interval
    versions = ", ".join(
        f"{library} {(old or 'none')[:20]} → {(new or 'none')[:20]}" for library, (old, new) in change.versions.items()
    )
    return (
        f"{'Slower' if change.slower else 'Faster'} on {change.at.astimezone(zone):%Y-%m-%d %H:%M}: "
        f"{name(change.target)}{machine}, {work}. {FIGURE_NAMES[change.figure]} went from {show(change.before)} to "
        f"{show(change.after)} ({change.after / change.before - 1:+.0%}; 99% interval {low - 1:+.0%} to "
        f"{high - 1:+.0%}; {change.runs[0]:,} and {change.runs[1]:,} runs). "
        + (f"Changed: {versions}." if versions else "No version changed.")
    )


def import_summary(imported: "Imported") -> str:
    return f"Imported {count(imported.added, 'new run')}; skipped {count(imported.duplicates, 'duplicate')}."


def deletion_question(runs: int) -> str:
    return f"Delete {count(runs, 'run')} for good? Chats keep their text, but lose these runs' figures."
