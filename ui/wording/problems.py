"""An error in the page's words: its own labels in place of the code's fields, and no command-line flags."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tokenpace.engine.core.errors import InputError

LABELS = {
    "max_tokens": "Max tokens",
    "temperature": "Temperature",
    "top_k": "Top-k",
    "top_p": "Top-p",
    "min_p": "Min-p",
    "repetition_penalty": "Repetition penalty",
    "presence_penalty": "Presence penalty",
    "frequency_penalty": "Frequency penalty",
    "seed": "Seed",
    "eos_token": "End token",
    "ignore_eos": "Ignore the end token",
    "kv_cache": "Use the KV cache",
    "stop": "Stop texts",
    "stop_tokens": "Stop tokens",
    "speculate": "Guess tokens ahead",
    "draft": "Draft model",
    "json_schema": "JSON schema",
    "logit_bias": "Token bias",
    "system": "System prompt",
    "template": "Chat template",
    "jinja": "Jinja template",
    "tokenizer": "Tokenizer",
    "raw": "Raw mode",
    "think": "Thinking",
    "reasoning_effort": "Thinking effort",
    "thinking_tokens": "Thinking budget",
    "tools": "Tools",
    "target": "Model",
    "messages": "Message",
    "--tokenizer": "Tokenizer",
    "--template": "Chat template",
    "--max-tokens": "Max tokens",
    "--thinking-tokens": "Thinking budget",
}
"""By field or flag. A tab adds its own."""
# What only whoever starts Tokenpace can change has no control on the page.
_AT_START = {
    "--trust-remote-code": "Only whoever starts Tokenpace can allow that: its help says how.",
    "--endpoint": "A remote server is named when Tokenpace starts: its help says how.",
}
_FLAG = re.compile(r"""(?<![^\s(`])--[a-z][a-z-]+""")
_FIELD = re.compile(r"(?:^|; )([a-z_]+(?:\.[^\s:]+)*): ")
_SENTENCE_END = re.compile(r"(?<=[.?])\s+(?=[A-Z-])")


@dataclass(frozen=True)
class PageProblem:
    label: str
    """Of the control that caused it, or empty."""
    message: str

    def __str__(self) -> str:
        return f"{self.label}: {self.message}" if self.label else self.message


def page_problems(error: object, labels: Mapping[str, str] | None = None) -> list[PageProblem]:
    """`error` is an exception, or its text as it was stored."""
    labels = LABELS | dict(labels or {})
    found = [
        PageProblem(_label(path, labels), _sentence(_reworded(message, labels)))
        for path, message in _by_field(error, labels)
    ]
    return list(dict.fromkeys(found)) or [PageProblem("", _reworded(str(error), labels))]


def in_page_words(error: object, labels: Mapping[str, str] | None = None) -> str:
    return " ".join(map(str, page_problems(error, labels)))


def _by_field(error: object, labels: Mapping[str, str]) -> list[tuple[list[str], str]]:
    if isinstance(error, InputError) and error.problems:
        return [(path.split("."), message) for path, message in error.problems]
    # Stored, it reads `field.0: message; other: message.`
    before, *parts = _FIELD.split(str(error))
    paths = [path.split(".") for path in parts[::2]]
    # A model's or a file's name can stand before a colon too.
    if before or not any(path[0] in labels or path[-1].isdecimal() for path in paths[:1]):
        return []
    return list(zip(paths, parts[1::2], strict=True))


def _sentence(message: str) -> str:
    return re.sub(r"^input should", "it should", message).rstrip(".") + "."


def _label(path: list[str], labels: Mapping[str, str]) -> str:
    return next((labels[part] for part in reversed(path) if part in labels), path[0].replace("_", " ").capitalize())


def _reworded(text: str, labels: Mapping[str, str]) -> str:
    sentences = []
    for place, sentence in enumerate(_SENTENCE_END.split(text)):
        foreign = [flag for flag in _FLAG.findall(sentence) if flag not in labels]
        if foreign and place:  # advice for a terminal. The first sentence is the cause, and stays
            sentences.append(_AT_START.get(foreign[0], ""))
        else:
            sentences.append(_FLAG.sub(lambda flag: f"“{labels.get(flag[0]) or flag[0][2:]}”", sentence))
    fields = "|".join(re.escape(field) for field in labels if "_" in field)
    worded = " ".join(filter(None, sentences))
    return re.sub(rf"""(?<![\w'"/.-])({fields})(?![\w'"/])""", lambda field: f"“{labels[field[0]]}”", worded)
