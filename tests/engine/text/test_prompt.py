from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers

from tests.support import tiny
from tokenpace import InputError, Request
from tokenpace.engine.text.prompt import PromptBuilder
from tokenpace.engine.text.reply_parser import ReplyParser

TURNS = [
    {"role": role, "content": text} for role, text in zip(["system", "user", "assistant", "user"], "SABC", strict=True)
]


@pytest.fixture(scope="module")
def builder():
    return PromptBuilder(tiny.wrap(tiny.byte_level_bpe()), 200, tiny.BOS)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("zephyr", "<|system|>\nS</s>\n<|user|>\nA</s>\n<|assistant|>\nB</s>\n<|user|>\nC</s>\n<|assistant|>\n"),
        ("neural-chat", "<s>### System:\nS\n### User:\nA\n### Assistant:\nB\n### User:\nC\n### Assistant:\n"),
        ("inst", "<s>[INST] S\n\nA [/INST] B</s>[INST] C [/INST]"),
    ],
)
def test_built_in_templates(engine, builder, name, expected):
    assert builder.build(Request(messages=TURNS), engine.presets.load().template(name).jinja, 10).text == expected


@pytest.mark.parametrize(
    ("fields", "template"),
    [
        ({"prompt": "Hi", "raw": True}, None),
        ({"prompt": "<s>Hi", "raw": True}, None),
        ({"prompt": "", "raw": True}, None),
        ({"prompt": "Hi"}, tiny.CHAT_TEMPLATE),
        ({"prompt": "Hi"}, "{{ bos_token }}<s>{{ messages[0].content }}"),
    ],
)
def test_exactly_one_bos(builder, fields, template):
    ids = builder.build(Request(**fields), template, 10).ids
    assert (ids[0], ids.count(tiny.BOS)) == (tiny.BOS, 1)


@pytest.mark.parametrize("on_system", ["{{ raise_exception('no') }}", ""])
def test_a_rejected_or_ignored_system_prompt_is_folded(builder, on_system):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}"
        + on_system
        + "{% else %}[{{ m.content }}]{% endif %}{% endfor %}"
    )
    for system in ("Be brief", "Hi"):  # the second also occurs in the user's text
        prompt = builder.build(Request(prompt="Hi", system=system), template, 10)
        assert prompt.text == f"[{system}\n\nHi]"
        assert [notice.code for notice in prompt.warnings] == ["system_prompt_folded"]


def test_no_template_means_plain_completion(builder):
    prompt = builder.build(Request(prompt="Once"), None, 10)
    assert prompt.text == "<s>Once"
    assert "no chat template" in prompt.warnings[0]


def test_the_oldest_turns_go_and_the_system_prompt_stays(builder):
    turns = [{"role": role, "content": f"{role[0]}{n:02}"} for n in range(30) for role in ("user", "assistant")][:-1]
    prompt = builder.build(Request(messages=turns, system="Be brief"), tiny.CHAT_TEMPLATE, 50)
    kept = prompt.text.count("user:")
    assert prompt.text.startswith(f"<s>system: Be brief\nuser: u{30 - kept}\n")
    assert prompt.text.endswith("user: u29\nassistant:")
    one_turn = len(builder.tokenizer.encode("user: u00\nassistant: a00\n", False))
    assert 150 - 75 - one_turn < len(prompt.ids) <= 150
    assert f"oldest {30 - kept} turns" in prompt.warnings[0]


def test_a_prompt_beyond_the_context_is_refused_with_both_numbers(builder):
    with pytest.raises(InputError, match=r"301 tokens.*holds 200"):
        builder.build(Request(prompt="#" * 300, raw=True), None, 10)
    assert "100 of 200" in builder.build(Request(prompt="#" * 99, raw=True), None, 10).warnings[0]
    assert not builder.build(Request(prompt="#" * 98, raw=True), None, 10).warnings


@settings(max_examples=50)
@given(filler=st.integers(0, 250), max_tokens=st.integers(1, 10_000))
def test_a_chat_is_cut_only_if_it_does_not_fit(builder, filler, max_tokens):
    turns = zip(["user", "assistant", "user"], ["#" * filler, "Noted", "And?"], strict=True)
    request = Request(messages=[{"role": role, "content": text} for role, text in turns])
    whole = replace(builder, context_length=None).build(request, tiny.CHAT_TEMPLATE, max_tokens).ids
    prompt = builder.build(request, tiny.CHAT_TEMPLATE, max_tokens)
    assert (prompt.ids == whole) == (len(whole) < 200) == (not any("left out" in w for w in prompt.warnings))


