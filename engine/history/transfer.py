"""The export format, and the reading of runs from files that nobody has vouched for."""

import contextlib
import json
import re
import uuid
from collections.abc import Iterable, Iterator
from datetime import UTC
from pathlib import Path
from typing import Any, TextIO

from pydantic import ValidationError

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import detect_encoding, flush_to_disk
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.validation import explain
from tokenpace.engine.history.filters import YEARS

FORMAT, VERSION = "tokenpace-history", 1
MAX_RUN_CHARACTERS = 2**26
_CHUNK = 2**20
_BETWEEN = re.compile(r"[\s,\[\]\ufeff\x1a]*")  # joined files have marks in the middle, and DOS's end with Ctrl-Z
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
    """All ASCII, so that no editor's or shell's encoding can damage it."""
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
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return written


class _Fault(Exception):
    """A line's number, and what is wrong there."""


def read_runs(path: Path) -> Iterator[Run]:
    try:
        with path.open(encoding=detect_encoding(path)) as file:
            for line, fields in _objects(file):
                if fields.get("format") == FORMAT:
                    _check_version(line, fields.get("version"))
                else:
                    yield _to_run(line, fields)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except _Fault as fault:
        line, problem = fault.args
        raise InputError(f"{path.name}, line {line}: {problem.rstrip('.')}. {_WAY_OUT}") from None


def _objects(file: TextIO) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each JSON object with its line, whether they follow one another or are in a list. Memory stays flat."""
    decoder, text, at, line, depth, empty = json.JSONDecoder(), "", 0, 1, 0, True
    while True:
        gap = _BETWEEN.match(text, at)[0]  # type: ignore[index]
        at, line, depth = at + len(gap), line + gap.count("\n"), depth + gap.count("[") - gap.count("]")
        empty = empty and "[" not in gap
        if text[at : at + 1] not in ("{", ""):
            raise _Fault(line, f"a run starts with {{, not with {text[at : at + 20]!r}")
        try:
            fields, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            rest = text[at:]
            # No JSON token spans lines, so a fault before the last line is not the chunk's end.
            if "\n" not in text[error.pos :] and (more := file.read(max(_CHUNK, len(rest)))):
                if len(rest) >= MAX_RUN_CHARACTERS:
                    raise _Fault(line, f"a run can have {MAX_RUN_CHARACTERS:,} characters at most") from None
                text, at = rest + more, 0
                continue
            if rest:
                line += text.count("\n", at, error.pos)
                raise _Fault(line, f"the JSON is damaged or cut short ({error.msg.removesuffix(' at')})") from None
            if depth or empty:
                raise _Fault(line, "the list is cut short" if depth else "the file is empty") from None
            return
        except (ValueError, RecursionError):
            raise _Fault(line, "a number is too long, or the JSON is nested too deeply") from None
        yield line, fields
        at, line, empty = end, line + text.count("\n", at, end), False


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
