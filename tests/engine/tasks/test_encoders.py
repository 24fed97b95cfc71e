"""Sentence encoders on OpenVINO, held against transformers."""

import numpy as np
import pytest

from tests.support.tasks import save_encoder
from tokenpace import ContextLengthError, InputError, Request
from tokenpace.engine.backends.openvino.encoder import read_encoder_config
from tokenpace.engine.core.stream import Job
from tokenpace.engine.tasks.encoders import EmbeddingRequest

pytestmark = pytest.mark.slow


def embed(engine, encoder, texts, **fields):
    return np.array(
        list(engine.stream_embeddings(EmbeddingRequest(target=str(encoder), texts=texts, **fields)))[-1].vectors
    )


def test_the_vectors_are_the_normalised_means_of_the_models_states(shared_engine, encoder):
    import torch
    import transformers

    texts = ["apple", "my old red hammer", "query: the otter"]
    inputs = transformers.AutoTokenizer.from_pretrained(encoder)(texts, padding=True, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(encoder)(**inputs).last_hidden_state.detach()
    expected = torch.nn.functional.normalize((states * inputs["attention_mask"][..., None]).sum(1))
    assert np.allclose(embed(shared_engine, encoder, texts), expected, atol=1e-5)
    assert np.allclose(embed(shared_engine, encoder, "the otter", prompt_name="query"), expected[2:], atol=1e-5)


def test_an_overlong_text_is_refused_for_embeddings_and_read_whole_for_a_classifier(shared_engine, encoder):
    assert embed(shared_engine, encoder, "red " * 14).shape == (1, 64)
    with pytest.raises(ContextLengthError, match="Text 2 is longer than the 16 tokens"):
        embed(shared_engine, encoder, ["apple", "red " * 15])
    windows = shared_engine.router.tasks.encoders.open(Job(), str(encoder)).windows("red " * 30)
    assert list(map(len, windows)) == [16, 16, 4]


def test_an_encoder_writes_no_text_and_a_language_model_gives_no_vectors(shared_engine, encoder, llama):
    with pytest.raises(InputError, match="is a sentence encoder"):
        shared_engine.generate(Request(target=str(encoder), prompt="apple"))
    with pytest.raises(InputError, match="is not a sentence encoder"):
        embed(shared_engine, llama, "apple")


def test_pooling_comes_from_the_models_files_and_an_unknown_layer_is_refused(tmp_path):
    config = read_encoder_config("one", save_encoder(tmp_path / "one", "cls_token", layers=("Transformer", "Pooling")))
    assert (config.pooling, config.normalise) == ("cls", False)
    with pytest.raises(InputError, match="Dense layer"):
        read_encoder_config("other", save_encoder(tmp_path / "other", layers=("Transformer", "Pooling", "Dense")))
