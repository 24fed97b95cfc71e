import pytest
from playwright.sync_api import expect

from tests.support.pictures import square
from tokenpace import Target


@pytest.fixture
def targets(vision_model):
    return [Target(str(vision_model()), "cpu", precision) for precision in ("fp32", "bf16")]


def attach(visitor, *contents):
    files = [{"name": f"{n}.png", "mimeType": "image/png", "buffer": data} for n, data in enumerate(contents)]
    visitor.page.locator(".tp-attachments:visible input").set_input_files(files)
    return visitor.page.locator(".tp-attached:visible img")


def test_a_picture_is_sent_and_stays_with_its_chat(url, visit, engine):
    visitor = visit(url)
    expect(waiting := attach(visitor, square("red"), square("blue"))).to_have_count(2)
    visitor.button("Remove picture 1").click()
    expect(visitor.ask("What is it?")).to_contain_text("on 1 picture")
    expect(waiting).to_have_count(0)
    visitor.reload()
    expect(visitor.page.locator(".tp-user img")).to_have_count(1)
    (run,) = engine.history.list()
    assert run.images[0].pil().getpixel((0, 0)) == (0, 0, 255)


def test_a_refused_picture_comes_back_with_its_message(url, visit, llama, engine):
    visitor = visit(url)
    visitor.pick("Model", f"{llama}@cpu")
    expect(waiting := attach(visitor, square())).to_have_count(1)
    visitor.send("What is it?")
    expect(visitor.text("cannot see pictures")).to_be_visible()
    expect(waiting).to_have_count(1)
    expect(visitor.message).to_have_value("What is it?")
    assert engine.conversations.list() == []


def test_every_column_sees_it(url, visit, engine):
    visitor = visit(f"{url}/#compare")
    expect(visitor.page.locator("#tp-setup-B .tp-face .tp-note")).to_be_visible()
    expect(attach(visitor, square())).to_have_count(1)
    visitor.button("Compare").click()
    expect(visitor.page.locator("#tp-compared .tp-assistant")).to_have_count(2, timeout=120_000)
    visitor.reload()
    expect(visitor.page.locator("#tp-compared .tp-pictures img")).to_have_count(1)
    assert [len(run.images) for run in engine.history.list()] == [1, 1]
