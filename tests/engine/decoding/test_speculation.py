import itertools
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny
from tokenpace import Delta, Finished, InputError, Request, Settings, Tool
from tokenpace.engine.core.policy import BENCH, CHAT, COMPARE
from tokenpace.engine.decoding.lookup import EarlierReplies, IndexedText, Lookup
from tokenpace.engine.decoding.model import ProposalCost
from tokenpace.engine.decoding.speculation import Proposer

# Two tokens only, so that the reply often repeats itself, and often does not.
NARROW = {40: 100, 41: 100}


def ask(target, **settings):
    settings = {"max_tokens": 60, "ignore_eos": True, "seed": 3} | settings
    return Request(target=target, prompt="Hello", settings=Settings(**settings), reuse_key=None)


@pytest.mark.parametrize("device", ["cpu", "openvino"])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.7, "repetition_penalty": 1.01}])
def test_lookup_changes_no_token(shared_engine, llama, device, sampling):
    target, sampling = f"{llama}@{device}/fp32", sampling | {"logit_bias": NARROW, "max_tokens": 150}
    plain = shared_engine.generate(ask(target, speculate=False, **sampling))
    *events, finished = shared_engine.stream(ask(target, speculate=True, **sampling))
    run = finished.run
    assert (run.token_ids, plain.speculation) == (plain.token_ids, None)
    assert [event.token_ids for event in events if isinstance(event, Delta)] == [(token,) for token in run.token_ids]
    assert 0 < run.speculation.accepted < run.speculation.guessed


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 0.3])
def test_a_draft_changes_no_token(engine, llama, monkeypatch, temperature):
    monkeypatch.setattr("tokenpace.engine.decoding.speculation._SMALL_MODEL_OVERHEAD", 0.05)
    plain = engine.generate(ask(f"{llama}@cpu/fp32", temperature=temperature, speculate=False))
    run = engine.generate(ask(f"{llama}@cpu/fp32", temperature=temperature, draft=f"{llama}@auto/bf16"))
    assert (run.token_ids, run.speculation.source) == (plain.token_ids, f"lookup and {llama}@cpu/bf16")
    assert run.speculation.accepted > 10


@pytest.mark.slow
def test_a_draft_that_is_wrong_is_soon_left_alone(engine, llama, tmp_path):
    stranger = tiny.save_model(tmp_path / "stranger", seed=1, num_hidden_layers=1)
    run = engine.generate(ask(f"{llama}@cpu", temperature=5, max_tokens=300, draft=str(stranger)))
    assert 0 < run.speculation.guessed < 20


def test_unfit_drafts_are_refused(engine, llama, tmp_path):
    other = tiny.save_model(tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("<unk>", "<odd>"))
    for draft, cause in ((other, "another vocabulary"), (llama, "smaller model")):
        with pytest.raises(InputError, match=cause):
            engine.generate(ask(f"{llama}@cpu", draft=str(draft)))


@pytest.mark.parametrize("ending", [{"max_tokens": 37}, {"stop_tokens": [[40] * 30]}])
def test_a_reply_ends_in_the_middle_of_its_guesses(engine, llama, ending):
    request = {"logit_bias": {40: 100}, "temperature": 0, **ending}
    plain, run = (engine.generate(ask(f"{llama}@cpu", speculate=on, **request)) for on in (False, True))
    assert (run.token_ids, run.finish_reason) == (plain.token_ids, plain.finish_reason)
    assert run.speculation.accepted > 10


def test_only_a_reply_that_someone_waits_for_guesses_unasked(engine, llama):
    def guesses(policy, **settings):
        return list(engine.stream(ask(f"{llama}@cpu", max_tokens=2, **settings), policy=policy))[-1].run.speculation

    assert guesses(CHAT, seed=None) and guesses(BENCH, speculate=True)
    assert not (guesses(BENCH, seed=None) or guesses(COMPARE, seed=None) or guesses(CHAT))


def play(prompt, reply, cost):
    """The steps and the guesses that writing this reply takes."""
    tokens, steps = list(prompt), 0
    proposer = Proposer(Lookup(tokens), None)
    while rest := reply[len(tokens) - len(prompt) :]:
        guesses = proposer.propose(len(rest) - 1, cost, None, threading.Event())
        right = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(guesses, rest, strict=False))))
        proposer.settle(len(guesses), right)
        tokens += rest[: right + 1]
        steps += 1
    return steps, proposer.summary().guessed


def test_guessing_follows_a_copy_and_backs_off_from_near_copies():
    assert play(range(200), list(range(200)), 0.25)[0] < 40
    assert play(range(200), list(range(200)), 1.0) == (200, 0)
    misleading = [token for n in range(100) for token in (1, 2, 3, 1000 + n)]
    steps, guessed = play([0], misleading, 0.25)
    assert steps + 0.25 * guessed < len(misleading)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.lists(st.integers(0, 3), min_size=1, max_size=30))
