import shutil

import pytest
import torch
import transformers

from tests.support import tiny
from tokenpace import InputError, ModelError, Request, Settings
from tokenpace.engine.text.detokenizer import token_text


def ask(target, **settings):
    return Request(target=target, prompt="Hello", settings=Settings(max_tokens=12, **settings))


def test_probabilities_and_alternatives_are_the_models_own(engine, llama):
    run = engine.generate(ask(f"{llama}@cpu", temperature=2, repetition_penalty=1.5, seed=1))
    choices = list(engine.inspect(run))[-1].choices
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    expected = (
        model(torch.tensor([run.prompt_token_ids + run.token_ids])).logits[0, run.prompt_tokens - 1 : -1].softmax(-1)
    )
    assert [choice.token.token_id for choice in choices] == run.token_ids
    for choice, row in zip(choices, expected, strict=True):
        assert choice.token.probability == pytest.approx(row[choice.token.token_id].item(), rel=1e-3)
        assert [option.token_id for option in choice.alternatives] == row.topk(10).indices.tolist()
    assert engine.history.count() == 1


def test_a_branch_keeps_the_start_and_goes_on_from_the_alternative(shared_engine, llama):
    run = shared_engine.generate(ask(f"{llama}@openvino/int8", ignore_eos=True))
    choices = list(shared_engine.inspect(run))[-1].choices
    assert all(choice.token == choice.alternatives[0] for choice in choices)
    other = choices[4].alternatives[1]
    finished = list(shared_engine.branch(run, 4, other.token_id))[-1]
    branch = finished.run
    assert branch.token_ids[:5] == [*run.token_ids[:4], other.token_id]
    assert (branch.forced_tokens, branch.completion_tokens, branch.prompt) == (5, 12, run.prompt)
    assert finished.choices[:5] == (*choices[:4], type(choices[4])(other, choices[4].alternatives))
    assert finished.choices == list(shared_engine.inspect(branch))[-1].choices
    assert list(shared_engine.branch(run, 4, run.token_ids[4]))[-1].run.token_ids == run.token_ids


def test_an_ordinary_run_computes_no_probabilities(engine, llama, monkeypatch):
    monkeypatch.setattr("tokenpace.engine.decoding.scoring.log_probabilities", None)
    finished = list(engine.stream(ask(f"{llama}@cpu")))[-1]
    assert (finished.run.error, finished.choices) == (None, ())


def test_bad_branches_and_changed_models_are_refused(engine, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    run = engine.generate(ask(f"{folder}@cpu"))
    for position, token in ((12, 5), (-1, 5), (0, -1), (0, 10**6)):
        with pytest.raises(InputError):
            list(engine.branch(run, position, token))
    engine.models.unload()
    tiny.save_model(folder, seed=1)
    with pytest.raises(InputError, match="has changed"):
        list(engine.inspect(run))


def test_a_token_is_shown_with_its_space_and_its_bytes():
    for backend in (tiny.byte_level_bpe(), tiny.sentencepiece_with_byte_fallback()):
        shown = "".join(token_text(tiny.wrap(backend), token) for token in backend.encode("the end\n\u0416").ids)
        assert shown.replace("<s> ", "<s>") == "<s>the end\n\\xd0\\x96"


def test_a_failure_while_replaying_is_explained(engine, script, llama):
    run = engine.generate(ask(f"{llama}@cpu"))
    script.before_step = lambda position: 1 / 0
    with pytest.raises(ModelError, match="ZeroDivisionError"):
        list(engine.inspect(run))
