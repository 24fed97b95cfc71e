"""The tools of a chat, to and from the JSON that is typed for them."""

import json
from collections.abc import Sequence

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.tools import Tool

EXAMPLE = '[{"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}]'


def read_tools(text: str) -> list[Tool]:
    """One tool or a list, each bare or wrapped as the OpenAI API has it."""
    try:
        typed = json.loads(text) if text.strip() else []
        entries = typed if isinstance(typed, list) else [typed]
        return [Tool(**entry.get("function", entry)) for entry in map(dict, entries)]
    except InputError as error:
        raise _refusal(f"a tool's {error}") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise _refusal(f"write them as JSON, such as {EXAMPLE}") from error


def write_tools(tools: Sequence[Tool]) -> str:
    return json.dumps([tool.model_dump() for tool in tools], ensure_ascii=False, indent=1) if tools else ""


def _refusal(message: str) -> InputError:
    refusal = InputError(f"tools: {message}")
    refusal.problems = (("tools", message),)
    return refusal
