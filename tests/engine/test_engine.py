import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.scripted import use_backend
from tokenpace import (
    Cancelled,
    Delta,
    Engine,
    Finished,
    InputError,
    Progress,
    Request,
    Settings,
    Started,
    TokenpaceError,
)
from tokenpace.engine.core.policy import BENCH


@pytest.fixture
def ask(llama):
    return lambda prompt="Hi", **settings: Request(target=f"{llama}@cpu", prompt=prompt, settings=Settings(**settings))


def test_every_metric_is_exact(script, ask, llama):
    script.reply = [10, 11, 12, 13, 14, tiny.EOS]
    with Engine(clock=lambda: script.now) as engine:
        first, second = engine.generate(ask()), engine.generate(ask())
        assert engine.history.list() == [second, first]
    assert first.target == f"{llama}@cpu/fp32"
    assert (first.token_ids, first.completion_tokens, first.finish_reason) == ([10, 11, 12, 13, 14], 5, "eos")
    assert first.token_times_s == [0.5, 0.625, 0.75, 0.875, 1.0]
    assert (first.ttft_s, first.total_s, first.decode_tps) == (0.5, 1.0, 8.0)
    assert first.prompt_tokens == len(tiny.byte_level_bpe().encode("user: Hi\nassistant:").ids)
    assert first.prefill_tps == first.prompt_tokens / 0.5
    assert (first.cold, second.cold) == (True, False)


def test_loading_and_waiting_are_in_no_other_figure(script, ask, monkeypatch):
    def slow_load(files):
        script.now += 7
        return script

    use_backend(monkeypatch, slow_load)
    script.reply = [10, 11, tiny.EOS]
    reached, resume = script.pause_at(1)
    with Engine(clock=lambda: script.now) as engine:
        ahead = engine.stream(ask())
        assert reached.wait(60)
        behind = engine.stream(ask(), policy=BENCH)
        next(event for event in behind if isinstance(event, Progress) and event.stage == "wait")
        resume.set()
        first, second = (list(stream)[-1].run for stream in (ahead, behind))
    assert (first.load_s, first.queue_s, first.ttft_s) == (7, 0, 0.5)
    assert (second.load_s, second.queue_s, second.ttft_s) == (0, 0.25, 0.5)


def test_unknown_figures_are_null(engine, script, ask):
    script.reply = [10, tiny.EOS]
    assert engine.generate(ask()).decode_tps is None
    script.reply = [tiny.EOS]
    run = engine.generate(ask())
    assert (run.completion_tokens, run.decode_tps) == (0, None)
    assert "Nothing was generated" in run.warnings[0]


def test_events_come_in_order_and_add_up(engine, script, ask):
    script.reply = "今天下雨 👩🏽‍🚀🌧️ a != b , isn 't"
    *before, finished = engine.stream(ask())
    started, *deltas = (event for event in before if not isinstance(event, Progress))
    assert isinstance(started, Started)
    assert "".join(delta.text for delta in deltas) == finished.run.text == script.reply
    assert [token for delta in deltas for token in delta.token_ids] == finished.run.token_ids


def test_each_end_token_ends_the_reply(engine, script, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [30, 31]}))
    for end in (30, 31, tiny.EOS):
        script.reply = [10, end, 11]
        run = engine.generate(Request(target=f"{folder}@cpu", prompt="Hi"))
        assert (run.token_ids, run.finish_reason) == ([10], "eos")


@pytest.mark.parametrize(
    ("settings", "ids", "reason"),
    [
        ({"max_tokens": 2}, [40, 41], "length"),
        ({"eos_token": 42}, [40, 41], "eos"),
        ({"ignore_eos": True, "max_tokens": 7}, [40, 41, 42, 43, tiny.EOS, 40, 41], "length"),
        ({"stop_tokens": [41]}, [40], "stop"),
        ({"stop_tokens": [[42, 43]]}, [40, 41], "stop"),
        ({"stop_tokens": [[42, 44], [43, 44]]}, [40, 41, 42, 43], "eos"),
        ({"stop_tokens": [[41, 42, 43]], "max_tokens": 3}, [40, 41, 42], "length"),
    ],
)
def test_endings(engine, script, ask, settings, ids, reason):
    script.reply = [40, 41, 42, 43, tiny.EOS]
    run = engine.generate(ask(**settings))
    assert (run.token_ids, run.finish_reason, len(run.token_times_s)) == (ids, reason, len(ids))
    assert run.text == tiny.byte_level_bpe().decode(ids)


