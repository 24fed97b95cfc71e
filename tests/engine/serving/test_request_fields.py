"""Every field of a request takes effect on every path, or is refused."""

import json

import pytest

from tests.support import tiny
from tests.support.pictures import square
from tokenpace import Delta, Engine, Finished, InputError, Refused, Request, Settings

PATHS = {
    "stream": lambda engine, request: engine.stream(request),
    "batch": lambda engine, request: engine.stream_batch([request, request]),
    "compare": lambda engine, request: engine.compare([request, request], mark_partings=False),
    "together": lambda engine, request: engine.compare([request, request], together=True, mark_partings=False),
}
PLAIN = {"temperature": 0, "max_tokens": 12}
THINKING = "{{ messages[0].content }}{{ reasoning_effort }}{% if enable_thinking is not false %}<think>{% endif %}"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with Engine(tmp_path_factory.mktemp("fields")) as engine:
        yield engine


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The same vocabulary, with other weights and another template."""
    return tiny.save_model(tmp_path_factory.mktemp("models") / "other", template="{{ messages[0].content }}?", seed=1)


def request_cases(other):
    return {
        "target": ({"target": f"{other}@cpu/bf16"}, lambda run: run.runtime.weights == "bf16"),
        "prompt": ({"prompt": "Bye"}, lambda run: "Bye" in run.prompt),
        "messages": (
            {"prompt": None, "messages": [{"role": "user", "content": "Bye"}]},
            lambda run: "Bye" in run.prompt,
        ),
        "system": ({"system": "Be brief"}, lambda run: "system: Be brief" in run.prompt),
        "raw": ({"raw": True}, lambda run: run.prompt == "<s>Hi"),
        "template": ({"template": "{{ messages[0].content }}."}, lambda run: run.prompt == "Hi."),
        "template_arguments": (
            {"template": "{{ messages[0].content }}{{ mark }}", "template_arguments": {"mark": "!"}},
            lambda run: run.prompt == "Hi!",
        ),
        "continue_final_message": (
            {"prompt": None, "messages": [{"role": "assistant", "content": "So"}], "continue_final_message": True},
            lambda run: run.prompt.endswith("So"),
        ),
        "prompt_ids": ({"prompt": "", "raw": True, "prompt_ids": [7, 8]}, lambda run: run.prompt_token_ids == [7, 8]),
        "score_prompt": ({"score_prompt": "only"}, lambda run: run.completion_tokens == 0),
        "tools": ({"tools": [{"name": "ring"}]}, lambda run: "ring" in run.prompt),
        "tool_choice": ({"tools": [{"name": "ring"}], "tool_choice": "none"}, lambda run: "ring" not in run.prompt),
        "forced_tool": ({"tools": [{"name": "ring"}], "forced_tool": "ring"}, lambda run: run.reply_format.must_call),
        "parallel_tool_calls": (
            {"tools": [{"name": "ring"}], "parallel_tool_calls": False},
            lambda run: run.reply_format.one_call,
        ),
        "tokenizer": ({"tokenizer": str(other)}, lambda run: run.prompt == "Hi?"),
        "threads": ({"threads": 1}, lambda run: run.runtime.threads == run.runtime.details["threads_asked"] == 1),
        "files": ({"files": [{"name": "a.txt", "text": "Rye"}]}, lambda run: "Rye" in run.prompt),
        "workload": ({"workload": "mine"}, lambda run: run.workload == "mine"),
        "owner": ({"owner": "ann"}, lambda run: run.owner == "ann"),
    }


def settings_cases(other, plain):
    first, second = plain.token_ids[:2]

    def differs(run):
        return run.token_ids != plain.token_ids

    def greedy_again(run):
        return run.token_ids == plain.token_ids

    hot, again = {"temperature": 50, "seed": 1}, {"logit_bias": {first: 100}}
    return {
        "max_tokens": ({"max_tokens": 3}, lambda run: run.completion_tokens == 3),
        "temperature": (hot, differs),
        "top_k": (hot | {"top_k": 1}, greedy_again),
        "top_p": (hot | {"top_p": 1e-6}, greedy_again),
        "min_p": (hot | {"min_p": 1}, greedy_again),
        "seed": ({"seed": 7}, lambda run: run.settings.seed == 7),
        "logit_bias": (again, lambda run: set(run.token_ids) == {first}),
        "repetition_penalty": ({"repetition_penalty": 0.01}, differs),
        "presence_penalty": ({"presence_penalty": -2}, differs),
        "frequency_penalty": ({"frequency_penalty": -2}, differs),
        "stop": ({"stop": plain.text[2:4]}, lambda run: run.finish_reason == "stop"),
        "stop_tokens": ({"stop_tokens": [second]}, lambda run: run.token_ids == [first]),
        "eos_token": ({"eos_token": second}, lambda run: (run.token_ids, run.finish_reason) == ([first], "eos")),
        "ignore_eos": ({"ignore_eos": True, "logit_bias": {tiny.EOS: 100}}, lambda run: run.completion_tokens == 12),
        "json_schema": ({"json_schema": {"const": 7}}, lambda run: json.loads(run.text) == 7),
        "speculate": ({"speculate": True}, lambda run: run.speculation.source == "lookup"),
        "draft": ({"draft": str(other)}, lambda run: str(other) in run.speculation.source),
    }


def ask(llama, settings=None, **fields):
    return Request(
        **{"target": f"{llama}@cpu", "prompt": "Hi", **fields}, settings=Settings(**PLAIN | (settings or {}))
    )


def runs_of(stream):
    events = list(stream)
    assert not [event.error for event in events if isinstance(event, Refused)]
    runs = [event.run for event in events if isinstance(event, Finished)]
    assert runs
    return runs


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.slow
def test_each_field_shows_in_the_run(engine, llama, other, path):
    plain = engine.generate(ask(llama))
    fields, settings = request_cases(other), settings_cases(other, plain)
    thinking = {
        "think": (False, lambda run: run.prompt == "Hi"),
        "reasoning_effort": ("low", lambda run: run.prompt == "Hilow<think>"),
        "thinking_tokens": (1, lambda run: "budget" in " ".join(run.warnings)),
    }
    # Those that are named here have tests of their own.
    assert (
        fields.keys() | {"settings", "reuse_key", "logprobs", "images", "likely_replies"} == Request.model_fields.keys()
    )
    assert settings.keys() | thinking.keys() | {"kv_cache"} == Settings.model_fields.keys()
    requests = {name: (ask(llama, **given), check) for name, (given, check) in fields.items()}
    requests |= {name: (ask(llama, given), check) for name, (given, check) in settings.items()}
    requests |= {name: (ask(llama, {name: v}, template=THINKING), check) for name, (v, check) in thinking.items()}
    for name, (request, check) in requests.items():
        assert all(map(check, runs_of(PATHS[path](engine, request)))), name


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
def test_logprobs_the_prefix_cache_and_the_kv_cache(engine, llama, path):
    deltas = [e for e in PATHS[path](engine, ask(llama, logprobs=3)) if isinstance(e, Delta) and e.token_ids]
    assert {len(choice.alternatives) for delta in deltas for choice in delta.choices} == {3}

    def cached(**given):
        runs_of(PATHS[path](engine, ask(llama, **given)))
        return max(run.cached_tokens for run in runs_of(PATHS[path](engine, ask(llama, **given))))

    assert cached(reuse_key=path) > 0
    assert cached(reuse_key=None) == cached(reuse_key=path, settings={"kv_cache": False}) == 0


@pytest.mark.parametrize("again", ["repeat", "branch"])
def test_a_run_is_made_again_as_it_was_asked_for(engine, llama, other, again):
    run = engine.generate(ask(llama, {"draft": str(other), "top_k": 5, "temperature": 2}, threads=1, owner="ann"))
    (new,) = runs_of(engine.repeat(run) if again == "repeat" else engine.branch(run, 0, run.token_ids[0]))
    assert (new.settings, new.runtime, new.owner, new.prompt) == (run.settings, run.runtime, "ann", run.prompt)


def test_what_cannot_be_obeyed_is_refused(engine, llama, other):
    with pytest.raises(InputError, match="thread count"):
        list(engine.stream_batch([ask(llama, threads=1), ask(llama, threads=2)]))
    with pytest.raises(InputError, match="same draft"):
        list(engine.stream_batch([ask(llama, {"draft": str(other)}), ask(llama)]))
    with pytest.raises(InputError, match="needs speculative decoding"):
        engine.generate(ask(llama, {"draft": str(other), "speculate": False}))


@pytest.mark.parametrize("path", PATHS)
def test_a_picture_is_seen(engine, vision_model, path):
    runs = runs_of(PATHS[path](engine, ask(vision_model(), images=[square()])))
    assert all(len(run.images) == 1 and "<image>" in run.prompt for run in runs)
