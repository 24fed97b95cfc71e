import pytest
from playwright.sync_api import expect

from tests.engine.serving.remote.mock import Mock
from tokenpace import Engine


@pytest.fixture
def engine(home):
    with Mock() as mock, Engine(endpoints={"box": mock.url}) as engine:
        yield engine


def choose_the_endpoint(visitor):
    visitor.choose("Device", "box, remote")
    expect(visitor.page.get_by_label("Model", exact=True).locator("visible=true")).to_have_value("m")
    expect(visitor.text("Runs as a request to box")).to_be_visible()


def test_an_endpoint_is_a_device_in_chat_and_batch(url, visit):
    visitor = visit(url)
    choose_the_endpoint(visitor)
    visitor.choose("Model", "<b>")
    reply = visitor.ask("Hi")
    expect(reply).to_contain_text("Hello world")
    expect(reply).to_contain_text("<b>@box")
    expect(visitor.button("Inspect tokens")).to_have_count(0)

    visitor.open_tab("Batch")
    choose_the_endpoint(visitor)
    visitor.field("Concurrency").fill("1, 4")
    visitor.button("Run batch").click()
    expect(visitor.text("Finished: 10 of 10")).to_be_visible()
    expect(visitor.page.locator("#tp-batch-curve .textpoint")).to_have_text(["1 at once", "4 at once"])
