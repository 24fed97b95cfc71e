import json
import math

import jsonschema
import numpy as np
import pytest

from tests.support import SMOL, tiny
from tokenpace import Delta, InputError, Message, Request, Settings
from tokenpace.engine.core.tools import Tool, ToolCall
from tokenpace.engine.text.prompt import PromptBuilder

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
OPENS = TURNS + "{{ '<think>\\n' }}"
SWITCHED = TURNS + "{% if enable_thinking is false %}<think></think>{% endif %}"
CHANNELS = (
    "{{ reasoning_effort }}{{ messages[0].content }}<|start|>assistant"
    "{% for m in messages[1:] %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endfor %}"
)
CALLING = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)
CITY = {"$defs": {"Unit": {"enum": ["C", "F"]}}, "required": ["city", "unit"]}
CITY["properties"] = {"city": {"type": "string", "maxLength": 12}, "unit": {"$ref": "#/$defs/Unit"}}
TOOLS = [Tool(name="weather", description="Today's weather", parameters=CITY), Tool(name="ring")]


def ask(llama, template, settings=None, **fields):
    return Request(target=f"{llama}@cpu", prompt="Hi", template=template, settings=Settings(**settings or {}), **fields)


def prompt_of(template, **fields):
    return PromptBuilder(tiny.wrap(tiny.byte_level_bpe()), None, tiny.BOS).build(Request(**fields), template, 9)


def test_a_thought_is_streamed_counted_and_timed_apart_from_the_answer(script, engine, llama):
    script.reply = "Stop. Hm</think>\n\nFour. Five"
    events = list(engine.stream(ask(llama, OPENS, {"stop": "."})))
    run, deltas = events[-1].run, [event for event in events if isinstance(event, Delta)]
    assert (run.reasoning, run.text, run.finish_reason) == ("Stop. Hm", "Four", "stop")
    assert ("".join(d.reasoning for d in deltas), "".join(d.text for d in deltas)) == (run.reasoning, run.text)
    assert run.reasoning_tokens == len(tiny.byte_level_bpe().encode("Stop. Hm</think>", add_special_tokens=False).ids)
    assert run.answer_ttft_s == run.token_times_s[next(n for n, delta in enumerate(deltas) if delta.text)]
    again = list(engine.repeat(engine.history.list()[0]))[-1].run
    assert (again.reasoning, again.text) == (run.reasoning, run.text)


def test_a_reply_without_a_thought_answers_at_its_first_token(script, engine, llama):
    run = engine.generate(ask(llama, TURNS))
    assert (run.reasoning_tokens, run.answer_ttft_s, run.reply_format) == (0, run.ttft_s, None)


@pytest.mark.parametrize(
    ("template", "settings", "ending", "begins"),
    [
        (SWITCHED, {"think": False}, "<think></think>", "answer"),
        (SWITCHED, {"think": True}, "assistant:", "undecided"),
        (SWITCHED, {"think": True, "json_schema": {}}, "<think>\n", "thought"),
        (OPENS, {}, "<think>\n", "thought"),
        (OPENS, {"think": False}, "<think>\n\n</think>\n\n", "answer"),
        ("{{ enable_thinking }}" + OPENS, {"think": False}, "<think>\n\n</think>\n\n", "answer"),
        (TURNS, {"think": False}, "assistant:", "undecided"),
        (CHANNELS, {"think": False}, "<|channel|>final<|message|>", "answer"),
        (CHANNELS, {"reasoning_effort": "high"}, "highHi<|start|>assistant", "undecided"),
    ],
)
def test_the_switch_and_the_effort_reach_the_prompt(template, settings, ending, begins):
    prompt = prompt_of(template, prompt="Hi", settings=settings)
    assert (prompt.text.endswith(ending), prompt.reply_format.begins, prompt.warnings) == (True, begins, [])


def test_by_default_a_model_that_never_stops_thinking_still_answers(script, engine, roomy_llama, llama, monkeypatch):
    monkeypatch.setattr("tokenpace.engine.decoding.preparation.DEFAULT_THINKING_TOKENS", 520)
    script.reply = script.ids()[:1]
    run = engine.generate(ask(roomy_llama, OPENS, {"speculate": False}))
    assert run.reasoning_tokens >= 520, "the thought is not cut at the default length of an answer"
    assert (run.settings.max_tokens, run.completion_tokens, bool(run.text)) == (1032, 1032, True)
    assert engine.generate(ask(llama, OPENS, {"speculate": False})).text, "a short context leaves room for it too"


def test_a_closer_alone_ends_the_thought_of_a_model_that_thinks(script, engine, llama):
    script.reply = "Five? No.</think>\nFour"
    run = engine.generate(ask(llama, SWITCHED))
    assert (run.reasoning, run.text) == ("Five? No.", "Four")
    assert engine.generate(ask(llama, TURNS)).text == script.reply, "a model that does not think only quotes it"