def test_the_text_shown_is_what_the_tokens_spell():
    lossy = tiny.byte_level_bpe()
    lossy = type(lossy).from_str(lossy.to_str())
    lossy.normalizer = normalizers.Lowercase()
    assert PromptBuilder(tiny.wrap(lossy), 200, tiny.BOS).build(Request(prompt="Hi", raw=True), None, 9).text == "<s>hi"


@pytest.mark.slow
def test_in_a_full_context_at_most_one_turn_in_twenty_begins_differently(builder):
    builder, starts = replace(builder, context_length=4096), []
    turns = [{"role": role, "content": f"Turn {n} of it"} for n in range(260) for role in ("user", "assistant")]
    for length in range(361, len(turns), 2):
        prompt = builder.build(Request(messages=turns[:length]), tiny.CHAT_TEMPLATE, 64)
        assert "left out" in prompt.warnings[0] and len(prompt.ids) > 2048
        starts.append(tuple(prompt.ids[:32]))
    assert 1 < len(set(starts)) <= 1 + len(starts) / 20


@pytest.mark.parametrize("template", [None, tiny.CHAT_TEMPLATE])
def test_a_huge_prompt_is_refused_without_tokenising_all_of_it(builder, monkeypatch, template):
    read, encode = [], builder.tokenizer.encode
    monkeypatch.setattr(builder.tokenizer, "encode", lambda text, *rest: read.append(len(text)) or encode(text, *rest))
    with pytest.raises(InputError, match=r"over [\d,]+ tokens.*holds 200"):
        builder.build(Request(prompt="word " * 780_000), template, 10)
    assert sum(read) <= 100_000


def test_the_notice_of_dropped_turns_names_their_files(builder):
    first = {"role": "user", "content": "Read it", "files": [{"name": "lease.txt", "text": "#" * 300}]}
    turns = [first, {"role": "assistant", "content": "Done"}, {"role": "user", "content": "And?"}]
    (notice,) = builder.build(Request(messages=turns, system="S"), tiny.CHAT_TEMPLATE, 10).warnings
    assert (notice.code, notice.severity) == ("turns_dropped", "serious")
    assert "lease.txt" in notice


def test_a_message_that_the_template_leaves_out_is_reported(builder):
    (notice,) = builder.build(Request(messages=TURNS[1:]), "{{ messages[-1].content | tojson }}", 10).warnings
    assert (notice.code, notice.severity) == ("template_drops_messages", "serious")
    escaped = builder.build(Request(prompt='a "b"\n'), "{{ messages[-1].content | tojson }}", 10)
    assert not escaped.warnings, "escaping a message does not lose it"


def template_ending(text):
    return "{% for m in messages %}[{{ m.content }}]{% endfor %}{% if add_generation_prompt %}" + text + "{% endif %}"


@pytest.mark.parametrize(
    ("ending", "fields"),
    [
        ("<think>\n", {"prompt": "Hi"}),
        ("<think>\nOkay, let me see. ", {"prompt": "Hi"}),
        ("{% if deep %}<think>{% endif %}", {"prompt": "Hi", "template_arguments": {"deep": True}}),
        ("", {"messages": [TURNS[1], {"role": "assistant", "content": "<think>So"}], "continue_final_message": True}),
    ],
)
def test_a_thought_that_the_prompt_leaves_open_streams_as_reasoning(builder, ending, fields):
    prompt = builder.build(Request(**fields), template_ending(ending), 10)
    parser = ReplyParser(prompt.reply_format)
    pieces = [parser.push(text) for text in ("Lyon?", "</think>", "Nice")]
    assert [(piece.reasoning, piece.answer) for piece in pieces] == [("Lyon?", ""), ("", ""), ("", "Nice")]
    assert prompt.may_think


def test_a_thought_with_a_begun_sentence_is_closed_when_thinking_is_off(builder):
    prompt = builder.build(Request(prompt="Hi", settings={"think": False}), template_ending("<think>Okay,"), 10)
    assert (prompt.text, prompt.reply_format.begins) == ("[Hi]<think>Okay,\n</think>\n\n", "answer")


def test_a_prompt_that_only_speaks_of_the_opener_leaves_no_thought_open(builder):
    template = "{{ messages[0].content }} Begin with <think>.{% if add_generation_prompt %} Bot:{% endif %}"
    assert builder.build(Request(prompt="Hi"), template, 10).reply_format.begins == "undecided"
