import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.tools import Tool
from tokenpace.engine.text.markers import CALLS, THOUGHTS
from tokenpace.engine.text.reply_parser import ReplyParser

TOOLS = (Tool(name="find", parameters={"properties": {"code": {"type": "string"}}}), Tool(name="ring"))
FIND, RING = ("find", {"code": "12", "near": [1, 2]}), ("ring", {})
ARGUMENTS = '{"code": "12", "near": [1, 2]}'
HERMES = f'<tool_call>\n{{"name": "find", "arguments": {ARGUMENTS}}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

REPLIES = [
    # thoughts, calls, where it begins, what the model writes → reasoning, answer, calls
    ("think", None, "undecided", "\n<think>\nHm.</think>\n\nYes <think>", ("Hm.", "Yes <think>", [])),
    ("think", None, "thought", "Hm.</think>Yes", ("Hm.", "Yes", [])),
    ("think", None, "thought", "<think>Hm. </th", ("Hm. </th", "", [])),
    ("think", None, "undecided", "  <thin air>", ("", "  <thin air>", [])),
    ("think", None, "undecided", " \n", ("", " \n", [])),
    (None, None, "answer", "<think>a</think>", ("", "<think>a</think>", [])),
    ("mistral", None, "undecided", "[THINK]Hm.[/THINK]Yes", ("Hm.", "Yes", [])),
    ("gemma", None, "undecided", "<|channel>thought\nHm.<channel|>Yes", ("Hm.", "Yes", [])),
    ("harmony", None, "undecided", f"{ANALYSIS}<|channel|>final<|message|>Hello!<|return|>", ("Hm.", "Hello!", [])),
    (
        "harmony",
        "harmony",
        "undecided",
        f"{ANALYSIS}<|channel|>commentary to=functions.find <|constrain|>json<|message|>{ARGUMENTS}",
        ("Hm.", "", [FIND]),
    ),
    (
        "harmony",
        "harmony",
        "undecided",
        " to=functions.ring<|channel|>commentary<|message|>{}<|call|>",
        ("", "", [RING]),
    ),
    ("think", "hermes", "undecided", f"<think>Hm.</think>\n\n{HERMES}\n{HERMES}\n", ("Hm.", "", [FIND, FIND])),
    ("think", "hermes", "undecided", f"Let me see. {HERMES}", ("", "Let me see. ", [FIND])),
    ("think", "hermes", "undecided", "<tool_call>{oops</tool_call>", ("", "{oops", [])),
    ("think", "hermes", "undecided", '<tool_call>{"name": "rm"}</tool_call>', ("", '{"name": "rm"}', [])),
    ("think", "hermes", "thought", f"Maybe {HERMES}</think>No", (f"Maybe {HERMES}", "No", [])),
    (
        "think",
        "qwen-xml",
        "answer",
        "<tool_call>\n<function=find>\n<parameter=code>\n12\n</parameter>\n<parameter=near>\n[1, 2]\n</parameter>\n"
        "</function>\n</tool_call>",
        ("", "", [FIND]),
    ),
    ("think", "llama", "undecided", f' {{"name": "find", "parameters": {ARGUMENTS}}}', ("", "", [FIND])),
    ("think", "llama", "undecided", '<|python_tag|>{"name": "ring"}; {"name": "ring"}', ("", "", [RING, RING])),
    ("think", "llama", "undecided", '{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
    ("think", "mistral", "undecided", f'[TOOL_CALLS] [{{"name": "find", "arguments": {ARGUMENTS}}}]', ("", "", [FIND])),
    (
        "think",
        "mistral",
        "undecided",
        f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}[TOOL_CALLS]ring[ARGS]{{}}",
        ("", "", [FIND, RING]),
    ),
    (
        "gemma",
        "gemma",
        "undecided",
        '<|tool_call>call:find{code:<|"|>12<|"|>,near:[1,2]}<tool_call|>',
        ("", "", [FIND]),
    ),
    ("think", "lfm", "answer", '<|tool_call_start|>[find(code="12", near=[1, 2])]<|tool_call_end|>', ("", "", [FIND])),
]


def parse(reply_format, text, cuts=()):
    parser, edges = ReplyParser(reply_format), [0, *sorted(cuts), len(text)]
    parts = [parser.push(text[start:end]) for start, end in itertools.pairwise(edges)] + [parser.flush()]
    calls = [(call.name, json.loads(call.arguments)) for each in parts for call in each.calls]
    return "".join(each.reasoning for each in parts), "".join(each.answer for each in parts), calls


@pytest.mark.parametrize(("thoughts", "calls", "begins", "text", "expected"), REPLIES)
@settings(max_examples=25)
@given(data=st.data())
def test_a_reply_reads_the_same_however_it_is_cut(thoughts, calls, begins, text, expected, data):
    reply_format = ReplyFormat(thoughts=thoughts, calls=calls, begins=begins, tools=TOOLS)
    for cuts in ((), range(len(text)), data.draw(st.lists(st.integers(0, len(text))))):
        assert parse(reply_format, text, cuts) == expected


FRAGMENTS = [*(m.opener for m in (*CALLS.values(), *THOUGHTS.values())), "</think>", "</tool_call>", "<|message|>"]
FRAGMENTS += ["<|end|>", "to=functions.ring", '{"name": "ring"}', "{", "[", "(", " ", "a", "<", "\0"]


@given(
    st.sampled_from(sorted(THOUGHTS)),
    st.sampled_from(sorted(CALLS)),
    st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
)
def test_any_text_is_read_without_failing_and_alike_in_pieces(thoughts, calls, text):
    reply_format = ReplyFormat(thoughts=thoughts, calls=calls, begins="undecided", tools=TOOLS)
    assert parse(reply_format, text) == parse(reply_format, text, range(len(text)))


def test_text_is_not_held_back_longer_than_it_may_be_a_marker():
    parser = ReplyParser(ReplyFormat(thoughts="think", calls="hermes", begins="undecided", tools=TOOLS))
    assert [parser.push(piece).answer for piece in ("Hi", " <tool", "s>", "!")] == ["Hi", " ", "<tools>", "!"]
