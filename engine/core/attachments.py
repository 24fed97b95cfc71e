"""Files that go with a message. The model reads their text, so text, code, PDF and Word files are turned into text."""

import base64
import io
import json
import logging
import operator
import os
import re
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from xml.etree import ElementTree

from pydantic import Field

from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.core.files import decode_text
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.units import count, format_size
from tokenpace.engine.core.validation import Text, Validated

MAX_FILES = 20
"""One message can have this many files."""
MAX_FILE_CHARACTERS = 1_000_000
MAX_PDF_PAGES = 500
_NAME_LENGTH = 200
_KINDS = "Attach text, code, PDF or Word (.docx) files."
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # also the start of any Office file that has a password
_PDF_PACKINGS = ("zlib", "lzw", "run_length", "brotli", "array_based_stream")
_WORD_PARTS = [rf"word/{part}\d*\.xml" for part in ("header", "document", "footnotes", "endnotes", "footer")]
_WORD_CHARACTERS = {"p": "\n", "br": "\n", "cr": "\n", "tab": "\t", "noBreakHyphen": "-"}

# pypdf logs each flaw that it repairs, which Python would print to the terminal.
logging.getLogger("pypdf").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class FileLimits:
    """The limits on reading one attached file. A public server has lower ones."""

    bytes: int = 20_000_000
    unpacked_bytes: int = 20_000_000
    """The most bytes that one page's streams in a PDF, or the XML of a Word file, may decompress to."""
    characters: int = MAX_FILE_CHARACTERS
    reading_s: float = 20
    """The most CPU time that reading one PDF may take."""

    def check_bytes(self, name: str, size: int) -> None:
        if size > self.bytes:
            raise _too_large(f"{name} is larger than the limit of {format_size(self.bytes)} for a file.")

    def check_characters(self, name: str, characters: int) -> None:
        if characters > self.characters:
            raise _too_large(f"{name} has more text than the limit of {self.characters:,} characters.")


FILE_LIMITS = FileLimits()


class Attachment(Validated):
    """The name and the whole text of a file. The file's own bytes are not kept."""

    name: Text = Field(min_length=1, max_length=_NAME_LENGTH)
    text: Text = Field(max_length=MAX_FILE_CHARACTERS)
    pages_without_text: tuple[int, ...] = Field(default=(), max_length=MAX_PDF_PAGES, exclude_if=operator.not_)

    @classmethod
    def read(cls, name: str, data: bytes, limits: FileLimits = FILE_LIMITS) -> Self:
        """Reads a file, telling its type by its content and not its name. A file over the limits is refused."""
        name = "".join(filter(str.isprintable, name)).strip()[-_NAME_LENGTH:] or "file"
        limits.check_bytes(name, len(data))
        empty_pages: list[int] = []
        if data[:1024].lstrip().startswith(b"%PDF-"):
            pages = _read_pdf(name, data, limits)
            empty_pages = [number for number, page in enumerate(pages, 1) if not page]
            if len(empty_pages) == len(pages):
                scan = f"{name} has no text, so it is probably a scan. Run text recognition (OCR) on it first."
                raise InputError(scan, "file_without_text")
            text = "\n\n".join(page or f"[Page {number} has no text.]" for number, page in enumerate(pages, 1))
        elif data.startswith(b"PK\x03\x04"):
            text = _read_word(name, data, limits)
        elif data.startswith(_OLD_OFFICE):
            raise InputError(f"{name} is an old Office file, or has a password. Save it as .docx or PDF, without one.")
        else:
            text = _read_text(name, data)
        if not text.strip():
            raise InputError(f"{name} has no text. {_KINDS}", "file_without_text")
        limits.check_characters(name, len(text))
        return cls(name=name, text=text, pages_without_text=empty_pages)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        path = Path(path).expanduser()
        try:
            with path.open("rb") as file:
                return cls.read(path.name, file.read(FILE_LIMITS.bytes + 1))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None

    @classmethod
    def from_base64(cls, name: str, encoded: str, limits: FileLimits = FILE_LIMITS) -> Self:
        """Reads a file as an API carries it: in base64, bare or as a data URL."""
        try:
            data = base64.b64decode("".join(encoded.rpartition(",")[2].split()), validate=True)
        except ValueError:
            raise InputError(f"The data of {name[:_NAME_LENGTH]} is not valid base64. Encode it again.") from None
        return cls.read(name, data, limits)

    @property
    def warnings(self) -> list[Notice]:
        if not (pages := self.pages_without_text):
            return []
        listed = ", ".join(map(str, pages[:10])) + ("…" if len(pages) > 10 else "")
        message = f"{self.name} has {count(len(pages), 'page')} with no text ({listed}). The model cannot read a scan."
        return [Notice(message, "pages_without_text", severity="serious")]

    def for_prompt(self) -> str:
        return f"<file name={json.dumps(self.name, ensure_ascii=False)}>\n{self.text.rstrip()}\n</file>"


