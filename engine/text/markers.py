"""How each family of models writes its thoughts and its tool calls. The tables are at the end.

Stored runs name these formats by their keys, so a key is never renamed.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tokenpace.engine.core.tools import Tool, ToolCall

Reader = Callable[[str, Sequence[Tool]], list[ToolCall]]
"""Parses the text between a call's markers, given the tools. It raises ValueError if that is no whole call."""

_DECODER = json.JSONDecoder(strict=False)
_NEXT_VALUE = re.compile(r"[^\s;,]")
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


@dataclass(frozen=True)
class ThoughtMarkers:
    opener: str
    closer: str
    opening: str
    """The text that is added to a prompt to make the model think."""
    ending: str
    """The text that is added to a thought to make the model answer."""


@dataclass(frozen=True)
class CallMarkers:
    opener: str
    closer: str | None
    """If this is None, the calls run to the end of the reply."""
    read: Reader
    bare_json: bool = False
    """Whether a JSON call can also be the whole answer, with no opener."""
    bare_opener: str | None = None
    """The call's own first tag, which also starts a call when the model leaves out the opener."""
    needs_closer: bool = False
    """Whether a call counts only with its closer, because nothing else shows that its arguments are complete."""
    announced_by: str | None = None
    """Text in the prompt that identifies this format, for a template that describes tools but never writes a call."""
    write: Callable[[list[dict[str, Any]]], str] | None = None
    """Writes earlier calls, each with its `name` and `arguments`, for a template that would leave them out."""


def read_json(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads JSON objects that have a name and arguments, one after another or in a list."""
    entries, position = [], 0
    while start := _NEXT_VALUE.search(text, position):
        value, position = _DECODER.raw_decode(text, start.start())
        entries += value if isinstance(value, list) else [value]
    if not entries or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("it is not a JSON object")
    return [
        call_of(entry.get("name", entry.get("tool_name")), entry.get("arguments", entry.get("parameters", {})))
        for entry in entries
    ]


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


def call_of(name: Any, arguments: Any) -> ToolCall:
    """Makes a call from a name and its arguments, which are an object or that object's JSON."""
    arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    return ToolCall(name=name, arguments=json.dumps(arguments, ensure_ascii=False, allow_nan=False))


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
        for key in ("anyOf", "oneOf", "allOf"):
            waiting += part[key] if isinstance(part.get(key), list) else []
        if isinstance(reference := part.get("$ref"), str):
            found: Any = root
            for step in reference.split("/")[1:]:
                found = found.get(step) if isinstance(found, dict) else None
            waiting.append(found)


def _typed(text: str, schemas: list[dict[str, Any]]) -> Any:
    """Parses an argument by its schema. If strings and numbers are both allowed, "3" gives 3, but "3.10" stays text."""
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


def _write_hermes(calls: list[dict[str, Any]]) -> str:
    return "\n".join(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls)


def _write_granite(calls: list[dict[str, Any]]) -> str:
    return f"<|tool_call|>{json.dumps(calls, ensure_ascii=False)}"


def _write_lfm(calls: list[dict[str, Any]]) -> str:
    written = []
    for call in calls:
        arguments = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call["arguments"].items())
        written.append(f"{call['name']}({', '.join(arguments)})")
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"


def _thought_between(opener: str, closer: str) -> ThoughtMarkers:
    return ThoughtMarkers(opener, closer, opener, closer)


HARMONY, THINK, HERMES, MISTRAL = "harmony", "think", "hermes", "mistral"
HARMONY_BODY, HARMONY_ENDS = "<|message|>", ("<|end|>", "<|call|>", "<|return|>")

THOUGHTS = {
    THINK: ThoughtMarkers("<think>", "</think>", "<think>\n", "\n</think>\n\n"),
    HARMONY: ThoughtMarkers(
        "<|channel|>",
        "<|end|>",
        opening="<|channel|>analysis<|message|>",
        ending="<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
    "gemma": ThoughtMarkers("<|channel>thought", "<channel|>", "<|channel>thought\n", "<channel|>"),
    MISTRAL: _thought_between("[THINK]", "[/THINK]"),
    "seed": _thought_between("<seed:think>", "</seed:think>"),
    "cohere": _thought_between("<|START_THINKING|>", "<|END_THINKING|>"),
    "minimax": _thought_between("<mm:think>", "</mm:think>"),
    "horizon": _thought_between("<ifm|think>", "</ifm|think>"),
    "hunyuan": _thought_between("<think:opensource>", "</think:opensource>"),
}

CALLS = {
    HERMES: CallMarkers(
        "<tool_call>", "</tool_call>", read_json, bare_json=True, announced_by="<tool_call>", write=_write_hermes
    ),
    "qwen-xml": CallMarkers("<tool_call>", "</tool_call>", read_xml, bare_opener="<function="),
    "glm": CallMarkers("<tool_call>", "</tool_call>", read_glm, needs_closer=True),
    HARMONY: CallMarkers("<|channel|>", "<|call|>", read_json),
    "gemma": CallMarkers("<|tool_call>", "<tool_call|>", read_gemma),
    "functiongemma": CallMarkers("<start_function_call>", "<end_function_call>", read_gemma),
    MISTRAL: CallMarkers("[TOOL_CALLS]", None, read_mistral),
    "lfm": CallMarkers(
        "<|tool_call_start|>", "<|tool_call_end|>", read_python, announced_by="List of tools: ", write=_write_lfm
    ),
    "llama": CallMarkers("<|python_tag|>", None, read_json, bare_json=True),
    "granite": CallMarkers("<|tool_call|>", None, read_json, announced_by="<|tool_call|>", write=_write_granite),
    "seed": CallMarkers("<seed:tool_call>", "</seed:tool_call>", read_xml),
    "minimax": CallMarkers("<minimax:tool_call>", "</minimax:tool_call>", read_xml),
    "deepseek-v3.2": CallMarkers("<｜DSML｜function_calls>", "</｜DSML｜function_calls>", read_xml),
    "deepseek-v4": CallMarkers("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>", read_xml),
    "nemotron": CallMarkers("<TOOLCALL>", "</TOOLCALL>", read_json),
    "apriel": CallMarkers("<tool_calls>", "</tool_calls>", read_json),
    "cohere": CallMarkers("<|START_ACTION|>", "<|END_ACTION|>", read_json),
    "gigachat": CallMarkers("<|function_call|>", None, read_json),
}
