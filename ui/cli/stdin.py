"""Reads standard input through a file, so that it is decoded like any other and can be read twice."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenpace.engine.core.files import TextFile
from tokenpace.ui.cli.output import say


@contextmanager
def standard_input_as_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "standard input"
        with path.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        yield path


def read_prompt(argument: str) -> str:
    if argument != "-":
        return argument
    with standard_input_as_file() as path:
        return read_saved_text(path)


def read_saved_text(path: Path) -> str:
    """Returns a file's text without the final line end that editors and shells add."""
    file = TextFile(path)
    for note in file.notes:
        say(f"Warning: {note}")
    return "".join(file.lines()).removesuffix("\n")
