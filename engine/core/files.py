"""Reads users' text and JSON files in the common encodings, and writes files atomically."""

import gzip
import json
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.notices import Notice

MAX_JSON_CHARACTERS = 2**26
_BLOCK = 2**23
# In Windows-1252, an accented letter and two closing marks, as in « café », only happen to be valid UTF-8.
_UTF8_LETTER = re.compile(
    rb"[\xc2-\xc5\xce-\xd1\xd7-\xd9][\x80-\xbf]|[\xe0-\xf0](?![\x85\x94\xa0\xbb]{2})[\x80-\xbf]{2}"
)
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_INVISIBLE = " \t\n\ufeff\u200b\x1a"  # these are left behind by joining files, pasting from the web, and DOS
_NOT_JSON = ("```", "//", "#")  # code fences and comments: no line of JSON starts with these
_TOO_LONG = f"an entry can have {MAX_JSON_CHARACTERS:,} characters at most"


def _encoding_of(data: bytes) -> str:
    import chardet  # imported here, so that `--help` does not wait for it

    # chardet takes UTF-8 with one stray byte for Windows-1252. Reading it as UTF-8 reports that byte instead.
    allowed = [json.detect_encoding(data), *([] if data.isascii() or _UTF8_LETTER.search(data) else ["cp1252"])]
    options: dict[str, Any] = {"max_bytes": _BLOCK, "no_match_encoding": allowed[0], "compat_names": False}
    return chardet.detect(data, include_encodings=allowed, **options)["encoding"] or allowed[0]


def _decoded_lines(file: Any, encoding: str, name: str, longest: int = -1) -> Iterator[str]:
    number = 1
    try:
        with TextIOWrapper(file, encoding, "surrogateescape") as text:
            while line := text.readline(longest):
                if _NOT_TEXT.search(line):
                    raise UnicodeError
                yield line
                number += line.endswith("\n")
    except UnicodeError as error:
        raise InputError(
            f"{name}, line {number}: this is not text, or it mixes encodings, or it is cut in the middle of a "
            "character. Retype what is damaged there, and save the file as UTF-8.",
            "not_text",
        ) from error


def decode_text(data: bytes, name: str) -> str:
    """Decodes a user's file as `TextFile` does. `name` is the file's name for error messages."""
    return "".join(_decoded_lines(BytesIO(data), _encoding_of(data), name))


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Opens a user's file, and unpacks it on the way if its name ends in .gz."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path.name} is cut short, or is not a gzip file. Fetch or pack it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


class TextFile:
    """A user's text file, in UTF-8, UTF-16, UTF-32 or Windows-1252. Memory does not grow with its size."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_bytes(path) as file:
            self._encoding = _encoding_of(file.read(_BLOCK))
        text = f"{path.name} is not UTF-8, and was read as Windows-1252."
        self.notes = [Notice(text, "not_utf8")] if self._encoding == "cp1252" else []

    def lines(self, longest: int = -1) -> Iterator[str]:
        """Yields the lines. A line of more than `longest` characters comes in pieces."""
        with open_bytes(self.path) as file:
            yield from _decoded_lines(file, self._encoding, self.path.name, longest)

    def line_starts(self, longest: int) -> Iterator[str]:
        """Yields each line, cut to `longest` characters."""
        is_rest = False
        for piece in self.lines(longest):
            if not is_rest:
                yield piece
            is_rest = not piece.endswith("\n")

    def json_values(self) -> Iterator["JsonValue"]:
        """Yields each record of a file that holds JSON Lines, a series of indented objects, or one JSON array."""
        first = next((piece for _, piece in _json_pieces(self.lines(_BLOCK))), "")
        text = first.strip(_INVISIBLE)
        is_list = text.startswith("[") and not (first.endswith("\n") and re.search(r"\],?$", text))
        if is_list or text.endswith(("{", "[", '",')) or re.fullmatch(r"\{[^}]*,", text):
            return _streamed_json(self.lines(_BLOCK), is_list)
        return _json_lines(self.line_starts(MAX_JSON_CHARACTERS + 1))


@dataclass(frozen=True, slots=True)
class JsonValue:
    line: int
    value: Any
    """The value, or the text of its line if there is a problem."""
    list_line: int | None = None
    """The line on which the outermost list that holds the value begins."""
    problem: str | None = None
    fatal: bool = False
    """The problem is not confined to its line, so the rest of the file cannot be read."""


def _json_pieces(pieces: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yields each piece of text with its line number, leaving out blank lines, comments and code fences."""
    number, is_rest = 1, False
    for piece in pieces:
        if is_rest or ((text := piece.strip(_INVISIBLE)) and not text.startswith(_NOT_JSON)):
            yield number, piece
        is_rest = not piece.endswith("\n")
        number += not is_rest


