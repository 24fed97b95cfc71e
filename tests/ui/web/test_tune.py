"""Tuning on the page, from a file to a chat and a program."""

import json

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.page import serving
from tests.support.tasks import labelled, save_classifier
from tokenpace import Target
from tokenpace.engine.measures import memory
from tokenpace.engine.studies.tune import plan
from tokenpace.ui.web.site import Site

pytestmark = pytest.mark.slow


def test_one_button_gives_a_task_that_opens_in_chat_and_answers_a_program(
    stage, roomy_llama, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(memory, "run_child", lambda *arguments: 10**8)
    monkeypatch.setattr(plan, "encoders_for", lambda texts: [])
    monkeypatch.setattr(plan, "DEFAULT_MODEL", f"{roomy_llama}@cpu")
    stage.script.reply = '"tool"'
    (file := tmp_path / "things.jsonl").write_text("".join(json.dumps(row) + "\n" for row in labelled()))
    visitor = stage.open("#evaluate")
    page = visitor.page
    page.get_by_role("radio", name="Can it learn my task?").check()
    visitor.upload(file)
    visitor.field("Name of the task").fill("sorter")
    reached, resume = stage.script.pause_at(1)
    visitor.button("Tune").click()
    assert reached.wait(60)
    page.reload()
    expect(page.locator("#tp-tune-status")).to_contain_text("Best so far: a classifier on word features")
    expect(page.locator("#tp-tune-status")).to_contain_text("a LoRA adapter")
    resume.set()

    expect(page.locator("#tp-tune .tp-verdict")).to_contain_text("Use task:sorter")
    expect(page.get_by_role("img", name="Accuracy if it answers only when sure")).to_be_visible()
    page.locator("#tp-tune summary", has_text="Use it from a program").click()
    exec(page.locator("#tp-tune .tp-actions code").inner_text().replace("your text", "a plum"))
    assert capsys.readouterr().out.startswith("fruit 0.")
    visitor.button("Tune").click()
    expect(page.locator("#tp-tune-problem")).to_contain_text("Replace a task of this name")
    page.get_by_role("link", name="Open in Chat").click()
    visitor.send("an otter")
    expect(page.locator(".tp-message").last).to_contain_text("animal")
    expect(page.locator(".tp-message").last).to_contain_text("% sure")


@pytest.mark.parametrize("public", [False, True])
def test_the_page_starts_with_a_task_as_its_only_target(engine, public):
    save_classifier(engine)
    with serving(Site(engine, [Target("task:sorter")], public=public)) as url:
        assert "task:sorter" in httpx.get(f"{url}/config", timeout=60).text
