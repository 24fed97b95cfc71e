"""The markers that each family of models writes around its thoughts and its tool calls.

Stored runs name these formats by their keys, so a key is never renamed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenpace.engine.text import calls


@dataclass(frozen=True)
class ThoughtMarkers:
    opener: str
    closer: str
    opening: str
    """The text that is put in the model's mouth to make it think."""
    ending: str
    """The text that is put in the model's mouth to make it answer."""


@dataclass(frozen=True)
class CallMarkers:
    opener: str
    closer: str | None
    """If this is None, the calls run to the end of the reply."""
    read: calls.Reader
    bare_json: bool = False
    """A call in JSON may also be the whole answer, with no opener."""
    bare_opener: str | None = None
    """The call's own first tag, which also starts a call when the model leaves out the opener."""
    needs_closer: bool = False
    """Only the closer shows that such a call has all its arguments."""
    announced_by: str | None = None
    """Some templates describe tools and never write a call. This text in their prompt gives the format away."""
    write: Callable[[list[tuple[str, Any]]], str] | None = None
    """Writes earlier calls, as names and arguments, for a template that would leave them out."""


def _write_hermes(made: list[tuple[str, Any]]) -> str:
    return "\n".join(f"<tool_call>\n{calls.write_json(*call)}\n</tool_call>" for call in made)


def _write_granite(made: list[tuple[str, Any]]) -> str:
    return f"<|tool_call|>[{', '.join(calls.write_json(*call) for call in made)}]"


def _write_lfm(made: list[tuple[str, Any]]) -> str:
    return f"<|tool_call_start|>[{', '.join(calls.write_python(*call) for call in made)}]<|tool_call_end|>"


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
        "<tool_call>", "</tool_call>", calls.read_json, bare_json=True, announced_by="<tool_call>", write=_write_hermes
    ),
    "qwen-xml": CallMarkers("<tool_call>", "</tool_call>", calls.read_xml, bare_opener="<function="),
    "glm": CallMarkers("<tool_call>", "</tool_call>", calls.read_glm, needs_closer=True),
    HARMONY: CallMarkers("<|channel|>", "<|call|>", calls.read_json),
    "gemma": CallMarkers("<|tool_call>", "<tool_call|>", calls.read_gemma),
    "functiongemma": CallMarkers("<start_function_call>", "<end_function_call>", calls.read_gemma),
    MISTRAL: CallMarkers("[TOOL_CALLS]", None, calls.read_mistral),
    "lfm": CallMarkers(
        "<|tool_call_start|>", "<|tool_call_end|>", calls.read_python, announced_by="List of tools: ", write=_write_lfm
    ),
    "llama": CallMarkers("<|python_tag|>", None, calls.read_json, bare_json=True),
    "granite": CallMarkers("<|tool_call|>", None, calls.read_json, announced_by="<|tool_call|>", write=_write_granite),
    "seed": CallMarkers("<seed:tool_call>", "</seed:tool_call>", calls.read_xml),
    "minimax": CallMarkers("<minimax:tool_call>", "</minimax:tool_call>", calls.read_xml),
    "deepseek-v3.2": CallMarkers("<｜DSML｜function_calls>", "</｜DSML｜function_calls>", calls.read_xml),
    "deepseek-v4": CallMarkers("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>", calls.read_xml),
    "nemotron": CallMarkers("<TOOLCALL>", "</TOOLCALL>", calls.read_json),
    "apriel": CallMarkers("<tool_calls>", "</tool_calls>", calls.read_json),
    "cohere": CallMarkers("<|START_ACTION|>", "<|END_ACTION|>", calls.read_json),
    "gigachat": CallMarkers("<|function_call|>", None, calls.read_json),
}