def _json_lines(lines: Iterable[str]) -> Iterator[JsonValue]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_JSON_CHARACTERS:
            yield JsonValue(number, "", problem=_TOO_LONG, fatal=True)
            return
        if not (text := line.strip(_INVISIBLE + ",")) or text.startswith(_NOT_JSON):
            continue
        try:
            value = json.loads(text, strict=False)
        except json.JSONDecodeError as error:
            yield JsonValue(number, text, problem=f"the JSON is damaged or cut short ({error.msg.removesuffix(' at')})")
        except (ValueError, RecursionError):
            yield JsonValue(number, text, problem="a number is too long, or the JSON is nested too deeply")
        else:
            if isinstance(value, list):
                yield from (JsonValue(number, each, list_line=number) for each in value)
            else:
                yield JsonValue(number, value)


def _streamed_json(pieces: Iterable[str], is_list: bool) -> Iterator[JsonValue]:
    import ijson

    found = ijson.sendable_list()
    parser = ijson.items_coro(found, "item" if is_list else "", use_float=True, multiple_values=not is_list)
    number, began, list_line, size, problem = 1, None, None, 0, None
    try:
        for number, piece in _json_pieces(pieces):
            list_line = list_line or (number if is_list else None)
            began = began or (None if piece.strip() in ("[", ",") else number)
            parser.send(piece.encode())
            size = 0 if found else size + len(piece)
            if size > MAX_JSON_CHARACTERS:
                problem = _TOO_LONG
                break
            for value in found:
                yield JsonValue(began or number, value, list_line)
                began = None
            found.clear()
        else:
            parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        problem = f"the JSON is damaged or cut short ({str(error).splitlines()[0].partition(': ')[2].rstrip('.')})"
    finally:
        with suppress(ijson.JSONError):  # the parser complains if it is left in the middle of the file
            parser.close()
    yield from (JsonValue(began or number, value, list_line) for value in found)
    if problem:
        yield JsonValue(number, "", list_line, problem, fatal=True)


def read_text(path: Path) -> str:
    return "".join(TextFile(path).lines())


def read_json(path: Path) -> dict[str, Any]:
    """Reads one of a model's JSON files, which are UTF-8. A file that does not exist gives an empty object."""
    if not path.is_file():
        return {}
    try:
        with open_bytes(path) as file:
            value = json.loads(file.read().decode("utf-8-sig"))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Repair or replace the file.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}. Repair or replace the file.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} should hold a JSON object. Repair or replace the file.")
    return value


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, and then renames it to `path`, so that a kill leaves no partial file."""
    partial = path.parent / f".{uuid.uuid4().hex}.partial"  # a name made from the file's own could be too long
    try:
        yield partial
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Refuses an output file that could not be written, before any work is done for it."""
    with suppress(OSError):  # such as for a name that is too long
        if path.parent.is_dir() and not path.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK):
            return
    raise InputError(f"Cannot write {path}. Name a file in a folder that exists and can be written.", field="output")


def flush_to_disk(path: Path) -> None:
    """Forces a file onto the disk. Without this, a power cut can keep a rename and lose the contents."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
