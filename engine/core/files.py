"""Reading text as people save it, and writing files that are whole or absent."""

import codecs
import json
import os
import uuid
from pathlib import Path
from typing import Any

from tokenpace.engine.core.errors import InputError

_BYTE_ORDER_MARKS = (  # UTF-32's mark begins with UTF-16's, so it goes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def detect_encoding(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, or else Windows-1252. Checks the whole file, in flat memory."""
    with path.open("rb") as file:
        head = file.read(4096)
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if head.startswith(mark)), None)
    even, odd = head[0::2].count(0), head[1::2].count(0)
    # In UTF-16 without a mark, every other byte of Latin text is zero. A stray NUL is not enough.
    if encoding is None and abs(even - odd) > len(head) / 8:
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    line, has_accents = _scan(path, encoding or "utf-8")
    if line is None:
        return encoding or "utf-8"
    if encoding is None and not has_accents and _scan(path, "cp1252")[0] is None:
        return "cp1252"
    raise InputError(f"{path.name}, line {line}: this is not text, or it mixes encodings. Save the file as UTF-8 text.")


def _scan(path: Path, encoding: str) -> tuple[int | None, bool]:
    """The first line that does not decode, and whether anything beyond ASCII did."""
    bad_line, has_accents = None, False
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        number = 0
        try:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    return number, True
                if not line.isascii():
                    undecoded = sum("\udc80" <= character <= "\udcff" for character in line)
                    bad_line = bad_line or (number if undecoded else None)
                    has_accents = has_accents or not undecoded
        except UnicodeError:
            return number + 1, True
    return bad_line, has_accents


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding=detect_encoding(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_json(path: Path) -> dict[str, Any]:
    """A model's JSON file; empty if the model has none."""
    if not path.is_file():
        return {}
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}. Repair or replace the file.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} should hold a JSON object. Repair or replace the file.")
    return value


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_text(text, encoding="utf-8")
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Without this, a power cut can keep a rename and lose the contents."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
