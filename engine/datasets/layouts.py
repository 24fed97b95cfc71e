"""From a row, in any of the layouts that prompt sets are published in, to what the model is asked."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import MAX_PROMPT_CHARACTERS, Message
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.datasets.cells import is_blank, normal, shortened, structured
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.datasets.messages import plain_calls, to_message, tool_use

CHAT_COLUMNS = ("messages", "conversations", "conversation", "turns")
TEXT_COLUMNS = ("instruction", "context", "text", "question", "input", "prompts")
EXPECTED_COLUMNS = ("expected", "answer", "label", "output")
ID_COLUMNS = ("id", "custom_id", "question_id", "prompt_id", "task_id", "idx")
_REPLY_COLUMNS = ("completion", "response")
_SYSTEM_COLUMNS = ("system", "system_prompt")
# Columns that make one prompt together, in the order that it is read in: Alpaca, Dolly, SQuAD and BoolQ.
_PAIRS = (("instruction", "input"), ("instruction", "context"), ("context", "question"), ("passage", "question"))
_SETTINGS = {
    name: name
    for name in (
        *("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty"),
        *("frequency_penalty", "seed", "stop", "ignore_eos", "logit_bias", "json_schema", "reasoning_effort"),
    )
} | {"max_completion_tokens": "max_tokens", "max_new_tokens": "max_tokens", "response_format": "json_schema"}
_TOOL_KEYS = ("tools", "tool_choice", "parallel_tool_calls")
_BODY_KEYS = {*_SETTINGS, "messages", "prompt", "model", "stream", "user", "metadata", "store", *_TOOL_KEYS}
_CHOOSE = "Name the one that holds the prompt with --column."


def to_item(value: Any, line: int | None, column: str | None = None) -> Item:
    """From a string, a list of messages, or a row."""
    if isinstance(value, Item):
        return value
    if not isinstance(value, Mapping):
        return _checked(Item(line), {"prompt": value}, ("prompt",))
    value = {str(name): _plain(field) for name, field in value.items()}
    row = {normal(name): field for name, field in value.items()}
    described = Item(
        line,
        id=_first(row, ID_COLUMNS),
        expected=_first(row, [name for name in EXPECTED_COLUMNS + _REPLY_COLUMNS if name != normal(column)]),
        columns=value,
    )
    try:
        sources = _sources(row, column)
    except InputError as error:
        return replace(described, problem=str(error))
    is_chat = sources[0] in (*CHAT_COLUMNS, "body") or not isinstance(row[sources[0]], str)
    others = {name: field for name, field in value.items() if not (is_chat and (normal(name),) == sources)}
    return _checked(replace(described, columns=others, sources=sources), row, sources)


def with_prompt(row: Mapping[str, Any], line: int | None, prompt: str) -> Item:
    """For a prompt that was made elsewhere, under the row's own system prompt and settings."""
    named = {normal(name): _plain(field) for name, field in row.items()}
    item = Item(line, expected=_first(named, EXPECTED_COLUMNS + _REPLY_COLUMNS))
    return _checked(item, named | {"": prompt}, ("",))