def test_no_part_of_a_stop_text_is_shown(engine, script, ask):
    script.reply = "a </en b</end> c"
    events = list(engine.stream(ask(stop="</end>")))
    assert "".join(event.text for event in events if isinstance(event, Delta)) == "a </en b"
    assert events[-1].run.finish_reason == "stop"
    script.reply = "a </en"
    assert engine.generate(ask(stop="</end>")).text == "a </en"


def test_token_ids_that_the_tokenizer_lacks_are_reported(engine, script, ask):
    script.reply = [40, script.vocab_size - 1, 41, tiny.EOS]
    run = engine.generate(ask())
    assert run.completion_tokens == 3
    assert str(script.vocab_size - 1) in run.warnings[0]
    with pytest.raises(InputError, match="99999999999"):
        engine.generate(ask(stop_tokens=[99999999999]))


def test_the_reply_ends_with_the_context(engine, script, ask):
    script.reply = [40]
    run = engine.generate(ask(max_tokens=5000))
    assert (run.prompt_tokens + run.completion_tokens, run.finish_reason) == (1024, "length")
    assert "not 5,000" in run.warnings[0]
    with pytest.raises(InputError, match="fewer tokens"):
        engine.generate(ask(max_tokens=5000, ignore_eos=True))


def test_a_failure_keeps_the_text_and_the_next_request_works(engine, script, ask):
    script.reply = [40, 41, 42, tiny.EOS]
    script.before_step = lambda position: 1 / (position - 2)
    run = engine.generate(ask())
    assert (run.token_ids, run.finish_reason) == ([40, 41], "error")
    assert "ZeroDivisionError" in run.error
    script.before_step = lambda position: None
    assert engine.generate(ask()).token_ids == [40, 41, 42]


@pytest.mark.parametrize("how", ["cancel", "drop"])
def test_stop_ends_one_request_within_a_step(engine, script, ask, how):
    script.reply = [40]
    reached, resume = script.pause_at(3)
    stopped = engine.stream(ask(max_tokens=100))
    assert reached.wait(60)
    other = engine.stream(ask(max_tokens=10))
    if how == "cancel":
        stopped.cancel()
    else:
        del stopped
    resume.set()
    assert list(other)[-1].run.completion_tokens == 10
    assert script.steps == 4 + 10
    engine.close()
    assert [(run.finish_reason, run.completion_tokens) for run in engine.history.list()][1] == ("cancelled", 4)


def test_a_waiting_request_leaves_the_queue_at_once(engine, script, ask):
    reached, resume = script.pause_at(1)
    with engine.stream(ask()):
        assert reached.wait(60)
        waiting = engine.stream(ask(), policy=BENCH)
        waiting.cancel()
        with pytest.raises(Cancelled):
            list(waiting)
        resume.set()


def test_a_reader_that_waits_does_not_hold_up_the_model(engine, script, ask):
    script.reply = [40]
    reached, resume = script.pause_at(199)
    stream = engine.stream(ask(max_tokens=200))
    assert reached.wait(60)
    resume.set()
    assert isinstance([event for events in stream.chunks() for event in events][-1], Finished)


@pytest.mark.slow
def test_a_seed_repeats_while_others_generate(engine, ask):
    requests = [ask(temperature=1, seed=seed, max_tokens=20, ignore_eos=True) for seed in (1, 2, 1, 3, 1)]
    with ThreadPoolExecutor(5) as pool:
        replies = [tuple(run.token_ids) for run in pool.map(engine.generate, requests)]
    assert replies[0] == replies[2] == replies[4]
    assert len(set(replies)) == 3
    unseeded = engine.generate(ask(temperature=1, max_tokens=20))
    assert engine.generate(ask(**unseeded.settings.model_dump())).token_ids == unseeded.token_ids


def test_a_closed_engine_says_so(engine, ask):
    engine.close()
    with pytest.raises(TokenpaceError, match="closed"):
        engine.generate(ask())


def test_a_stop_text_that_is_a_special_token_matches(engine, script, ask):
    script.reply = [40, tiny.BOS, 41, tiny.EOS]
    run = engine.generate(ask(stop="<s>"))
    assert (run.token_ids, run.finish_reason) == ([40], "stop")


def test_a_templates_own_stop_does_not_cut_an_exact_length(engine, script, ask):
    script.reply = "a\n### User: b"
    request = ask(ignore_eos=True, max_tokens=30).model_copy(update={"template": "neural-chat"})
    assert engine.generate(request).completion_tokens == 30
