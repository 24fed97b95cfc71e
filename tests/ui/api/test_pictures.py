import openai
import pytest

from tests.support.pictures import data_url, square
from tokenpace import Engine, Image, Request, Settings

pytestmark = pytest.mark.slow

RED = data_url(square())


@pytest.fixture
def url(serve, vision_model):
    return serve(f"{vision_model()}@cpu")


def chat(client, picture):
    content = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": picture, "detail": "low"}}]
    messages = [{"role": "user", "content": content}]
    return client.chat.completions.create(model="idefics3", messages=messages, temperature=0, max_tokens=4)


def test_each_protocol_and_a_remote_target_carry_a_picture(client, claude, engine, url, tmp_path):
    text = chat(client, RED).choices[0].message.content
    content = [{"type": "input_image", "image_url": RED}, {"type": "input_text", "text": "Hi"}]
    asked = {"input": [{"role": "user", "content": content}], "temperature": 0, "max_output_tokens": 4}
    assert client.responses.create(model="idefics3", **asked).output_text == text
    source = {"type": "base64", "media_type": "image/png", "data": RED.partition(",")[2]}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "Hi"}]}]
    reply = claude.messages.create(model="idefics3", messages=messages, max_tokens=4, extra_body={"temperature": 0})
    assert reply.content[0].text == text
    with Engine(tmp_path / "other", endpoints={"far": f"{url}/v1"}) as other:
        settings = Settings(temperature=0, max_tokens=4)
        run = other.generate(Request(target="idefics3@far", prompt="Hi", images=[RED], settings=settings))
        assert (run.text, list(other.repeat(run))[-1].run.text, "base64" in run.prompt) == (text, text, False)
    assert [run.images for run in engine.history.list()] == [(Image(RED),)] * 5


def test_only_the_picture_itself_is_taken(client, url, tmp_path):
    (tmp_path / "mine.png").write_bytes(square())
    for picture in (f"{url}/health", str(tmp_path / "mine.png"), (tmp_path / "mine.png").as_uri()):
        with pytest.raises(openai.BadRequestError, match="fetches no URL"):
            chat(client, picture)
    with pytest.raises(openai.BadRequestError, match="no picture"):
        chat(client, data_url(b"text"))
