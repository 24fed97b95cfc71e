"""The training loop, on tiny random models and in this process."""

import os
import time

import pytest

from tests.support import tiny
from tokenpace import Request
from tokenpace.engine.tasks import lora
from tokenpace.engine.tasks.method import Example, Method

pytestmark = pytest.mark.slow
ANSWERS = {"fox": "dog", "time": "end", "rain": "cafe", "world": "over"}


@pytest.fixture
def train(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "nice", lambda by: None, raising=False)
    own = tuple(Example(text=text, answer=answer) for text, answer in ANSWERS.items())
    method = Method(name="lora", model=str(llama), examples=own).model_dump(mode="json")

    def train(seconds, report):
        folders = {"base": str(llama), "tokenizer": str(llama), "output": str(tmp_path / "adapter")}
        options = {"template": None, "device": "cpu", "trust_remote_code": False}
        lora.train(report, method, **folders, **options, deadline=time.time() + seconds)

    return train


@pytest.mark.parametrize(("kind", "packs"), [("llama", True), ("gpt2", True), ("lfm2", False)])
def test_packed_samples_have_the_losses_that_they_have_alone(tmp_path, kind, packs):
    import torch

    options = {"layer_types": ["conv", "full_attention"]} if kind == "lfm2" else {}
    model = lora._with_adapter(tiny.save_model(tmp_path / kind, kind, **options), "cpu", False)
    assert lora._can_pack(model) == packs
    batch = [([1, 5, 6, 7], [8, 9]), ([1, 5, 6, 20, 21], [22]), ([1, 5, 6, 7], [30, 31, 32])][: 3 if packs else 1]
    alone = []
    for prompt, answer in batch:
        logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        alone.append(torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none"))
    assert torch.allclose(lora._token_losses(model, batch), torch.cat(alone), atol=1e-3)


def test_the_adapter_is_an_ordinary_one_that_gives_the_answers(train, engine, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "MAX_EPOCHS", 100)
    monkeypatch.setattr(lora, "LEARNING_RATE", 0.01)
    train(600, lambda *shown, **data: None)
    replies = {text: engine.generate(Request(target=f"{tmp_path}/adapter@cpu", prompt=text)).text for text in ANSWERS}
    assert replies == ANSWERS


def test_training_ends_at_its_deadline_and_goes_on_after_a_kill(train, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "_CHECKPOINT_EVERY_S", -1)
    epochs = []

    def report(text, fraction=None, **data):
        epochs.extend([data["epochs"]] if data else [])
        if epochs == [1, 2, 3]:
            epochs.append("killed")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(600, report)
    train(0, report)
    assert epochs == [1, 2, 3, "killed", 3]
    assert (tmp_path / "adapter/adapter_model.safetensors").is_file()
