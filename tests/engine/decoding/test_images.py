"""Vision models, held to transformers."""

import pytest

from tests.support.tiny_vision import KINDS, noise, reference, save_vision_model
from tokenpace import Image, Message, Request, Settings

GREEDY = Settings(temperature=0, max_tokens=8)
ONE, OTHER, TALL = Image(noise(1)), Image(noise(2)), Image(noise(3, (40, 90)))
CHAT = (
    Message(role="user", content="What is this?", images=[ONE]),
    Message(role="assistant", content="Some blocks."),
    Message(role="user", content="And these two?", images=[TALL, OTHER]),
)


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return lambda kind: root / kind if (root / kind).exists() else save_vision_model(root / kind, kind)


def ask(engine, target, *messages, **fields):
    return engine.generate(Request(target=target, messages=messages, settings=GREEDY, **fields))


def about(image):
    return Message(role="user", content="What is this?", images=[image])


@pytest.mark.parametrize("device", ["cpu", "openvino"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_with_pictures_gets_the_tokens_of_transformers(shared_engine, vision_model, kind, device):
    model = vision_model(kind)
    for messages in ([Message(role="user", content="No picture here.")], CHAT[:1], CHAT):
        run = ask(shared_engine, f"{model}@{device}/fp32", *messages)
        assert (run.prompt_token_ids, run.token_ids) == reference(model, messages, GREEDY.max_tokens)
    assert run.images == (ONE, TALL, OTHER)
    assert 0 < run.image_s < run.ttft_s
    assert run.runtime.details["paged"] == (kind != "qwen3_5")
