"""Searches the text of runs, and extracts the user's own words from a templated prompt."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from tokenpace.engine.core.run import Run

_CHUNK = 50
# How chat templates open the user's turn, and what ends it: any control token, or the assistant's plain heading.
_USER_TURN = re.compile(r"(?im)\[INST\]|(?:^|[>|｜])(?:user|human)(?:\n|: |[|｜]>|<\|\w+\|>)")
_CONTROL = re.compile(r"(?im)<[|｜][^<>\n]{1,40}>|<\w+_\w+>|</?s>|<image>|\[/INST\]|^assistant:")
_FILE = re.compile(r'<file name="([^\n]{1,400})">\n.*?\n</file>\s*', re.DOTALL)


def search_runs(
    find: Callable[[Iterable[str]], dict[str, Run]], ids: Sequence[str], search: str
) -> Iterator[tuple[int, Run]]:
    """Yields (index in `ids`, run) for each run that has all the words in its prompt or reply, ignoring case."""
    words = search.casefold().split()
    for start in range(0, len(ids), _CHUNK):
        runs = find(chunk := ids[start : start + _CHUNK])
        for place, run in enumerate(map(runs.get, chunk), start):
            if run and all(word in f"{run.prompt}\n{run.text}".casefold() for word in words):
                yield place, run


def prompt_start(run: Run, length: int = 80) -> str:
    """Returns the first words of the user's last message, without the system prompt and the template around it."""
    text = run.prompt
    if run.remote:
        with contextlib.suppress(ValueError, TypeError, LookupError):  # a raw prompt is stored as it is
            text = [str(turn["content"]) for turn in json.loads(text) if turn["role"] == "user"][-1]
    text = _USER_TURN.split(_FILE.sub(r"[\1] ", text))[-1]
    start = " ".join(next(filter(str.strip, _CONTROL.split(text)), "")[: 10 * length].split())
    return start if len(start) <= length else start[: length - 1] + "…"