def test_a_model_that_cannot_think_says_so():
    with pytest.raises(InputError, match="does not think"):
        prompt_of(TURNS, prompt="Hi", settings={"think": True})
    assert "no levels" in prompt_of(OPENS, prompt="Hi", settings={"reasoning_effort": "low"}).warnings[0]


def test_the_template_decides_whether_an_earlier_thought_is_sent_back():
    messages = [Message(role="assistant", content="Yes", reasoning="Hm"), Message(role="user", content="Why?")]
    assert "Hm" not in prompt_of(OPENS, messages=messages).text
    assert prompt_of("{{ messages[0].reasoning_content }}", messages=messages).text == "Hm"


@pytest.mark.parametrize("template", [OPENS, CHANNELS])
def test_a_schema_begins_where_the_budget_ends_the_thought(engine, llama, template):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
    run = engine.generate(
        ask(llama, template, {"think": True, "thinking_tokens": 6, "json_schema": schema, "temperature": 0})
    )
    jsonschema.validate(json.loads(run.text), schema)
    assert run.reasoning and not run.reasoning.startswith("{") and "budget" in " ".join(run.warnings)


@pytest.mark.parametrize("template", [TURNS, CALLING, OPENS])
@pytest.mark.parametrize("choice", [{"tool_choice": "required"}, {"forced_tool": "weather"}])
def test_a_forced_call_is_valid_from_a_model_of_random_weights(engine, llama, template, choice):
    settings = {"thinking_tokens": 3, "temperature": 1, "seed": 1, "max_tokens": 200}
    run = engine.generate(ask(llama, template, settings, tools=TOOLS, **choice))
    (call,) = run.tool_calls
    jsonschema.validate(json.loads(call.arguments), {tool.name: tool.parameters for tool in TOOLS}[call.name])
    assert (run.text, call.name == "weather" or "tool_choice" in choice) == ("", True)
    assert any("knows no tools" in warning for warning in run.warnings) == (template != CALLING)


@pytest.mark.slow
def test_a_small_real_model_makes_a_forced_call(engine):
    request = Request(target=f"{SMOL}@cpu", prompt="What is the weather in Paris?", tools=TOOLS, forced_tool="weather")
    assert json.loads(engine.generate(request).tool_calls[0].arguments)["city"] == "Paris"


@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_calls_are_parallel_unless_that_is_switched_off(script, engine, llama, parallel, count):
    script.reply = '<tool_call>{"name": "ring"}</tool_call>\n' * 2
    run = engine.generate(ask(llama, CALLING, tools=TOOLS, parallel_tool_calls=parallel))
    assert (run.text, len({call.id for call in run.tool_calls}), run.warnings) == ("", count, [])


def test_calls_and_results_go_back_in_the_template_s_own_way_or_in_plain_words():
    calls = [ToolCall(name="ring", arguments={"n": n}, id=str(n)) for n in (1, 2)]
    results = [Message(role="tool", content=f"rang {call.id}", tool_call_id=call.id) for call in calls]
    messages = [Message(role="user", content="Go"), Message(role="assistant", content="", tool_calls=calls), *results]
    own, plain = (prompt_of(template, messages=messages, tools=TOOLS).text for template in (CALLING, TURNS))
    assert own.startswith('[weather][ring]Go<tool_call>{"name": "ring", "arguments": {"n": 1}}</tool_call>')
    assert plain.count("user:") == 2 and "rang 1\nThe tool ring returned: rang 2" in plain


@pytest.mark.parametrize(("scoring", "tokens"), [("only", 0), ("and reply", 2)])
@pytest.mark.slow
def test_a_prompt_is_scored_as_transformers_scores_it_a_few_tokens_at_a_time(
    engine, llama, monkeypatch, scoring, tokens
):
    import torch
    import transformers

    from tokenpace.engine.decoding.reply import ReplyWriter

    rows, score = [], ReplyWriter.score_prompt
    monkeypatch.setattr(ReplyWriter, "score_prompt", lambda *given: rows.append(len(given[-1])) or score(*given))
    ids = list(range(3, 103))
    request = Request(
        target=f"{llama}@cpu", prompt="", raw=True, prompt_ids=ids, score_prompt=scoring, settings={"max_tokens": 2}
    )
    events = list(engine.stream(request))
    first, *scored = next(event for event in events if isinstance(event, Delta)).prompt_choices
    logits = transformers.AutoModelForCausalLM.from_pretrained(llama)(torch.tensor([ids])).logits[0].detach()
    expected = logits.log_softmax(-1)[range(99), ids[1:]]
    np.testing.assert_allclose([math.log(choice.token.probability) for choice in scored], expected, atol=1e-4)
    assert (math.isnan(first.token.probability), events[-1].run.completion_tokens, max(rows)) == (True, tokens, 32)
