import pytest

from tokenpace import Engine, Message, Request, Settings

GREEDY = Settings(temperature=0, max_tokens=8, ignore_eos=True, speculate=False)
STORY = "Once upon a time there was a lighthouse. " * 8


def turns(*texts):
    return [Message(role=("user", "assistant")[n % 2], content=text) for n, text in enumerate(texts)]


@pytest.mark.parametrize("device", ["cpu", "openvino"])
def test_next_turns_regenerations_and_edits_reuse_their_start_and_change_nothing(shared_engine, llama, device):
    def ask(*texts, key=f"reuse on {device}"):
        request = Request(target=f"{llama}@{device}/fp32", messages=turns(*texts), settings=GREEDY, reuse_key=key)
        return shared_engine.generate(request)

    first = ask(STORY)
    assert first.cached_tokens == 0
    following = ask(STORY, "The end", "And then?")
    assert following.cached_tokens >= first.prompt_tokens
    assert following.prefill_tps == (following.prompt_tokens - following.cached_tokens) / following.ttft_s
    assert 0 < ask("Another chat").cached_tokens < 10  # which copies its few tokens, and leaves the first chat whole
    again, edited = ask(STORY, "The end", "And then?"), ask(STORY, "The end", "Why?")
    assert again.cached_tokens == again.prompt_tokens - 1
    assert first.prompt_tokens < edited.cached_tokens < edited.prompt_tokens - 5
    assert following.token_ids == again.token_ids == ask(STORY, "The end", "And then?", key=None).token_ids
    assert edited.token_ids == ask(STORY, "The end", "Why?", key=None).token_ids


def test_nothing_is_reused_across_keys_or_in_a_timed_run(engine, llama):
    def cached(kind="chat", **fields):
        request = Request(target=f"{llama}@cpu", prompt=STORY, settings=GREEDY, **fields)
        return list(engine.stream(request, kind=kind))[-1].run.cached_tokens

    assert [cached(), cached(reuse_key="other"), cached(reuse_key=None), cached(reuse_key=None)] == [0] * 4
    assert [cached(kind) for kind in ("bench", "compare", "batch", "load", "bench")] == [0] * 5
    assert cached() == cached(reuse_key="other") > 0


def test_a_seeded_sample_has_the_very_same_logits_whatever_ran_before(llama):
    settings = Settings(temperature=1, seed=5, max_tokens=12, ignore_eos=True)
    request = Request(target=f"{llama}@cpu/bf16", prompt="q#" * 150, raw=True, settings=settings, logprobs=0)
    with Engine() as engine:
        first, second = (list(engine.stream(request))[-1] for _ in range(2))
        among_others = list(engine.stream_batch([request, request.model_copy(update={"prompt": "a"})], kind="api"))
    third = next(event for event in among_others if hasattr(event, "run") and event.index == 0)
    assert (first.run.cached_tokens, second.run.cached_tokens, third.run.batch_size) == (0, 256, 1)
    assert first.choices == second.choices == third.choices


def test_ended_sequences_are_kept_within_bounds(engine, llama, monkeypatch):
    monkeypatch.setattr("tokenpace.engine.decoding.prefix_cache.KEPT_SEQUENCES", 2)

    def cached(key):
        return engine.generate(
            Request(target=f"{llama}@cpu", prompt="Hi", settings=GREEDY, reuse_key=key)
        ).cached_tokens

    assert [bool(cached(key)) for key in "abacab"] == [False, False, True, False, True, False]
