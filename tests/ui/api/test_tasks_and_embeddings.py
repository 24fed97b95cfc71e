"""Saved tasks and sentence encoders, through OpenAI's client."""

import contextlib

import numpy as np
import openai
import pytest

from tests.support.page import serving
from tests.support.tasks import save_classifier
from tokenpace import EmbeddingRequest, Target
from tokenpace.ui.web.site import Site

pytestmark = pytest.mark.slow
ASKED = [{"role": "user", "content": "a plum and a pear"}]


@contextlib.contextmanager
def client_of(site):
    with (
        serving(site, with_page=False) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):
        yield client


def test_a_saved_task_is_a_model_of_the_api(engine):
    with client_of(Site(engine, [])) as client:
        save_classifier(engine)
        assert [model.id for model in client.models.list()] == ["task:sorter"]
        choice = client.chat.completions.create(model="task:sorter", messages=ASKED).choices[0]
        assert choice.message.content == "fruit"
        chunks = [
            each.choices[0] for each in client.chat.completions.create(model="task:sorter", messages=ASKED, stream=True)
        ]
        assert "".join(chunk.delta.content or "" for chunk in chunks) == "fruit"
        assert chunks[-1].confidence == choice.confidence > 0.5
        assert client.responses.create(model="task:sorter", input="an otter").output_text == "animal"
        assert client.completions.create(model="task:sorter", prompt="a drill").choices[0].text == "tool"
        with pytest.raises(openai.NotFoundError):  # a caller's name for a task is never opened as a path
            client.chat.completions.create(model=f"task:{engine.home}/tasks/sorter", messages=ASKED)


def test_a_public_server_has_only_the_tasks_that_were_named(engine):
    save_classifier(engine)
    save_classifier(engine, "unnamed")
    with client_of(Site(engine, [Target("task:sorter")], public=True)) as client:
        assert client.chat.completions.create(model="task:sorter", messages=ASKED).choices[0].message.content == "fruit"
        with pytest.raises(openai.NotFoundError):
            client.chat.completions.create(model="task:unnamed", messages=ASKED)


@pytest.mark.parametrize("public", [False, True])
def test_embeddings_come_as_floats_or_base64_within_the_limits(shared_engine, encoder, public):
    texts = ["apple", "my old hammer"]
    *_, expected = shared_engine.stream_embeddings(EmbeddingRequest(target=str(encoder), texts=texts))
    with client_of(Site(shared_engine, [Target(str(encoder))] if public else [], public=public)) as client:
        for options in ({}, {"encoding_format": "float"}):  # the client asks for base64 by default
            answer = client.embeddings.create(model="encoder", input=texts, **options)
            assert np.array_equal([each.embedding for each in answer.data], expected.vectors)
        assert answer.usage.prompt_tokens == 8
        refused = {
            "16 tokens": {"input": "red " * 20},
            "Send text": {"input": [[1, 2]]},
            "shortened": {"dimensions": 8},
        }
        refused |= {"this server's limit": {"input": ["a" * 500] * 2000}} if public else {}
        for message, fields in refused.items():
            with pytest.raises(openai.BadRequestError, match=message):
                client.embeddings.create(**{"model": "encoder", "input": "apple"} | fields)
