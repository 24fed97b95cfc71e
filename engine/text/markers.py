"""How each family of models marks its thoughts and its tool calls. A chat template shows which it uses."""

from dataclasses import dataclass

from tokenpace.engine.text import calls


@dataclass(frozen=True)
class ThoughtMarkers:
    sign: str
    """What a template has if its model thinks this way."""
    opener: str
    closer: str
    opening: str
    ending: str
    """The last two are written for the model, to make it think and to make it answer."""


@dataclass(frozen=True)
class CallMarkers:
    sign: str
    opener: str
    closer: str | None
    """None if the calls run to the end of the reply."""
    read: calls.Reader
    bare_json: bool = False
    """A call may also be the whole answer, with no marker."""


HARMONY, THINK, HERMES, MISTRAL, LLAMA = "harmony", "think", "hermes", "mistral", "llama"
HARMONY_BODY, HARMONY_ENDS = "<|message|>", ("<|end|>", "<|call|>", "<|return|>")

THOUGHTS = {
    HARMONY: ThoughtMarkers(
        "<|channel|>",
        "<|channel|>",
        "<|end|>",
        opening="<|channel|>analysis<|message|>",
        ending="<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
    "gemma": ThoughtMarkers("<channel|>", "<|channel>thought", "<channel|>", "<|channel>thought\n", "<channel|>"),
    MISTRAL: ThoughtMarkers("[THINK]", "[THINK]", "[/THINK]", "[THINK]", "[/THINK]"),
    THINK: ThoughtMarkers("think>", "<think>", "</think>", "<think>\n", "\n</think>\n\n"),
}

CALLS = {
    HARMONY: CallMarkers("to=functions.", "<|channel|>", "<|call|>", calls.read_json),
    "gemma": CallMarkers("<|tool_call>", "<|tool_call>", "<tool_call|>", calls.read_gemma),
    "functiongemma": CallMarkers(
        "<start_function_call>", "<start_function_call>", "<end_function_call>", calls.read_gemma
    ),
    "qwen-xml": CallMarkers("<function=", "<tool_call>", "</tool_call>", calls.read_xml),
    HERMES: CallMarkers("<tool_call>", "<tool_call>", "</tool_call>", calls.read_json),
    MISTRAL: CallMarkers("[TOOL_CALLS]", "[TOOL_CALLS]", None, calls.read_mistral),
    "lfm": CallMarkers("<|tool_call_start|>", "<|tool_call_start|>", "<|tool_call_end|>", calls.read_python),
    LLAMA: CallMarkers("ipython", "<|python_tag|>", None, calls.read_json, bare_json=True),
}


def thoughts_of(template: str) -> str | None:
    return next((name for name, markers in THOUGHTS.items() if markers.sign in template), None)


def calls_of(template: str) -> str | None:
    return next((name for name, markers in CALLS.items() if markers.sign in template), None)
