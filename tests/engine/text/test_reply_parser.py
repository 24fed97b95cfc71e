import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.tools import Tool
from tokenpace.engine.text.markers import CALLS, THOUGHTS
from tokenpace.engine.text.reply_parser import Parts, ReplyParser

TOOLS = (Tool(name="find", parameters={"properties": {"code": {"type": "string"}}}), Tool(name="ring"))
FIND, RING = ("find", {"code": "12", "near": [1, 2]}), ("ring", {})
ARGUMENTS = '{"code": "12", "near": [1, 2]}'
HERMES = f'<tool_call>\n{{"name": "find", "arguments": {ARGUMENTS}}}\n</tool_call>'
XML = "<function=find>\n<parameter=code>\n12\n</parameter>\n<parameter=near>\n[1, 2]\n</parameter>\n</function>"
GLM = "find<arg_key>code</arg_key><arg_value>12</arg_value><arg_key>near</arg_key><arg_value>[1, 2]</arg_value>"
LITERALS = {"on": {"a": True}, "b": None}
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
    ("think", "hermes", "thought", f"Maybe {HERMES}? No.</think>No", (f"Maybe {HERMES}? No.", "No", [])),
    ("think", "hermes", "thought", f"I ask. {HERMES}\n</think>\n", ("I ask. ", "", [FIND])),
    ("think", "hermes", "thought", f"Use <tool_call>. {HERMES}{HERMES}", ("Use <tool_call>. ", "", [FIND, FIND])),
    ("think", "hermes", "thought", f"{HERMES}</think>{HERMES}", ("", "", [FIND])),
    ("think", "qwen-xml", "thought", f"Hm.<tool_call>{XML}</tool_call>", ("Hm.", "", [FIND])),
    # without the opening tag
    ("think", "qwen-xml", "undecided", f"{XML}\n</tool_call>", ("", "", [FIND])),
    ("think", "qwen-xml", "answer", f"Wait. {XML}", ("", "Wait. ", [FIND])),
    ("think", "hermes", "undecided", HERMES.removeprefix("<tool_call>"), ("", "", [FIND])),
    # another family's syntax within the same markers
    ("think", "hermes", "answer", f"<tool_call>{GLM}</tool_call>", ("", "", [FIND])),
    ("think", "glm", "answer", HERMES, ("", "", [FIND])),
    ("think", "qwen-xml", "answer", XML.replace("</parameter>\n", ""), ("", "", [FIND])),
    ("think", "lfm", "answer", "<|tool_call_start|>[ring(on={'a': true}, b=null)]", ("", "", [("ring", LITERALS)])),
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
    whole = sum((parser.push(text[start:end]) for start, end in itertools.pairwise(edges)), Parts()) + parser.flush()
    return whole.reasoning, whole.answer, [(call.name, json.loads(call.arguments)) for call in whole.calls]


@pytest.mark.parametrize(("thoughts", "calls", "begins", "text", "expected"), REPLIES)
@settings(max_examples=8)
@given(data=st.data())
def test_a_reply_reads_the_same_however_it_is_cut(thoughts, calls, begins, text, expected, data):
    reply_format = ReplyFormat(thoughts=thoughts, calls=calls, begins=begins, tools=TOOLS)
    for cuts in ((), range(len(text)), data.draw(st.lists(st.integers(0, len(text))))):
        assert parse(reply_format, text, cuts) == expected


FRAGMENTS = [*(m.opener for m in (*CALLS.values(), *THOUGHTS.values())), "</think>", "</tool_call>", "<|message|>"]
FRAGMENTS += ["<|end|>", "to=functions.ring", '{"name": "ring"}', "{", "[", "(", " ", "a", "<", "\0"]
FRAGMENTS += ["<function=ring>", "</function>", "`"]


