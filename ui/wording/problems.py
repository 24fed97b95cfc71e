"""Rewords errors and notices, so that a request's field is called by its label on the page or by its flag."""

import re
from collections.abc import Mapping
from typing import NamedTuple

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
    "speculate": "Speculative decoding",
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
}
"""The page's label for each field that several tabs have. A tab adds its own."""
HINTS = {
    "task_name_in_use": "To replace it, tick “Replace a task of this name” and start again.",
    "remote_code": "Only whoever starts Tokenpace can allow that: its help says how.",
    "unknown_device": "A remote server is named when Tokenpace starts: its help says how.",
}
"""The hint that the page adds to an error or a notice, by its code."""
_QUOTED_CODE = re.compile(r"`([^`\n]+)`")


class WordedProblem(NamedTuple):
    """A message, and the label or flag of the control that caused it. The label is empty if no control did."""

    label: str
    message: str

    def __str__(self) -> str:
        return f"{self.label}: {self.message}" if self.label else self.message


def worded_problems(
    problem: object, names: Mapping[str, str], hints: Mapping[str, str], quote: str = "{}"
) -> list[WordedProblem]:
    """Words an error, a notice or plain text. `names` maps fields to labels or flags, and `hints` codes to advice.

    If a message has its own field in backticks, that is replaced by the label or flag, formatted with `quote`.
    """
    if listed := getattr(problem, "problems", ()):
        found = [WordedProblem(_name(path, names), _sentence(message, path, names)) for path, message in listed]
        return list(dict.fromkeys(found))
    field, message = getattr(problem, "field", None) or "", str(problem)
    if name := _name(field, names):
        message = message.replace(f"`{field.rpartition('.')[2]}`", quote.format(name))
    hint = hints.get(getattr(problem, "code", ""))
    return [WordedProblem(name, f"{message} {hint}" if hint else message)]


def page_problems(problem: object, labels: Mapping[str, str] | None = None) -> list[WordedProblem]:
    """Words a problem with the page's labels, and with quotation marks in place of backticks."""
    found = worded_problems(problem, LABELS | dict(labels or {}), HINTS, "“{}”")
    return [WordedProblem(each.label, _QUOTED_CODE.sub(r"“\1”", each.message)) for each in found]


def in_page_words(problem: object, labels: Mapping[str, str] | None = None) -> str:
    """Returns a problem as one text. An error starts with its control's label, and a notice is only its sentence."""
    found = page_problems(problem, labels)
    return " ".join(each.message if isinstance(problem, str) else str(each) for each in found)


def _name(path: str, names: Mapping[str, str]) -> str:
    return next((names[part] for part in reversed(path.split(".")) if part in names), "")


def _sentence(message: str, path: str, names: Mapping[str, str]) -> str:
    """Makes a sentence of a validation message. A field that has no control is named in front of it."""
    if path and not _name(path, names):
        message = f"{path.partition('.')[0].replace('_', ' ').capitalize()}: {message}"
    return message.rstrip(".") + "."