def _too_large(problem: str) -> InputError:
    return InputError(f"{problem} Attach a part.", "file_too_large")


def _read_text(name: str, data: bytes) -> str:
    try:
        return decode_text(data, name)
    except InputError as error:
        raise InputError(f"{error} {_KINDS}") from None


def _read_pdf(name: str, data: bytes, limits: FileLimits) -> list[str]:
    """Returns the text of each page."""
    import pypdf

    deadline, pages = time.thread_time() + limits.reading_s, list[str]()
    unpacked: dict[str, Any] = {f"{kind}_maximum_output_length": limits.unpacked_bytes for kind in _PDF_PACKINGS}

    def check_time(*_: object) -> None:
        if time.thread_time() > deadline:
            raise _too_large(f"{name} could not be read within {limits.reading_s} s.")

    try:
        with pypdf.apply_configuration(**unpacked):
            reader = pypdf.PdfReader(io.BytesIO(data))
            if (length := len(reader.pages)) > MAX_PDF_PAGES:
                raise _too_large(f"{name} has {length:,} pages, and the limit is {MAX_PDF_PAGES}.")
            for page in reader.pages:
                check_time()
                text = page.extract_text(visitor_operand_before=check_time)
                pages.append(text.encode(errors="replace").decode().replace("\0", "").strip())
                limits.check_characters(name, sum(map(len, pages)))
    except InputError:
        raise
    except pypdf.errors.FileNotDecryptedError:
        raise InputError(f"{name} has a password. Save a copy without one.") from None
    except Exception as error:  # a damaged PDF can fail anywhere in the parser
        raise InputError(f"{name} cannot be read as a PDF ({brief(error, 100)}). Save it again.") from None
    return pages


def _read_word(name: str, data: bytes, limits: FileLimits) -> str:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts = [part for kind in _WORD_PARTS for part in archive.infolist() if re.fullmatch(kind, part.filename)]
            if not parts:
                raise InputError(f"{name} is not a Word file. {_KINDS} Save a spreadsheet as CSV.")
            if sum(part.file_size for part in parts) > limits.unpacked_bytes:
                raise _too_large(f"{name} unpacks to more than the limit of {format_size(limits.unpacked_bytes)}.")
            texts = [_word_text(ElementTree.fromstring(archive.read(part))).strip() for part in parts]
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib and the XML parser each have errors of their own
        raise InputError(f"{name} cannot be read as a Word file ({brief(error, 100)}). Save it again.") from None
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


def _word_text(element: ElementTree.Element) -> str:
    """Returns the text as Word shows it with all changes accepted. A table has one line for each row."""
    match element.tag.rpartition("}")[2]:
        case "t":
            return element.text or ""
        case "pPr":  # a paragraph's properties, which say whether it is an item of a list
            return "" if element.find("{*}numPr") is None else "- "
        case "del" | "moveFrom" | "Fallback":  # Fallback repeats a text box for older programs
            return ""
        case "tr":
            cells = (cell for cell in element if cell.tag.endswith(("}tc", "}sdt")))
            return " | ".join(" ".join(_word_text(cell).split()) for cell in cells) + "\n"
        case tag:
            return "".join(map(_word_text, element)) + _WORD_CHARACTERS.get(tag, "")