@given(
    st.just("think") | st.sampled_from(sorted(THOUGHTS)),
    st.sampled_from(["hermes", "qwen-xml"]) | st.sampled_from(sorted(CALLS)),
    st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
)
def test_any_text_is_read_without_failing_and_alike_in_pieces(thoughts, calls, text):
    reply_format = ReplyFormat(thoughts=thoughts, calls=calls, begins="undecided", tools=TOOLS, may_close_unopened=True)
    assert parse(reply_format, text) == parse(reply_format, text, range(len(text)))


def test_text_is_not_held_back_longer_than_it_may_be_a_marker():
    parser = ReplyParser(ReplyFormat(thoughts="think", calls="hermes", begins="undecided", tools=TOOLS))
    assert [parser.push(piece).answer for piece in ("Hi", " <tool", "s>", "!")] == ["Hi", " ", "<tools>", "!"]


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("Lyon? No.</think>\n\nNice", "Lyon? No.", "Nice"),
        ("</think>Nice </think>", "", "Nice </think>"),
        ("Write <think>, then </think>.", "", "Write <think>, then </think>."),
        ("It ends with `</think>`.", "", "It ends with `</think>`."),
    ],
)
def test_a_closer_alone_ends_a_thought_unless_the_answer_speaks_of_it(text, reasoning, answer):
    reply_format = ReplyFormat(thoughts="think", begins="undecided", may_close_unopened=True)
    for cuts in ((), range(len(text))):
        assert parse(reply_format, text, cuts) == (reasoning, answer, [])


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        ("hermes", HERMES),
        ("qwen-xml", f"<tool_call>\n{XML}\n</tool_call>"),
        ("glm", f"<tool_call>{GLM}</tool_call>"),
        ("lfm", '<|tool_call_start|>[find(code="12", near=[1, 2])]<|tool_call_end|>'),
        ("gemma", '<|tool_call>call:find{code:<|"|>12<|"|>,near:[1,2]}<tool_call|>'),
        ("mistral", f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}"),
    ],
)
@pytest.mark.parametrize("begins", ["answer", "thought"])
def test_a_call_that_is_cut_short_anywhere_is_never_delivered(calls, text, begins):
    reply_format = ReplyFormat(thoughts="think", calls=calls, begins=begins, tools=TOOLS)
    for length in range(len(text)):
        assert parse(reply_format, text[:length])[2] in ([], [FIND]), text[:length]
    assert parse(reply_format, text)[2] == [FIND]


OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (OPTIONAL_TEXT, "10115", "10115"),
        (OPTIONAL_TEXT, '{"k": [1]}', '{"k": [1]}'),
        (OPTIONAL_TEXT, "null", None),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "a </parameter> b\n  c ", "a </parameter> b\n  c "),
        ({"type": ["string", "null"]}, "2.50", "2.50"),
        ({"type": ["string", "number"]}, "2.50", "2.50"),
        ({"type": ["string", "number"]}, "7", 7),
        ({"enum": ["7", "8"]}, "8", "8"),
        ({"enum": [7, 8]}, "8", 8),
        ({"const": "true"}, "true", "true"),
        ({"allOf": [{"$ref": "#/$defs/Zip"}]}, "10115", "10115"),
        ({"$ref": "#/properties/v"}, "5", 5),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "5", 5),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'on': True}", {"on": True}),
        ({}, "NaN", "NaN"),
    ],
)
def test_an_argument_written_as_bare_text_takes_its_type_from_the_whole_schema(schema, written, value):
    tool = Tool(name="f", parameters={"properties": {"v": schema}, "$defs": {"Zip": {"type": "string"}}})
    xml = f"<function=f>\n<parameter=v>\n{written}\n</parameter>\n</function>"
    for calls, text in (("qwen-xml", xml), ("glm", f"f<arg_key>v</arg_key><arg_value>{written}</arg_value>")):
        ((_, arguments),) = parse(ReplyFormat(calls=calls, tools=(tool,)), f"<tool_call>{text}</tool_call>")[2]
        assert json.dumps(arguments) == json.dumps({"v": value})
