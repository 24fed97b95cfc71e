import pytest
from playwright.sync_api import expect

from tests.engine.serving.remote.mock import Mock
from tokenpace import Engine


@pytest.fixture
def engine(home):
    with Mock() as mock, Engine(endpoints={"box": mock.url}) as engine:
        yield engine


def test_an_endpoints_models_are_offered_in_chat_and_batch(url, visit):
    visitor = visit(url)
    visitor.picker().click()
    visitor.page.locator(".tp-menu:popover-open").get_by_text("<b> · box").click()
    expect(visitor.text("Runs on box")).to_be_visible()
    reply = visitor.ask("Hi")
    expect(reply).to_contain_text("Hello world")
    expect(reply).to_contain_text("<b> · box")
    expect(reply.get_by_text("Inspect tokens")).to_have_count(0)

    visitor.open_tab("Batch")
    expect(visitor.text("of memory")).to_be_visible()
    visitor.pick("Model", "m@box")
    visitor.unfold("Options")
    visitor.field("Requests at once").fill("1, 4")
    visitor.field("Sample from no prompt").check()
    visitor.button("Run batch").click()
    expect(visitor.text("Finished: 10 of 10")).to_be_visible()
    expect(visitor.page.locator("#tp-batch .tp-point-label")).to_have_text(["1 at once", "4 at once"])
