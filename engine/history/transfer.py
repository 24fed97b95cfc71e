"""Exports runs to a file, and imports them. An imported file is not trusted, so each run is checked."""

import json
from collections.abc import Iterable, Iterator
from datetime import UTC
from pathlib import Path
from typing import TextIO

from pydantic import ValidationError

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import JsonValue, TextFile, replacing
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.validation import explain
from tokenpace.engine.history.filters import YEARS

FORMAT, VERSION = "tokenpace-history", 1
_PIECE = 2**16
_WAY_OUT = "Nothing was imported. Use a file from `tokenpace history export` or `tokenpace history list --json`."
_NAME_LENGTHS = {"id": 32, "session": 32, "kind": 32, "target": 4096}
_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens", "forced_tokens", "batch_size")
_TIMINGS = ("load_s", "queue_s", "ttft_s", "total_s", "decode_tps", "prefill_tps", "token_times_s")
_LIMITS = {
    **dict.fromkeys((*_COUNTS, "token_ids", "prompt_token_ids"), 2**31 - 1),
    **dict.fromkeys(("peak_memory_bytes", "model_memory_bytes", "model_disk_bytes"), 2**63 - 1),
    **dict.fromkeys(_TIMINGS, 10**15),
}


def write_runs(file: TextIO, runs: Iterable[Run]) -> int:
    """Writes the runs as JSON Lines, and returns how many. It writes only ASCII, which no editor's encoding damages."""
    file.write(json.dumps({"format": FORMAT, "version": VERSION}) + "\n")
    written = 0
    for run in runs:
        file.write(json.dumps(run.model_dump(mode="json"), separators=(",", ":")) + "\n")
        written += 1
    return written


def save_runs(path: Path, runs: Iterable[Run]) -> int:
    try:
        with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
            return write_runs(file, runs)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error


def read_runs(path: Path) -> Iterator[Run]:
    """Yields a file's runs one at a time, from JSON Lines or from a JSON list."""
    file = TextFile(path)
    if not any(line.strip() for line in file.lines(_PIECE)):
        raise InputError(f"{path.name}, line 1: the file is empty. {_WAY_OUT}")
    for entry in file.json_values():
        try:
            if run := _to_run(entry):
                yield run
        except ValueError as error:
            problem = explain(error) if isinstance(error, ValidationError) else str(error)
            raise InputError(f"{path.name}, line {entry.line}: {problem[:300].rstrip('.')}. {_WAY_OUT}") from None


def _to_run(entry: JsonValue) -> Run | None:
    """Returns the entry's run, or None for the header of an export. Raises ValueError for anything else."""
    fields = entry.value
    if entry.problem and fields[:1] in ("", "{"):
        raise ValueError(entry.problem)
    if not isinstance(fields, dict):
        raise ValueError(f"a run starts with {{, not with {fields!r:.20}")
    if fields.get("format") == FORMAT:
        if (version := fields.get("version")) != VERSION:
            raise ValueError(f"this is format {version!r:.20}, and this Tokenpace reads format {VERSION}. Upgrade it")
        return None
    if not {"id", "target"} <= fields.keys():
        raise ValueError("this is not a run")
    try:
        json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise ValueError("a number is not finite, or a text is not valid Unicode") from None
    run = Run.model_validate(fields | {"owner": None})
    _check(run)
    run.model_dump(mode="json")  # fail here on a run that cannot be stored, before any run is imported
    return run if run.created_at.tzinfo else run.model_copy(update={"created_at": run.created_at.replace(tzinfo=UTC)})


def _check(run: Run) -> None:
    for name, length in _NAME_LENGTHS.items():
        if not (0 < len(text := getattr(run, name)) <= length and text.isprintable()):
            raise ValueError(f"{name} must be 1 to {length} printable characters")
    for name, limit in _LIMITS.items():
        value = getattr(run, name) or 0
        values = value if isinstance(value, list) else [value]
        if not (min(values) >= 0 and max(values) <= limit and sum(values) >= 0):  # the sum finds a NaN
            raise ValueError(f"{name} must be from 0 to {limit:,}")
    if run.created_at.year not in YEARS:
        raise ValueError(f"created_at must be in the years {YEARS[0]} to {YEARS[-1]}")
    if (threads := run.runtime.details.get("threads_asked")) is not None and threads not in range(1, 1025):
        raise ValueError("threads_asked must be from 1 to 1,024")