def _plain(value: Any) -> Any:
    """Rows from a data frame hold dates, arrays, and NaN for an empty cell; the output is JSON."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | list | tuple | Mapping | None) else str(value)


def _first(row: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((row[name] for name in names if not is_blank(row.get(name))), None)


def _sources(row: Mapping[str, Any], column: str | None) -> tuple[str, ...]:
    given = {name for name, value in row.items() if value is not None}
    if column:
        if normal(column) not in row:
            raise InputError(f"There is no column or key {column!r}, only {_listed(list(row))}.")
        return (normal(column),)
    found = [name for name in CHAT_COLUMNS if isinstance(structured(row.get(name)), list | tuple)]
    found += ["prompt"] if "prompt" in given else []
    body = structured(row.get("body"))
    found += ["body"] if isinstance(body, Mapping) and body.keys() & {"messages", "prompt"} else []
    if not found:
        found = [name for name in TEXT_COLUMNS if name in given]
        if "instruction" in found and "text" in found:  # Alpaca's `text` is the whole example, answer included
            found.remove("text")
        for pair in _PAIRS:
            if set(found) <= set(pair) <= given:
                return pair
    if len(found) > 1:
        raise InputError(f"The prompt could be any of {_listed(found)}. {_CHOOSE}")
    if not found:
        raise InputError(f'There is no "prompt" or "messages" among the keys {_listed(list(row))}. {_CHOOSE}')
    return (found[0],)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) or "(none)"


def _checked(item: Item, row: Mapping[str, Any], sources: tuple[str, ...]) -> Item:
    try:
        return _read(item, row, sources)
    except InputError as error:
        text = row[sources[-1]]
        columns = {name: shortened(cell) for name, cell in item.columns.items()}
        return replace(
            item, prompt=shortened(text) if isinstance(text, str) else None, columns=columns, problem=str(error)
        )


def _read(item: Item, row: Mapping[str, Any], sources: tuple[str, ...]) -> Item:
    if len(sources) > 1:
        asked: Any = "\n\n".join(_text(row[name]) for name in sources if not is_blank(row[name]))
    else:
        asked = structured(row[sources[0]]) if sources[0] in (*CHAT_COLUMNS, "body") else row[sources[0]]
    row = {name: value for name, value in row.items() if name not in sources}
    if isinstance(asked, Mapping):
        row, asked = row | _request_body(asked), asked.get("messages", asked.get("prompt"))
    item = replace(item, settings=_settings(row), tool_use=tool_use(row))
    if isinstance(asked, list | tuple) and asked:
        item = _turns(item, asked) if all(isinstance(turn, str) for turn in asked) else _chat(item, asked)
    elif isinstance(asked, str) and len(asked) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"The prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")
    elif is_blank(asked):
        raise InputError("The prompt is empty.")
    elif isinstance(asked, str):
        item = replace(item, prompt=asked)
    else:
        raise InputError("A prompt must be a string, a list of messages, or a list of the user's turns.")
    if not item.tool_use and all(row.get(name) is None for name in _SYSTEM_COLUMNS):
        return item
    messages = item.messages or (Message(role="user", content=item.prompt),)
    if (system := _first(row, _SYSTEM_COLUMNS)) is not None:
        if item.has_system and messages[0].content != system:
            raise InputError("There are two system prompts: keep the one in the messages or the separate one.")
        messages = (Message(role="system", content=_text(system)), *messages[item.has_system :])
    return replace(item, prompt=None, messages=messages)


def _request_body(body: Mapping[str, Any]) -> dict[str, Any]:
    asked = {name: value for name, value in body.items() if value not in (None, False) and (name, value) != ("n", 1)}
    if unknown := [name for name in asked if name not in _BODY_KEYS]:
        raise InputError(f"The request sets {_listed(unknown)}, which cannot be obeyed here. Remove that.")
    return dict(body)


def _settings(row: Mapping[str, Any]) -> dict[str, Any]:
    given = {}
    for key, value in row.items():
        if key in _SETTINGS and value not in (None, ""):
            value = _as_typed(key, structured(value))
            given[_SETTINGS[key]] = _schema_of(value) if key == "response_format" else value
    if given.get("reasoning_effort") == "none":
        given |= {"reasoning_effort": None, "think": False}
    if not given:
        return {}
    try:
        return Settings(**given).model_dump(mode="json", include=set(given), exclude_none=True)
    except InputError as error:
        raise InputError(f"{error} If that column is not a setting, rename it.") from error


def _as_typed(key: str, value: Any) -> Any:
    """A number from a spreadsheet in any locale. No setting with a fraction reaches 1,000, so its comma is decimal."""
    if not isinstance(value, str) or not re.fullmatch(r"-?\d+[.,]\d+", value) or key == "stop":
        return value
    if _SETTINGS[key] not in ("max_tokens", "top_k", "seed"):
        return value.replace(",", ".")
    return re.sub(r"[.,](?=\d{3}$)", "", value)


def _schema_of(response_format: Any) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema
    raise InputError("response_format must be of the type text, json_object or json_schema.")


def _turns(item: Item, turns: Sequence[str]) -> Item:
    if any(map(is_blank, turns)):
        raise InputError("One of the turns is empty.")
    first, *later = (Message(role="user", content=turn) for turn in turns)
    return replace(item, messages=(first,), follow_ups=tuple(turn.content for turn in later))


def _chat(item: Item, values: Sequence[Any]) -> Item:
    try:
        messages = [to_message(value) for value in values]
    except InputError as error:
        raise InputError(f"Bad message: {error}") from error
    answers: list[Message] = []
    while messages and messages[-1].role == "assistant":
        answers.insert(0, messages.pop())
    if not any(message.role == "user" for message in messages):
        raise InputError("The chat has no turn of the user's to answer.")
    calls = plain_calls([call for answer in answers for call in answer.tool_calls])
    expected = calls or "\n\n".join(answer.content for answer in answers) if answers else item.expected
    return replace(item, messages=tuple(messages), expected=expected)


def _text(value: Any) -> str:
    if isinstance(value, Mapping | list | tuple):
        raise InputError(f"A part of the prompt is a list or an object, not text. {_CHOOSE}")
    return str(value)
