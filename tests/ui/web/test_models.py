import re
import threading

import pytest
from playwright.sync_api import expect

from tests.support import tiny
from tests.support.hub import Hub
from tests.support.scripted import Script, use_backend
from tokenpace import Target
from tokenpace.engine.backends.llamacpp.provider import LlamaCppProvider
from tokenpace.engine.serving.remote import endpoints
from tokenpace.ui.web.tabs.models import view


@pytest.fixture
def engine(stage):
    return stage.engine


@pytest.fixture
def visitor(stage):
    return stage.open("#models")


@pytest.fixture
def hub(monkeypatch):
    hub = Hub()
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    yield hub
    hub.stop()


def test_good_models_are_judged_with_no_hub_and_a_search_says_why_it_fails(visitor, hub, llama):
    hub.models = {"org/<b>tiny": llama, "org/other": llama}
    first = visitor.page.locator("#tp-good-models tbody tr").first
    expect(first).to_contain_text(re.compile(r"SmolLM2-135M.*135M parameters.*Yes.* to .*tokens/s\s*estimate"))
    assert hub.requests == []

    visitor.field("Search for a model").fill("tiny")
    visitor.button("Search").click()
    hits = visitor.page.locator("#tp-model-search tbody tr")
    expect(hits).to_contain_text(["<b>tiny"])
    visitor.page.reload()
    expect(hits).to_have_count(1)
    hub.stop()
    visitor.button("Search").click()
    expect(visitor.text("The Hub cannot be searched")).to_be_visible()
    expect(first).to_be_visible()


def test_a_load_goes_on_through_a_reload_and_the_status_stays_true(visitor, engine, llama, monkeypatch):
    go_on = threading.Event()
    use_backend(monkeypatch, lambda files: go_on.wait(60) and Script(tiny.byte_level_bpe()))
    status, inventory = visitor.page.locator("#tp-model-status"), visitor.page.locator("#tp-inventory")
    visitor.field("Search for a model").fill(str(llama))
    visitor.button("Search").click()
    way = visitor.page.locator("#tp-model-details tr", has_text="PyTorch fp32")
    way.get_by_role("button", name="Load").click()
    expect(status).to_contain_text("Loading")
    visitor.page.set_viewport_size({"width": 1366, "height": 400})
    for scrolled in (0, 9999):
        visitor.page.evaluate(f"scrollTo(0, {scrolled})")
        expect(visitor.button("Cancel")).to_be_in_viewport(ratio=1)
    visitor.page.reload()
    visitor.button("Cancel").click()
    expect(status).to_contain_text("Cancelled: llama · PyTorch fp32 is not loaded.")
    go_on.set()
    way.get_by_role("button", name="Load").click()
    expect(status).to_contain_text("llama · PyTorch fp32 is loaded.")
    expect(way).to_contain_text("loaded")

    expect(way.get_by_role("button", name="Load")).to_have_count(0)
    visitor.text("Chat with it").click()
    expect(visitor.picker()).to_have_text(re.compile(r"Model:\s*llama · PyTorch fp32"))
    visitor.open_tab("Models")
    visitor.button("Unload").click()
    expect(status).to_contain_text("llama · PyTorch fp32 was unloaded.")
    expect(inventory).to_contain_text("Nothing is loaded")
    assert engine.models.loaded() == []

    visitor.unfold("Save as a model preset")
    visitor.field("Name of the model preset").fill("mine")
    visitor.button("Save model preset").click()
    expect(visitor.text("Saved in")).to_be_visible()
    assert engine.presets.load().model("mine").model == str(llama)


@pytest.mark.cold_exporter
def test_a_cancelled_conversion_stores_nothing(visitor, engine, llama):
    visitor.field("Search for a model").fill(str(llama))
    visitor.button("Search").click()
    visitor.page.locator("#tp-model-details tr", has_text="OpenVINO fp16").get_by_text("Store only").click()
    expect(visitor.text("Converting")).to_be_visible()
    visitor.button("Cancel").click()
    expect(visitor.text("Cancelled: llama · OpenVINO fp16 is not ready.")).to_be_visible()
    assert engine.models.stored() == []


def test_another_programs_models_are_found_and_can_be_chatted_with(visitor, stage, monkeypatch):
    for name in list(endpoints.KNOWN_SERVERS):  # in place, so that no real port is asked
        monkeypatch.delitem(endpoints.KNOWN_SERVERS, name)
    visitor.button("Look for Ollama and LM Studio").click()
    expect(visitor.text("Neither answers")).to_be_visible()
    monkeypatch.setitem(endpoints.KNOWN_SERVERS, "ollama", ("Ollama", f"{stage.url}/v1"))
    visitor.button("Look for Ollama and LM Studio").click()
    visitor.page.locator("#tp-servers").get_by_role("link", name="Chat").first.click()
    expect(visitor.picker()).to_contain_text("ollama")
    expect(visitor.ask("Hi")).to_contain_text(re.compile("Hello world.*ollama", re.S))


def test_a_missing_runtime_is_installed_from_the_page(visitor, monkeypatch):
    def install(provider, job):
        monkeypatch.setattr(LlamaCppProvider, "installation", lambda provider: None)

    monkeypatch.setattr(LlamaCppProvider, "install", install)
    visitor.button("Install llama.cpp").click()
    expect(visitor.text("llama.cpp is installed.")).to_be_visible()
    expect(visitor.button("Install llama.cpp")).to_have_count(0)


def test_a_loaded_model_is_offered_for_a_chat_and_not_to_load(engine):
    (first, *_) = found = engine.guide.recommended()
    row = view.outlooks("Good", found[:1], {first.model}, {first.model: Target(first.model, "cpu", "fp32")})
    assert (">Chat<" in row, ">Load<" in row) == (True, False)
