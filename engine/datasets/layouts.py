"""Turns a row, in any of the layouts in which prompt sets are published, into what the model is asked."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import MAX_PROMPT_CHARACTERS, Message
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.datasets.cells import column_key, is_blank, parse_cell, shortened
from tokenpace.engine.datasets.items import Item, Options, read_options
from tokenpace.engine.datasets.messages import is_message, plain_calls, to_message, tool_use
from tokenpace.engine.datasets.templates import PromptTemplate

CHAT_COLUMNS = ("messages", "conversations", "conversation", "turns")
TEXT_COLUMNS = ("instruction", "context", "text", "question", "input", "prompts")
PROMPT_COLUMNS = ("prompt", *TEXT_COLUMNS, *CHAT_COLUMNS, "ctx", "custom_id")
"""A table's header is recognised by one of these names."""
ID_COLUMNS = ("id", "custom_id", "question_id", "prompt_id", "task_id", "idx")
LABEL_COLUMNS = ("label", "intent", "category", "class", "sentiment")
ASSERTION_COLUMN = "__expected"  # promptfoo's column, which can be numbered: __expected1, __expected2
# A later group is looked at only if the row has no column of an earlier one.
_EXPECTED_COLUMNS = (
    ("expected", "answer", "label", "output"),
    ("completion",),
    ("response",),
    ("answers", "answerkey", "ideal", "target", "expected_answer", "expected_output"),
)
ANSWER_COLUMNS = (*LABEL_COLUMNS, *(name for group in _EXPECTED_COLUMNS for name in group))
_SYSTEM_COLUMNS = ("system", "system_prompt")
# Each pair of columns makes one prompt, in this order. They are the layouts of Alpaca, Dolly, SQuAD and BoolQ.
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
_CHOOSE = "Name the column that holds the prompt."


@dataclass(frozen=True)
class Layout:
    """What the user has said about the rows. Whatever is left out is worked out from the columns' names."""

    column: str | None = None
    template: PromptTemplate | None = None
    expected: str | None = None
    adds_options: bool = True
    """Whether a bare question gets its options appended. Small models rank options better without seeing them."""


def to_item(value: Any, line: int | None, layout: Layout = Layout()) -> Item:
    """Reads a string, a list of messages or a row. A row that cannot be used gives an item with a problem."""
    is_row = isinstance(value, Mapping)
    columns = {name if isinstance(name, str) else str(name): _plain(value[name]) for name in value} if is_row else {}
    cells = {column_key(name): cell for name, cell in columns.items()}
    row = _flattened(cells) if is_row else {"prompt": value}
    if isinstance(value, str):
        cells = {"text": value, "prompt": value}
    item, asked = _with_expected(Item(line, id=_first(row, ID_COLUMNS), columns=columns), row, layout), None
    try:
        if layout.template and not (is_row or isinstance(value, str)):
            raise InputError("A prompt template needs rows with columns. Leave it out to send the chats as they are.")
        sources = tuple(layout.template.variables) if layout.template else _sources(row, layout.column)
        item = replace(item, cells=cells, sources=sources, options=read_options(row))
        asked = layout.template.render(columns or cells) if layout.template else _prompt_in(row, sources)
        if not isinstance(asked, str):
            item = replace(item, columns={name: columns[name] for name in columns if column_key(name) != sources[0]})
        elif item.options and asked.strip() and _lacks_options(item, item.options, layout):
            asked = item.options.after(asked)
        used = (*sources, *item.expected_columns[:1])
        return _read(item, asked, {name: cell for name, cell in row.items() if name not in used}, layout)
    except InputError as error:
        prompt = shortened(asked) if isinstance(asked, str) else None
        columns = {name: shortened(cell) for name, cell in item.columns.items()}
        return replace(item, prompt=prompt, columns=columns, cells={}, problem=str(error), problem_field=error.field)


def _plain(value: Any) -> Any:
    """Returns the JSON value of a data frame's cell, which can be a date, an array, or NaN if it is empty."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | list | tuple | Mapping | None) else str(value)


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    """Lifts ARC's question and its options out of the object that holds them."""
    match parse_cell(row.get("question")):
        case {"stem": stem, "choices": choices}:
            return row | {"question": stem, "choices": choices}
    return row