def test_a_guess_is_what_once_followed_the_last_two_tokens(tokens, reply):
    lookup = Lookup(tokens)
    for token in reply:
        tokens.append(token)
        followers = {tokens[n] for n in range(2, len(tokens)) if tokens[n - 2 : n] == tokens[-2:]}
        first = lookup.next_after([])
        assert first[0] in followers if followers else first is None


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.lists(st.integers(0, 3), max_size=2))
def test_a_copy_goes_on_after_tokens_that_were_proposed_by_others(example, proposed):
    tokens = [7, 7]
    lookup = Lookup(tokens, [IndexedText(example)])
    tokens.append(8)
    followers = {example[n] for n in range(2, len(example)) if example[n - 2 : n] == [8, *proposed][-2:]}
    copied = lookup.next_after(proposed)
    assert copied[0] in followers if followers else copied is None


def test_a_copy_never_runs_from_one_example_into_the_next():
    tokens = [ord("a")]
    lookup = Lookup(tokens, EarlierReplies(lambda text: list(text.encode())).texts_for(None, ("abc", "de")))
    tokens.append(ord("b"))
    assert (lookup.next_after([])[0], lookup.next_after([ord("c")])) == (ord("c"), None)


@pytest.mark.slow
def test_earlier_replies_are_copied_only_for_their_owner(engine, llama):
    def accepted(policy=CHAT, seed=None, **fields):
        request = ask(f"{llama}@cpu/fp32", temperature=0, seed=seed, speculate=True, max_tokens=30)
        request = request.model_copy(update={"reuse_key": "chat", "owner": "ann"} | fields)
        return list(engine.stream(request, policy=policy))[-1].run.speculation.accepted

    assert accepted() < 5, "the reply must not repeat itself for this test to show anything"
    assert accepted(owner="bob") < 5
    assert accepted(reuse_key="another") < 5
    assert accepted(reuse_key=None) < 5
    assert accepted(seed=1) < 5, "a seeded reply's steps depend on what ran before"
    assert accepted(BENCH) < 5, "a repeated benchmark looks faster than it is"
    assert accepted() > 20


def test_likely_replies_are_copied_and_change_no_token(engine, llama):
    request = ask(f"{llama}@cpu/fp32", temperature=0, speculate=True, logit_bias=dict.fromkeys(range(70, 96), 100))
    plain = engine.generate(request)
    run = engine.generate(request.model_copy(update={"likely_replies": ("unlike it", plain.text)}))
    assert run.token_ids == plain.token_ids
    assert run.speculation.accepted > plain.speculation.accepted + 15


RECORD = {
    "type": "object",
    "properties": {"first name of the person": {"type": "string", "maxLength": 4}, "is grown up": {"type": "boolean"}},
    "required": ["first name of the person", "is grown up"],
    "additionalProperties": False,
}
FORCED_CALL = {"tools": [Tool(name="register_a_person", parameters=RECORD)], "tool_choice": "required"}


@pytest.mark.parametrize("temperature", [0, 1.5])
@pytest.mark.parametrize(("settings", "fields"), [({"json_schema": RECORD}, {}), ({}, FORCED_CALL)])
def test_dictated_tokens_share_a_step_and_change_no_token(engine, llama, temperature, settings, fields):
    def generate(speculate):
        chosen = Settings(temperature=temperature, seed=5, max_tokens=200, speculate=speculate, **settings)
        return engine.generate(Request(target=f"{llama}@cpu/fp32", prompt="Ada", settings=chosen, **fields))

    plain, run = generate(False), generate(None)
    assert (run.token_ids, run.finish_reason, plain.speculation) == (plain.token_ids, plain.finish_reason, None)
    assert run.speculation.source == "schema"
    assert run.speculation.accepted > 0.6 * run.completion_tokens


def test_dictated_tokens_are_proposed_in_shared_steps_too(engine, llama):
    requests = [ask(f"{llama}@cpu/fp32", seed=None, ignore_eos=False, max_tokens=200, json_schema=RECORD)] * 3
    runs = [event.run for event in engine.stream_batch(requests) if isinstance(event, Finished)]
    assert [run.batch_size for run in runs] == [3] * 3
    assert all(run.speculation.accepted > 0.6 * run.completion_tokens for run in runs)


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_the_length_limit_cuts_dictated_tokens(engine, llama, limit):
    run = engine.generate(ask(f"{llama}@cpu/fp32", ignore_eos=False, max_tokens=limit, json_schema=RECORD))
    assert (run.completion_tokens, run.finish_reason) == (limit, "length")


def test_the_cost_of_a_guess_is_learnt():
    cost = ProposalCost(0.25)
    for _ in range(60):
        cost.observe(0, 0.1)
        cost.observe(2, 0.26)
    assert cost.share == pytest.approx(0.8, abs=0.02)
