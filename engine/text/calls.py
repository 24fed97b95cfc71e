"""Reading what stands between a call's markers. Each reader raises ValueError for what is no call."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tokenpace.engine.core.tools import Tool, ToolCall

Reader = Callable[[str, Sequence[Tool]], list[ToolCall]]

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"[\s;,]*")
_GEMMA_QUOTE = re.compile(r'<\|"\|>|<escape>')
_GEMMA_KEY = re.compile(r"(?<=[{,])\s*([\w.$-]+)\s*:")


def read_json(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Objects with a name and arguments, one after another or in a list."""
    entries = [entry for value in _json_values(text) for entry in (value if isinstance(value, list) else [value])]
    if not entries or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("it is not a JSON object")
    return [call_of(entry.get("name"), entry.get("arguments", entry.get("parameters", {}))) for entry in entries]


def read_mistral(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """A JSON list, or in later models name[ARGS]{…} for each call."""
    if text.lstrip().startswith(("[", "{")):
        return read_json(text, tools)
    found = [part.partition("[ARGS]") for part in text.split("[TOOL_CALLS]")]
    return [call_of(name.partition("[CALL_ID]")[0].strip(), arguments) for name, _, arguments in found]


def read_gemma(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """call:name{key:value}, which is JSON with bare keys and a token for a quotation mark."""
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    parts = _GEMMA_QUOTE.split(brace + rest)
    quoted = (json.dumps(part) if n % 2 else _GEMMA_KEY.sub(r'"\1":', part) for n, part in enumerate(parts))
    return [call_of(name, "".join(quoted))]


def read_xml(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """<function=name><parameter=key>value</parameter></function>. Only the schema tells a string from a number."""
    if not (function := re.match(r"\s*<function=([^>]+)>", text)):
        return read_json(text, tools)
    schemas = next((tool.parameters.get("properties") for tool in tools if tool.name == function[1]), None)
    arguments = {}
    for key, value in re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", text, re.DOTALL):
        schema = schemas.get(key) if isinstance(schemas, dict) else None
        arguments[key] = value if isinstance(schema, dict) and schema.get("type") == "string" else _typed(value)
    return [call_of(function[1], arguments)]


def read_python(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """[name(key=value), …]. It is parsed and never run."""
    try:
        listed = ast.parse(text.strip(), mode="eval").body
        nodes = listed.elts if isinstance(listed, ast.List) else [listed]
        calls = [node for node in nodes if isinstance(node, ast.Call) and not node.args]
        if not calls or len(calls) < len(nodes):
            raise ValueError("it is not a list of calls with named arguments")
        return [call_of(ast.unparse(c.func), {k.arg: ast.literal_eval(k.value) for k in c.keywords}) for c in calls]
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(str(error)) from error


def call_of(name: Any, arguments: Any) -> ToolCall:
    arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    return ToolCall(name=name, arguments=json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _json_values(text: str) -> Iterator[Any]:
    position = 0
    while (gap := _BETWEEN_VALUES.match(text, position)) and gap.end() < len(text):
        value, position = _DECODER.raw_decode(text, gap.end())
        yield value


def _typed(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
