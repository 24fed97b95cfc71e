import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support.timing import steady_machine
from tokenpace import EvalRequest
from tokenpace.engine.decoding import choice as ranking

pytestmark = pytest.mark.slow
FEW = ["odd", "even", "even more", "neither of the two, " * 12 + "or both"]
MANY = [" ".join(words) for size in (1, 2, 3) for words in itertools.product(["a", "the", "is"], repeat=size)]
OPENS_A_THOUGHT = "{% for m in messages %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}<think>\n{% endif %}"


@pytest.fixture(autouse=True)
def steady(monkeypatch):
    steady_machine(monkeypatch)


def ranked(engine, llama, choices, **fields):
    cases = [{"text": text, "label": choices[0]} for text in ("One", "Two and more")]
    request = EvalRequest(targets=f"{llama}@cpu", cases=cases, check="choice", choices=choices, **fields)
    return engine.evaluate(request).rows[0].cases


def reference(llama, prompt, choices, space=""):
    """Returns each answer's log-likelihood with its end, as transformers computes it."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), PreTrainedTokenizerFast.from_pretrained(llama)

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    marks = ("\n", "\n\n", ".", ".\n", ".\n\n")
    ends = {tokenizer.eos_token_id, *(encode(f"yes{mark}")[len(encode("yes"))] for mark in marks)}
    start, totals = len(encode(prompt)), {}
    for choice in choices:
        ids = torch.tensor(encode(prompt + space + choice))
        each = model(ids[None]).logits[0].log_softmax(-1)
        totals[choice] = (each[:-1].gather(1, ids[1:, None])[start - 1 :].sum() + each[-1, [*ends]].logsumexp(0)).item()
    return totals


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "<s>user: {}\nassistant:"),
        ({"raw": True}, "<s>{}"),
        ({"template": OPENS_A_THOUGHT}, "{}<think>\n\n</think>\n\n"),
        ({"template": OPENS_A_THOUGHT, "settings": {"think": False}}, "{}<think>\n\n</think>\n\n"),
    ],
    ids=["chat", "raw", "open thought", "no thinking"],
)
def test_a_few_answers_are_scored_to_their_ends(engine, llama, fields, prompt):
    for case in ranked(engine, llama, FEW, **fields):
        expected = reference(llama, prompt.format(case.prompt), FEW, " " * ("raw" in fields))
        assert case.log_likelihoods == pytest.approx(expected, abs=2e-2)


@pytest.mark.parametrize("rewinds", [True, False])
def test_dropping_answers_keeps_the_winner(engine, llama, monkeypatch, rewinds):
    monkeypatch.setattr("tokenpace.engine.backends.paged.PagedBackend.rewinds", rewinds)
    for case in ranked(engine, llama, MANY):
        expected = reference(llama, f"<s>user: {case.prompt}\nassistant:", MANY)
        assert case.reply == max(expected, key=expected.get)
        assert case.log_likelihoods[case.reply] == pytest.approx(expected[case.reply], abs=1e-2)
        gaps = [case.log_likelihoods[choice] - expected[choice] for choice in MANY]
        assert min(gaps) > -1e-2, "a dropped answer's figure is not an upper bound"
        assert max(gaps) > 1, "no answer was dropped"


@pytest.mark.parametrize(("first", "leader"), [(-9.0, (2, 3)), (-0.1, (1, 3, 3, 3, 3, 3))], ids=["unsure", "sure"])
def test_the_answer_that_is_read_whole_first_is_a_short_one_unless_the_model_is_sure(first, leader):
    """If the first score to beat is a poor one, most of the other answers have to be read too."""
    long = ranking._ScoredAnswer((1, 3, 3, 3, 3, 3), True, 1, first)
    short = ranking._ScoredAnswer((2, 3), True, 1, -10.0)
    assert max((long, short), key=lambda each: each.promise).tokens == leader