def _first(row: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((row[name] for name in names if not is_blank(row.get(name))), None)


def _with_expected(item: Item, row: Mapping[str, Any], layout: Layout) -> Item:
    if layout.expected:
        found = [key] if (key := column_key(layout.expected)) in row else []
    elif found := [name for name in row if re.fullmatch(rf"{ASSERTION_COLUMN}\d*", name)]:
        cells = [row[name] for name in found if not is_blank(row[name])]
        return replace(item, expected=cells if cells[1:] else _first(row, found), expected_columns=(found[0],))
    else:
        unused = row.keys() - (layout.template.variables if layout.template else [column_key(layout.column)])
        found = next(filter(None, ([name for name in group if name in unused] for group in _EXPECTED_COLUMNS)), [])
    expected = _first(row, found)
    match parse_cell(expected):  # SQuAD gives each answer with its place in the context
        case {"text": [*texts], "answer_start": _}:
            expected = texts or None
        case [{"text": _, "answer_start": _}, *_] as spans:
            expected = [span.get("text") for span in spans if isinstance(span, Mapping)]
        case [] if found == ["answers"]:
            expected = None
    return replace(item, expected=expected, expected_columns=tuple(found))


def _sources(row: Mapping[str, Any], column: str | None) -> tuple[str, ...]:
    """Returns the keys of the one or two columns that hold the prompt."""
    given = {name for name, value in row.items() if value is not None}
    if column:
        if column_key(column) not in row:
            raise InputError(f"There is no column or key {column!r}, only {_listed(list(row))}.", field="column")
        return (column_key(column),)
    found = [name for name in CHAT_COLUMNS if isinstance(parse_cell(row.get(name)), list | tuple)]
    found += ["prompt"] if "prompt" in given else []
    body = parse_cell(row.get("body"))
    found += ["body"] if isinstance(body, Mapping) and body.keys() & {"messages", "prompt"} else []
    if not found:
        found = [name for name in TEXT_COLUMNS if name in given] or list(given & {"ctx"})
        if "instruction" in found and "text" in found:  # Alpaca's `text` is the whole example, answer included
            found.remove("text")
        for pair in _PAIRS:
            if set(found) <= set(pair) <= given:
                return pair
    if len(found) > 1:
        raise InputError(f"The prompt could be any of {_listed(found)}. {_CHOOSE}", field="column")
    if not found and row.keys() & {"prompt", *TEXT_COLUMNS}:
        raise InputError("The prompt is empty.")
    if not found:
        keys = _listed(list(row))
        raise InputError(f'There is no "prompt" or "messages" among the keys {keys}. {_CHOOSE}', field="column")
    return (found[0],)


def _prompt_in(row: Mapping[str, Any], sources: Sequence[str]) -> Any:
    """Returns what the row asks: the texts of a pair of columns, or one cell's text, chat or request."""
    if len(sources) > 1:
        return "\n\n".join(_text(row[name]) for name in sources if not is_blank(row[name]))
    name = sources[0]
    parsed = parse_cell(row[name])
    is_chat = isinstance(parsed, list) and parsed and all(map(is_message, parsed))
    return parsed if is_chat or name in (*CHAT_COLUMNS, "body") else row[name]


def _lacks_options(item: Item, options: Options, layout: Layout) -> bool:
    """Returns whether the prompt is a bare question, which cannot be answered unless its options are added."""
    is_question = layout.adds_options and item.sources[-1] in ("question", "ctx") and not layout.column
    if layout.template is None:
        return is_question
    is_nested = not any(column_key(name) in options.columns for name in item.columns)
    return is_question and not is_nested and set(item.sources).isdisjoint(options.columns)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) or "(none)"


def _read(item: Item, asked: Any, row: dict[str, Any], layout: Layout) -> Item:
    """Completes an item from what is asked and from the row's other cells: its settings, tools and system prompt."""
    if isinstance(asked, Mapping):
        if not asked.keys() & {"messages", "prompt"}:
            example = f"{item.sources[0]}.{next(iter(asked), '')}"
            raise InputError(
                f"The prompt is an object with the keys {_listed(list(map(str, asked)))}. "
                f"Write a prompt template that picks from it, such as {{{{{example}}}}}.",
                field="prompts",
            )
        row, asked = row | _request_body(asked), asked.get("messages", asked.get("prompt"))
    item = replace(item, settings=_settings(row), tool_use=tool_use(row))
    if isinstance(asked, list | tuple) and asked:
        chat = _turns(item, asked) if all(isinstance(turn, str) for turn in asked) else _chat(item, asked)
        item = replace(chat, expected=item.expected) if layout.expected else chat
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
            value = _as_typed(key, parse_cell(value))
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
    """Rewrites a number from any locale: "0,7" gives "0.7", and "1,000" gives "1000" if the setting is an integer."""
    if not isinstance(value, str) or not re.fullmatch(r"-?\d[\d.,'\s]*", value) or key == "stop":
        return value
    if _SETTINGS[key] not in ("max_tokens", "top_k", "seed"):
        return value.replace(",", ".")
    return re.sub(r"[.,'\s](?=\d{3}(?!\d))", "", value)  # thousands separators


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
        raise InputError(f"A part of the prompt is a list or an object, not text. {_CHOOSE}", field="column")
    return str(value)
