"""The ways in which model families write a tool call. Each reader raises ValueError for text that is no whole call."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tokenpace.engine.core.tools import Tool, ToolCall

Reader = Callable[[str, Sequence[Tool]], list[ToolCall]]
"""Parses the text between a call's markers, given the tools that may be called."""

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"[\s;,]*")
_GEMMA_QUOTE = re.compile(r'<\|"\|>|<escape>')
_GEMMA_KEY = re.compile(r"(?<=[{,])\s*([\w.$-]+)\s*:")
# Qwen writes <function=NAME>, MiniMax <invoke name="NAME">, and DeepSeek puts a prefix before each tag's name.
_PREFIX, _NAME = "(?:｜DSML｜)?", '(?:=| name=")([^<>"]+)[^<>]*>'
_FUNCTION = re.compile(rf"\s*<{_PREFIX}(?:function|invoke){_NAME}")
_FUNCTION_END = re.compile(rf"</{_PREFIX}(?:function|invoke)>\s*(?=<{_PREFIX}(?:function|invoke)\b|\Z)")
_PARAMETER = re.compile(rf"<{_PREFIX}parameter{_NAME}")
_PARAMETER_END = re.compile(rf"</{_PREFIX}parameter>\s*\Z")
_GLM_ARGUMENT = re.compile(r"([^<>]+)</arg_key>\s*<arg_value>(.*)</arg_value>\s*", re.DOTALL)
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def read_json(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads JSON objects that have a name and arguments, one after another or in a list."""
    entries = [entry for value in _json_values(text) for entry in (value if isinstance(value, list) else [value])]
    if not entries or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("it is not a JSON object")
    return [
        call_of(entry.get("name", entry.get("tool_name")), entry.get("arguments", entry.get("parameters", {})))
        for entry in entries
    ]


def write_json(name: str, arguments: Any) -> str:
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def read_mistral(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads Mistral's calls: a JSON list, or in later models `name[ARGS]{…}` for each call."""
    if text.lstrip().startswith(("[", "{")):
        return read_json(text, tools)
    found = [part.partition("[ARGS]") for part in text.split("[TOOL_CALLS]")]
    return [call_of(name.partition("[CALL_ID]")[0].strip(), arguments) for name, _, arguments in found]


def read_gemma(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads Gemma's `call:name{key:value}`, which is JSON with bare keys and a token for a quotation mark."""
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    parts = _GEMMA_QUOTE.split(brace + rest)
    quoted = (json.dumps(part) if n % 2 else _GEMMA_KEY.sub(r'"\1":', part) for n, part in enumerate(parts))
    return [call_of(name, "".join(quoted))]


def read_xml(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads `<function=name><parameter=key>value</parameter></function>`. A model may forget `</parameter>`."""
    *functions, unfinished = _FUNCTION_END.split(text)
    if unfinished or not functions:
        raise ValueError("its function tag is not closed")
    calls = []
    for function in functions:
        if not (head := _FUNCTION.match(function)):
            raise ValueError("it names no function")
        before, *pairs = _PARAMETER.split(function[head.end() :])
        if before.strip():
            raise ValueError("it holds text that is no parameter")
        values = (_PARAMETER_END.sub("", value).removeprefix("\n").removesuffix("\n") for value in pairs[1::2])
        calls.append(_typed_call(head[1], dict(zip(pairs[::2], values, strict=True)), tools))
    return calls


def read_glm(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads GLM's `name<arg_key>key</arg_key><arg_value>value</arg_value>`."""
    name, *rest = text.split("<arg_key>")
    arguments = [match for part in rest if (match := _GLM_ARGUMENT.fullmatch(part))]
    if len(arguments) < len(rest):
        raise ValueError("an argument is not closed")
    return [_typed_call(name.strip(), {argument[1].strip(): argument[2] for argument in arguments}, tools)]


def read_python(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads `[name(key=value), …]`, as LFM2 writes it. The text is parsed and never run."""
    try:
        listed = ast.parse(text.strip(), mode="eval").body
        nodes = listed.elts if isinstance(listed, ast.List) else [listed]
        calls = [node for node in nodes if isinstance(node, ast.Call) and not node.args]
        if not calls or len(calls) < len(nodes):
            raise ValueError("it is not a list of calls with named arguments")
        return [call_of(ast.unparse(c.func), {k.arg: _literal(k.value) for k in c.keywords}) for c in calls]
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(str(error)) from error


def write_python(name: str, arguments: Any) -> str:
    written = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
    return f"{name}({', '.join(written)})"


def call_of(name: Any, arguments: Any) -> ToolCall:
    """Makes a call from a name and its arguments, which are an object or that object's JSON."""
    arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    return ToolCall(name=name, arguments=json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _json_values(text: str) -> Iterator[Any]:
    position = 0
    while (gap := _BETWEEN_VALUES.match(text, position)) and gap.end() < len(text):
        value, position = _DECODER.raw_decode(text, gap.end())
        yield value


class _JsonConstants(ast.NodeTransformer):
    """Turns JSON's true, false and null, which models mix into Python, into Python's constants."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _literal(node: ast.expr) -> Any:
    return ast.literal_eval(_JsonConstants().visit(node))


def _typed_call(name: str, texts: dict[str, str], tools: Sequence[Tool]) -> ToolCall:
    """Makes a call from arguments that were written as bare text, where only the schema tells "2" from 2."""
    root = next((tool.parameters for tool in tools if tool.name == name), {})

    def schemas_of(key: str) -> Iterator[dict[str, Any]]:
        for part in _branches(root, root):
            named = part.get("properties")
            own = named.get(key) if isinstance(named, dict) else None
            yield from _branches(part.get("additionalProperties") if own is None else own, root)

    return call_of(name, {key: _typed(text, list(schemas_of(key))) for key, text in texts.items()})


def _branches(schema: Any, root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a schema and every schema that it combines or refers to, each once."""
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(part := waiting.pop(), dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        waiting += [
            each for key in ("anyOf", "oneOf", "allOf") if isinstance(part.get(key), list) for each in part[key]
        ]
        if isinstance(reference := part.get("$ref"), str):
            found: Any = root
            for step in reference.split("/")[1:]:
                found = found.get(step) if isinstance(found, dict) else None
            waiting.append(found)


def _typed(text: str, schemas: list[dict[str, Any]]) -> Any:
    """Returns the value that a bare text spells. Where a string is allowed too, "3.10" stays one and "3" does not."""
    types: list[Any] = []
    for schema in schemas:
        listed = schema["enum"] if isinstance(schema.get("enum"), list) else []
        values = [*listed, schema["const"]] if "const" in schema else listed
        if text in values:
            return text
        types += schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
        types += [_JSON_TYPES.get(type(value), "string") for value in values]
    try:
        value = _parsed(text.strip())
        spelt = json.dumps(value, allow_nan=False)
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return text
    if "string" not in types:
        return value
    kind = _JSON_TYPES.get(type(value), "")
    allowed = kind in types or (kind == "integer" and "number" in types)
    return value if allowed and (kind not in ("integer", "number") or spelt == text.strip()) else text


def _parsed(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except ValueError:
        if text not in ("True", "False", "None") and not text.startswith(("[", "{")):
            raise
        return _literal(ast.parse(text, mode="eval").body)  # templates print a value as Python does
