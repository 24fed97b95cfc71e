import pytest
from playwright.sync_api import expect

from tests.support.pictures import square
from tokenpace import Target


@pytest.fixture
def targets(vision_model):
    return [Target(str(vision_model()), "cpu", precision) for precision in ("fp32", "bf16")]


def test_a_picture_is_sent_kept_removed_given_back_and_compared(url, visit, engine, llama):
    visitor = visit(url)
    page = visitor.page
    expect(waiting := visitor.attach(a_png=square("red"), b_png=square("blue"))).to_have_count(2)
    meter = page.locator("#tp-compose .tp-meter")
    expect(meter).to_contain_text("on top of that the tokens of 2 pictures")
    visitor.button("Remove picture 1").click()
    expect(meter).to_contain_text("on top of that the tokens of 1 picture")
    expect(visitor.ask("What is it?")).to_contain_text("on 1 picture")
    expect(waiting).to_have_count(0)
    visitor.attach(c_png=square())
    expect(meter).to_contain_text("the tokens of 2 pictures")  # one of them is in the chat
    visitor.button("Remove picture 1").click()
    (chat,) = engine.conversations.list()
    assert engine.conversations.open(chat.id).messages[0].images[0].pil().getpixel((0, 0)) == (0, 0, 255)
    visitor.button("Edit").click()
    visitor.button("Remove Picture 1").click()
    visitor.button("Resend").click()
    expect(page.locator(".tp-user img")).to_have_count(0)
    expect(visitor.replies).to_have_count(1)

    visitor.pick("Model", f"{llama}@cpu")
    expect(visitor.attach(a_png=square())).to_have_count(1)
    visitor.send("And this?")
    expect(visitor.text("cannot see pictures")).to_be_visible()
    expect(waiting).to_have_count(1)
    expect(visitor.message).to_have_value("And this?")
    assert len(engine.conversations.open(chat.id).messages) == 2

    visitor.open_tab("Compare")
    expect(page.locator("#tp-setup-B .tp-face .tp-note")).to_be_visible()
    expect(visitor.attach(a_png=square())).to_have_count(1)
    visitor.button("Compare").click()
    expect(page.locator("#tp-compared .tp-assistant")).to_have_count(2, timeout=120_000)
    expect(page.locator("#tp-compared .tp-attached img")).to_have_count(1)
    assert [len(run.images) for run in engine.history.list(kind="compare")] == [1, 1]
