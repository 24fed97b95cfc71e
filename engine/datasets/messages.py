"""Reads a row's messages, pictures, tools and tool calls, as OpenAI's files, ShareGPT and Hugging Face write them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.images import IMAGE_LIMITS, Image, ImageLimits, is_url
from tokenpace.engine.core.request import Message
from tokenpace.engine.core.tools import Tool, ToolCall
from tokenpace.engine.datasets.cells import column_key, is_blank, parse_cell
from tokenpace.engine.datasets.items import Item

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "developer": "system"}


def is_message(value: Any) -> bool:
    names = set(map(column_key, value)) if isinstance(value, Mapping) else set()
    has_role = "role" in names and not names.isdisjoint({"content", "tool_calls"})
    return isinstance(value, Message) or has_role or names >= {"from", "value"}


def to_message(value: Any) -> Message:
    if isinstance(value, Message):
        return value
    if not is_message(value):
        raise InputError('expected an object with "role" and "content", or with "from" and "value".')
    fields = {column_key(key): field for key, field in value.items()}
    role, content = column_key(fields.get("role") or fields.get("from")), fields.get("content", fields.get("value"))
    images = []
    if isinstance(content, list):
        images = [_picture(part) for part in content if not _is_text(part)]
        content = "".join(part["text"] for part in content if _is_text(part))
    calls = to_calls(fields.get("tool_calls") or [])
    return Message(
        role=_ROLES.get(role, role),
        content="" if content is None and calls else content,
        reasoning=fields.get("reasoning_content") or fields.get("reasoning") or "",
        tool_calls=calls,
        tool_call_id=fields.get("tool_call_id"),
        images=images or fields.get("images") or (),
    )


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _picture(part: Any) -> Image:
    match part:
        case {"image_url": {"url": str(url)}} | {"image_url": str(url)}:
            return Image.from_url(url)
    raise InputError("it has a part that is neither text nor an image_url.")


@dataclass(frozen=True)
class Pictures:
    """Reads a row's `image` column, which holds files' names, data URLs, or the bytes of a Hugging Face dataset."""

    folder: Path | None = None
    """The folder that the names of picture files are relative to. If it is `None`, no file is read."""
    limits: ImageLimits = IMAGE_LIMITS

    def added_to(self, item: Item) -> Item:
        """Returns the item with its row's pictures in the user's first turn."""
        cells = (item.cells.get(name) for name in ("image", "images") if name not in item.expected_columns)
        if not (images := [self._read(each) for cell in cells for each in _listed(cell) if not is_blank(each)]):
            return item
        messages = item.conversation()
        first = next(number for number, message in enumerate(messages) if message.role == "user")
        messages[first] = messages[first].model_copy(update={"images": (*images, *messages[first].images)})
        return replace(item, prompt=None, messages=tuple(messages))

    def _read(self, cell: Any) -> Image:
        if isinstance(cell, Mapping):
            data = cell.get("bytes")
            cell = f"data:;base64,{data}" if isinstance(data, str) else data or cell.get("path")
        if isinstance(cell, Image):
            return cell
        if not isinstance(cell, str | Path) or is_url(str(cell)):
            return Image(cell, self.limits)
        if self.folder is None:
            raise InputError("On this server a picture cannot be a file's name. Give it as a data URL.")
        return Image(self.folder / Path(cell).expanduser(), self.limits)


def to_tools(value: Any) -> tuple[Tool, ...]:
    def tool(given: Mapping[str, Any]) -> Tool:
        return Tool(**{name: given[name] for name in ("name", "description", "parameters") if given.get(name)})

    return tuple(each if isinstance(each, Tool) else tool(_function(each)) for each in _listed(value))


def to_calls(value: Any) -> tuple[ToolCall, ...]:
    """Reads one call or a list. A call with no id gets a fixed one, so that its prompt is the same in every run."""
    return tuple(
        ToolCall(
            name=function.get("name"), arguments=function.get("arguments"), id=call.get("id") or f"call{number:05}"
        )
        for number, call in enumerate(_listed(value))
        for function in [_function(call)]
    )


def plain_calls(calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
    return [{"name": call.name, "arguments": parse_cell(call.arguments)} for call in calls]


def tool_use(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a row's `tools`, `tool_choice` and `parallel_tool_calls` as the fields of a request, in JSON."""
    if not isinstance(listed := parse_cell(row.get("tools")), list | tuple) or not listed:
        return {}
    fields: dict[str, Any] = {"tools": [tool.model_dump() for tool in to_tools(listed)]}
    if isinstance(choice := parse_cell(row.get("tool_choice")), Mapping):
        fields |= {"tool_choice": "required", "forced_tool": _function(choice).get("name")}
    elif choice:
        fields["tool_choice"] = choice
    if row.get("parallel_tool_calls") not in (None, ""):
        fields["parallel_tool_calls"] = row["parallel_tool_calls"]
    return json.loads(json.dumps(fields, default=str))


def _listed(value: Any) -> Sequence[Any]:
    value = parse_cell(value)
    return value if isinstance(value, list | tuple) else [value]


def _function(value: Any) -> Mapping[str, Any]:
    inner = value.get("function") or value if isinstance(value, Mapping) else None
    if not isinstance(inner, Mapping):
        raise InputError('A tool, or a call of one, is a JSON object with a "name".')
    return inner
