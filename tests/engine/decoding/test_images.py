"""Vision models, held to transformers."""

import json
import math

import PIL.Image
import PIL.ImageDraw
import pytest

from tests.support.timing import no_memory_child
from tests.support.tiny_vision import KINDS, noise, reference
from tokenpace import EvalRequest, Finished, Image, InputError, Message, QualityRequest, Request, Settings
from tokenpace.ui.cli.main import main

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = Settings(temperature=0, max_tokens=8)
ONE, OTHER, TALL = Image(noise(1)), Image(noise(2)), Image(noise(3, (40, 90)))
CHAT = (
    Message(role="user", content="What is this?", images=[ONE]),
    Message(role="assistant", content="Some blocks."),
    Message(role="user", content="And these two?", images=[TALL, OTHER]),
)


def ask(engine, target, *messages, **fields):
    return engine.generate(Request(target=target, messages=messages, settings=GREEDY, **fields))


def about(image):
    return Message(role="user", content="What is this?", images=[image])


@pytest.mark.parametrize("device", ["cpu", "openvino"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_chat_with_pictures_gets_the_tokens_of_transformers(engine, vision_model, kind, device):
    model = vision_model(kind)
    for messages in ([Message(role="user", content="No picture here.")], CHAT[:1], CHAT):
        run = ask(engine, f"{model}@{device}/fp32", *messages)
        assert (run.prompt_token_ids, run.token_ids) == reference(model, messages, GREEDY.max_tokens)
    assert run.images == (ONE, TALL, OTHER)
    assert 0 < run.image_s < run.ttft_s
    assert run.runtime.details["paged"] == (kind != "qwen3_5")


@pytest.mark.slow
def test_smolvlm_gives_the_tokens_of_transformers(engine):
    picture = PIL.Image.new("RGB", (400, 90), "white")  # so flat that it makes few tiles
    PIL.ImageDraw.Draw(picture).ellipse((160, 5, 240, 85), "red")
    asked = Message(role="user", content="What colour is the circle?", images=[Image(picture)])
    run = ask(engine, f"{SMOLVLM}@cpu/fp32", asked)
    assert (run.prompt_token_ids, run.token_ids) == reference(SMOLVLM, [asked], GREEDY.max_tokens)
    assert "red" in run.text.lower()


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_vl"])
def test_the_prefix_cache_tells_two_pictures_apart(engine, vision_model, kind):
    target = f"{vision_model(kind)}@cpu/fp32"
    first, other, again = (ask(engine, target, about(image)) for image in (ONE, OTHER, OTHER))
    assert first.prompt_token_ids == other.prompt_token_ids
    assert first.token_ids != other.token_ids == again.token_ids
    assert other.token_ids == ask(engine, target, about(OTHER), reuse_key=None).token_ids
    assert other.cached_tokens < 12 < again.cached_tokens == again.prompt_tokens - 1


def test_replies_that_share_steps_keep_their_own_pictures(engine, vision_model):
    target = f"{vision_model('qwen3_vl')}@cpu/fp32"
    requests = [Request(target=target, messages=[about(image)], settings=GREEDY) for image in (ONE, OTHER, TALL)]
    together = sorted((e for e in engine.stream_batch(requests) if isinstance(e, Finished)), key=lambda e: e.index)
    together = [event.run for event in together]
    alone = [engine.generate(request.model_copy(update={"reuse_key": None})) for request in requests]
    assert [run.token_ids for run in together] == [run.token_ids for run in alone]
    assert together[0].batch_size > 1


def test_a_stored_run_is_repeated_with_its_picture(engine, vision_model):
    run = ask(engine, f"{vision_model()}@cpu/fp32", about(ONE))
    (stored,) = engine.history.list()
    assert stored.images == (ONE,)
    assert list(engine.repeat(stored))[-1].run.token_ids == run.token_ids
    choices = list(engine.inspect(stored))[-1].choices
    assert [choice.alternatives[0].token_id for choice in choices] == run.token_ids


def test_a_text_model_refuses_a_picture_before_it_is_loaded(engine, llama):
    with pytest.raises(InputError, match="cannot see pictures"):
        ask(engine, f"{llama}@openvino", about(ONE))
    assert (engine.models.loaded(), engine.models.stored()) == ([], [])


@pytest.mark.slow
def test_an_evaluations_cases_have_pictures(engine, vision_model, tmp_path, monkeypatch):
    no_memory_child(monkeypatch)
    (folder := tmp_path / "cases").mkdir()
    target = f"{vision_model()}@cpu/fp32"
    (folder / "one.png").write_bytes(ONE.data)
    rows = [{"image": "one.png"}, {"image": OTHER.data_url()}]
    (folder / "cases.jsonl").write_text("\n".join(json.dumps({"prompt": "What is this?", **row}) for row in rows))
    report = engine.evaluate(EvalRequest(targets=target, file=folder / "cases.jsonl", settings=GREEDY))
    expected = [ask(engine, target, about(image), reuse_key=None).text for image in (ONE, OTHER)]
    assert [case.reply for case in report.rows[0].cases] == expected


def test_quality_is_measured_with_the_picture(engine, vision_model, monkeypatch):
    no_memory_child(monkeypatch)
    report = engine.quality(
        QualityRequest(target=f"{vision_model()}@cpu/bf16", conversation=[about(ONE)], max_tokens=8)
    )
    choices = list(engine.inspect(engine.history.list(1)[0]))[-1].choices
    expected = math.prod(choice.token.probability for choice in choices) ** (-1 / len(choices))
    assert report.reference_perplexity == pytest.approx(expected, rel=1e-3)


def test_the_command_takes_a_file(engine, vision_model, tmp_path, capsys):
    (tmp_path / "one.png").write_bytes(ONE.data)
    target = f"{vision_model()}@cpu/fp32"
    with pytest.raises(SystemExit, match="0"):
        main(
            ["generate", "What is this?", "-m", target, "--temperature", "0", "--max-tokens", "8", "--image", "one.png"]
        )
    printed = capsys.readouterr()
    assert printed.out.strip() == ask(engine, target, about(ONE)).text.strip()
    assert "on 1 picture" in printed.err
