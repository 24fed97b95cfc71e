"""Reading text as people save it, and writing files that are whole or absent."""

import gzip
import json
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from tokenpace.engine.core.errors import InputError

MAX_JSON_CHARACTERS = 2**26
_BLOCK = 2**20
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
# Joining files, pasting from the web or a chat, and DOS leave marks, fences and comments behind.
_GAP = re.compile(r"(?:[\s,\ufeff\u200b\x1a]+|(?:```|//|#).*)*+")


class TextFile:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, gzipped if the name says so. It is read in flat memory."""

    def __init__(self, path: Path) -> None:
        import chardet  # spares `--help` the wait

        self.path = path
        with self.open() as file:
            head = block = file.read(_BLOCK)
            while block and block.isascii():  # which says nothing about the rest
                block = file.read(_BLOCK)
            sample = block + file.read(4) if block else head
        unicode = json.detect_encoding(head)
        found = chardet.detect(sample, max_bytes=2 * _BLOCK, include_encodings=[unicode, "cp1252"], compat_names=False)
        self._encoding = found["encoding"] or unicode
        guessed = self._encoding == "cp1252" and not sample.isascii()
        self.notes = [f"{path.name} is not whole UTF-8, and was read as Windows-1252."] if guessed else []

    @contextmanager
    def open(self) -> Iterator[Any]:
        try:
            with gzip.open(self.path) if self.path.suffix.lower() == ".gz" else self.path.open("rb") as file:
                yield file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(
                f"{self.path.name} is cut short, or is not a gzip file. Fetch or pack it again."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error

    def lines(self, longest: int = -1) -> Iterator[str]:
        """A line beyond `longest` comes in pieces."""
        number = 1
        with self.open() as file, TextIOWrapper(file, self._encoding, "surrogateescape") as text:
            try:
                while line := text.readline(longest):
                    if _NOT_TEXT.search(line):
                        raise UnicodeError
                    yield line
                    number += line.endswith("\n")
            except UnicodeError as error:
                raise InputError(
                    f"{self.path.name}, line {number}: this is not text, or it mixes encodings, or it is cut in the "
                    "middle of a character. Save it whole, as UTF-8 text."
                ) from error

    def line_starts(self, longest: int) -> Iterator[str]:
        """Each line, cut to this length."""
        is_rest = False
        for piece in self.lines(longest):
            if not is_rest:
                yield piece
            is_rest = not piece.endswith("\n")

    def json_values(self) -> Iterator["JsonValue"]:
        return read_json_values(self.lines(_BLOCK))


@dataclass(frozen=True, slots=True)
class JsonValue:
    line: int
    value: Any
    """If there is a problem, the text of its line."""
    list_number: int | None = None
    """Which of the file's outermost lists it is in."""
    problem: str | None = None
    fatal: bool = False
    """The problem is not confined to its line, so nothing follows."""


def read_json_values(pieces: Iterable[str]) -> Iterator[JsonValue]:
    """Each value of JSON Lines, of indented objects, or of a list, as the text streams in."""
    decode, pieces = json.JSONDecoder(strict=False).raw_decode, iter(pieces)
    text, at, line, lists, inside, more, needs_comma = "", 0, 1, 0, False, True, False
    while True:
        gap = _GAP.match(text, at)[0]  # type: ignore[index]
        start = end = at + len(gap)
        value, problem, in_list = None, None, lists if inside else None
        is_bracket = text.startswith("]" if inside else "[", start)
        try:
            if inside and needs_comma and "," not in gap and not is_bracket and start < len(text):
                raise json.JSONDecodeError("Expecting ',' delimiter", text, start)
            value, end = (None, start + 1) if is_bracket else decode(text, start)
        except json.JSONDecodeError as error:
            end = len(text) if error.msg.startswith("Unterminated") else error.pos
            problem = f"the JSON is damaged or cut short ({error.msg.removesuffix(' at')})"
        except (ValueError, RecursionError):
            problem = "a number is too long, or the JSON is nested too deeply"
        # No token but a string spans lines, so only what reaches the last line can have been cut by the piece's end.
        is_whole = is_bracket or isinstance(value, dict | list) or text.find("\n", end) >= 0
        if more and not is_whole and not (inside and problem is None and end < len(text) - 2):
            if len(text) - at > MAX_JSON_CHARACTERS:
                problem = f"an entry can have {MAX_JSON_CHARACTERS:,} characters at most"
                yield JsonValue(line, "", in_list, problem, fatal=True)
                return
            added = _take(pieces, min(len(text) - at, MAX_JSON_CHARACTERS - (len(text) - at)))
            text, at, more = text[at:] + added, 0, bool(added)
            continue
        line += gap.count("\n")
        if start == len(text):
            if inside:
                yield JsonValue(line, "", in_list, "the list is cut short", fatal=True)
            return
        if is_bracket:
            at, inside, lists, needs_comma = end, not inside, lists + (not inside), False
            continue
        if not inside and not isinstance(value, dict):
            line_end = len(text) if (found := text.find("\n", start)) < 0 else found
            if not problem and (end > line_end or not _GAP.fullmatch(text, end, line_end)):
                problem = "the JSON is damaged or cut short (Extra data)"
            if problem and (own := text[start:line_end].strip()) != "{":
                yield JsonValue(line, own, problem=problem)
                at = line_end
                continue
        if problem:
            yield JsonValue(line + text.count("\n", start, end), "", in_list, problem, fatal=True)
            return
        yield JsonValue(line, value, in_list)
        at, line, needs_comma = end, line + text.count("\n", start, end), True


def _take(pieces: Iterator[str], characters: int) -> str:
    """At least one piece, and this many characters if there are as many."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        if (characters := characters - len(piece)) <= 0:
            break
    return "".join(taken)


def read_text(path: Path) -> str:
    return "".join(TextFile(path).lines())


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
