"""Server-sent events, from bytes that may be cut anywhere."""

import codecs
import re

MAX_EVENT_CHARACTERS = 16_000_000
# Only these end a line. A model can write U+2028 and its kin, at which str.splitlines would cut too.
_LINE_END = re.compile(r"\r\n|\r|\n")


class EventReader:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")("replace")
        self._line = ""
        self._after_return = False
        self._data: list[str] = []
        self._size = 0

    def push(self, data: bytes) -> list[str]:
        """The data of each event that is now whole."""
        text = self._decoder.decode(data)
        if not text:
            return []
        first, *later = _LINE_END.split(text.removeprefix("\n") if self._after_return else text)
        self._after_return = text.endswith("\r")
        *lines, self._line = self._line + first, *later
        events = [event for line in lines if (event := self._read(line))]
        if self._size + len(self._line) > MAX_EVENT_CHARACTERS:
            raise ValueError(f"an event of over {MAX_EVENT_CHARACTERS:,} characters")
        return events

    def flush(self) -> list[str]:
        """A last event whose line is whole, but lacks the blank line after it."""
        return [event] if (event := self._read("")) else []

    def _read(self, line: str) -> str | None:
        if not line:
            event, self._data, self._size = "\n".join(self._data), [], 0
            return event
        name, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if name in ("data", "error"):  # llama.cpp has used the second
            self._data.append(value if name == "data" else f'{{"error": {value}}}')
            self._size += len(line)
        return None
