"""Exports runs to a file, and imports them. An imported file is not trusted, so each run is checked."""

import contextlib
import json
import uuid
from collections.abc import Iterable, Iterator
from datetime import UTC
from pathlib import Path
from typing import Any, TextIO

from pydantic import ValidationError

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import TextFile, flush_to_disk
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
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with partial.open("w", encoding="utf-8", newline="\n") as file:
            written = write_runs(file, runs)
        flush_to_disk(partial)
        partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return written


class _Fault(Exception):
    """A fault in an imported file. Its arguments are the line's number and what is wrong there."""


def read_runs(path: Path) -> Iterator[Run]:
    """Yields a file's runs one at a time, from JSON Lines or from a JSON list."""
    file = TextFile(path)
    try:
        if not any(line.strip() for line in file.lines(_PIECE)):
            raise _Fault(1, "the file is empty")
        for entry in file.json_values():
            if entry.problem and entry.value[:1] in ("", "{"):
                raise _Fault(entry.line, entry.problem)
            if not isinstance(entry.value, dict):
                raise _Fault(entry.line, f"a run starts with {{, not with {entry.value!r:.20}")
            if entry.value.get("format") == FORMAT:
                _check_version(entry.line, entry.value.get("version"))
            else:
                yield _to_run(entry.line, entry.value)
    except _Fault as fault:
        line, problem = fault.args
        raise InputError(f"{path.name}, line {line}: {problem.rstrip('.')}. {_WAY_OUT}") from None


def _check_version(line: int, version: object) -> None:
    if version != VERSION:
        raise _Fault(line, f"this is format {version!r:.20}, and this Tokenpace reads format {VERSION}. Upgrade it")


def _to_run(line: int, fields: dict[str, Any]) -> Run:
    if not {"id", "target"} <= fields.keys():
        raise _Fault(line, "this is not a run")
    try:
        json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise _Fault(line, "a number is not finite, or a text is not valid Unicode") from None
    try:
        run = Run.model_validate(fields | {"owner": None})
        _check(run)
        run.model_dump(mode="json")  # what cannot be stored must fail now, before anything is
    except ValueError as error:
        raise _Fault(line, (explain(error) if isinstance(error, ValidationError) else str(error))[:300]) from None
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
