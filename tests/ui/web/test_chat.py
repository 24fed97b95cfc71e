import json
import re
import threading
import time
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support import wait_until
from tests.support.browser import PHONE
from tests.support.documents import pdf
from tests.support.page import PageClient
from tokenpace import Settings
from tokenpace.engine.history.conversations import ChatMessage, ChatSetup, Conversation
from tokenpace.engine.presets import ModelPreset, SamplingPreset, TemplatePreset
from tokenpace.ui.web.tabs.chat.session import ChatSession
from tokenpace.ui.web.widgets.page_tab import chat_link

CALLING = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}{{ m.content }}"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)
HOSTILE = (
    "List<int> <script>alert(1)</script> <img src=x onerror=alert(2)> $5 and $6 ![cat](http://127.0.0.1:9/cat.png) "
    "${alert(3)} {{value}} @children 今天下雨 👩🏽‍🚀🌧️ a != b , isn 't  end"
)


@pytest.fixture
def engine(stage):
    return stage.engine


@pytest.fixture
def script(stage):
    return stage.script


@pytest.fixture
def targets(stage_targets):
    return stage_targets


@pytest.fixture
def visitor(stage):
    visitor = stage.open()
    visitor.new_chat()
    return visitor


def bodies(visitor):
    return visitor.page.locator("#tp-transcript .tp-body")


def save_chat(engine, question, setup):
    messages = [ChatMessage(role="user", content=question), ChatMessage(role="assistant", content="Yes")]
    return engine.conversations.save(Conversation(setup=setup, messages=messages))


def test_text_stays_text_while_it_streams_and_after(visitor, script):
    script.reply = HOSTILE
    _, resume = script.pause_at(len(script.ids()) - 1)
    visitor.send(HOSTILE)
    expect(visitor.live.locator(".tp-body")).to_contain_text("isn 't end")
    assert visitor.live.locator(".tp-body").inner_text().strip() == HOSTILE
    resume.set()
    expect(visitor.replies).to_have_count(1)
    assert [text.strip() for text in visitor.page.locator("#tp-transcript .tp-body").all_inner_texts()] == [HOSTILE] * 2
    assert (
        visitor.inspect(visitor.replies, "Exact prompt").locator("pre").inner_text()
        == f"<s>user: {HOSTILE}\nassistant:"
    )
    visitor.button("Close").click()

    script.reply = "Code:\r\n```python\nprint('<b>')\n```"
    reply = visitor.ask("More")
    for name, copied in (("Copy", script.reply), ("Copy code", "print('<b>')\n")):
        reply.get_by_role("button", name=name, exact=True).click()
        assert visitor.page.evaluate("navigator.clipboard.readText()") == copied

    expect(reply.locator(".tp-code .nb")).to_have_text("print")
    reply.get_by_role("button", name="Plain text").click()
    assert reply.locator(".tp-source").text_content() == script.reply
    expect(reply.locator(".tp-body")).to_be_hidden()

    script.reply = r"Half is $\frac{1}{2}$"
    top, bottom = (digit.bounding_box() for digit in visitor.ask("Half?").locator("math mn").all())
    assert top["y"] + top["height"] <= bottom["y"] + 1, "the fraction is not typeset"

    script.reply = "<think>Let me see</think>Four"
    reply = visitor.ask("Two and two?")
    expect(reply.get_by_text("Four", exact=True)).to_be_visible()
    expect(reply.get_by_text("Let me see", exact=True)).to_be_hidden()
    script.reply = "<think>Still thinking"
    expect(visitor.ask("And?").get_by_text("Still thinking", exact=True)).to_be_visible()


def test_regenerate_continue_edit_and_delete(visitor, script, engine):
    visitor.field("System prompt").fill("Be brief")
    visitor.ask("One")
    visitor.ask("Two")
    script.reply = "Again"
    visitor.button("Regenerate").click()
    expect(visitor.replies.locator(".tp-body")).to_have_text(["Hello world.", "Again"])
    expect(visitor.message).to_be_focused()
    visitor.button("Edit").first.click()
    visitor.field("Edited message").fill("Uno")
    visitor.button("Resend").click()
    expect(bodies(visitor)).to_have_text(["Uno", "Again"])
    expect(visitor.page.get_by_label("Edited message")).to_have_count(0)
    assert engine.history.list()[0].prompt == "<s>system: Be brief\nuser: Uno\nassistant:"

    script.reply = "word " * 40
    _, resume = script.pause_at(10)
    visitor.send("Go on")
    expect(visitor.live).to_contain_text("word")
    with visitor.answer_to("Stop"):
        visitor.page.keyboard.press("Escape")
    resume.set()
    expect(visitor.replies.last).to_contain_text("stopped")
    script.reply = " The end"
    visitor.button("Continue").click()
    expect(bodies(visitor).last).to_have_text(re.compile(r"^word.* The end\s*$"))
    expect(visitor.button("Continue")).to_have_count(0)

    visitor.button("Rename, export or delete").click()
    visitor.button("Delete").click()
    expect(visitor.replies).to_have_count(0)
    assert (engine.conversations.list(), engine.history.count()) == ([], 6)


def test_a_reload_loses_nothing_and_a_second_tab_shows_the_same(visitor, script, engine, visit):
    script.reply = "word " * 20
    _, resume = script.pause_at(10)
    visitor.field("Max tokens").fill("77")
    visitor.message.fill("First")
    visitor.button("Send").dblclick(delay=150)
    expect(visitor.live).to_contain_text(re.compile(r"tokens/s.*10 tokens"))
    visitor.message.fill("A draft")
    expect(visitor.attach(notes_txt=b"Waiting")).to_have_count(1)
    visitor.button("Rename, export or delete").click()
    visitor.field("Name of the chat").fill("Half a na")
    visitor.reload()
    second_tab = visit(visitor.page.url)
    for page in (visitor, second_tab):
        expect(page.live).to_contain_text("10 tokens")
        expect(page.field("Max tokens")).to_have_value("77")
    resume.set()
    for page in (visitor, second_tab):
        expect(page.replies.locator(".tp-body")).to_have_text(script.reply)
    expect(visitor.message).to_have_value("A draft")
    expect(visitor.field("Name of the chat")).to_have_value("Half a na")
    visitor.button("Remove notes.txt").click()
    assert [run.finish_reason for run in engine.history.list()] == ["eos"]

    second_tab.ask("Second")
    visitor.page.evaluate("dispatchEvent(new Event('focus'))")
    expect(visitor.replies).to_have_count(2)
    visitor.button("Delete").click()
    expect(visitor.replies).to_have_count(0)
    second_tab.send("Third")
    expect(second_tab.text("no longer exists")).to_be_visible()
    expect(second_tab.message).to_have_value("Third")
    expect(second_tab.replies).to_have_count(0)
    assert engine.conversations.list() == [], "the deleted chat came back"


def test_a_reply_goes_on_in_a_chat_that_is_left_and_stops_with_its_last_page(
    visitor, script, engine, stage, monkeypatch
):
    leaps, drawn_after = [], []

    def now():
        return time.monotonic() + sum(leaps)

    def leap():
        """Moves the clock on by most of what a reply may go unwatched, and waits for the page to watch again."""
        leaps.append(600)
        wait_until(lambda: drawn_after.count(len(leaps)) > 1)

    def now_while_drawing():
        drawn_after.append(len(leaps))
        return now()

    monkeypatch.setattr("tokenpace.ui.web.tabs.chat.session.UNWATCHED_S", 1000)
    monkeypatch.setattr("tokenpace.ui.web.tabs.chat.session.time", SimpleNamespace(monotonic=now))
    monkeypatch.setattr("tokenpace.ui.web.tabs.chat.tab.time", SimpleNamespace(monotonic=now_while_drawing))
    # These replies would go on for over ten minutes.
    script.reply, script.before_step = [40], lambda position: time.sleep(0.05)
    visitor.field("Max tokens").fill("15000")
    visitor.page.get_by_role("button", name="Write code").click()
    expect(visitor.live).to_contain_text("tokens/s")
    listed = visitor.page.locator("#tp-saved li")
    expect(listed).to_contain_text([re.compile("Write a Python.*writing")])
    visitor.button("New chat").click()
    expect(visitor.text("Ask anything")).to_be_visible()
    PageClient(stage.url).fire("Send", values={"Message": "Nobody watches this", "Max tokens": "15000"})
    (unwatched,) = wait_until(lambda: leap() or engine.history.list())
    assert ("Nobody" in unwatched.prompt, unwatched.finish_reason) == (True, "cancelled")
    listed.get_by_text("Write a Python").click()
    expect(visitor.live).to_contain_text("tokens/s")
    visitor.button("Stop").click()
    expect(visitor.replies).to_contain_text("stopped")


def test_letters_typed_just_after_enter_stay(visitor, engine, monkeypatch):
    send, sending, typed = ChatSession.send, threading.Event(), threading.Event()
    monkeypatch.setattr(ChatSession, "send", lambda *arguments: (sending.set(), typed.wait(60), send(*arguments)))
    visitor.send("First")
    assert sending.wait(60)
    visitor.page.keyboard.type("next one")
    typed.set()
    expect(visitor.replies).to_have_count(1)
    expect(visitor.message).to_have_value("next one")
    assert "user: First\n" in engine.history.list()[0].prompt


def test_each_chat_keeps_its_own_settings(visitor, engine, targets):
    old = save_chat(engine, "Old", ChatSetup(target=str(targets[0]), system="Theirs", tools=[{"name": "clock"}]))
    visitor.field("System prompt").fill("Unsent")
    visitor.page.evaluate(f"location.hash = '#chat/{old.id}'")
    expect(visitor.field("System prompt")).to_have_value("Theirs")
    visitor.field("System prompt").fill("Theirs, changed")
    visitor.button("New chat").click()
    expect(visitor.field("System prompt")).to_have_value("Unsent")
    visitor.ask("New")
    assert engine.history.list()[0].prompt == "<s>system: Unsent\nuser: New\nassistant:", (
        "the old chat's tools came along"
    )
    visitor.page.get_by_role("link", name="Old").click()
    expect(visitor.field("System prompt")).to_have_value("Theirs, changed")

    for target in reversed(targets):
        visitor.page.evaluate("link => { location.hash = link }", chat_link(str(target)))
        expect(visitor.picker()).to_contain_text(target.precision)
        expect(visitor.page).to_have_url(re.compile("#chat$"))


def test_files_are_counted_before_sending_saved_and_removed_in_an_edit(visitor, engine):
    page = visitor.page
    chips = visitor.attach(scan_pdf=pdf(""), report_pdf=pdf("Sales rose", ""), big_txt=b"#" * 17_000)
    expect(chips).to_have_text(
        [re.compile(r"report.pdf\d+ tokens · fits"), re.compile(r"17,0\d\d tokens · does not fit")]
    )
    expect(page.locator("#tp-compose")).to_contain_text(re.compile("1 page with no text.*scan.pdf has no text", re.S))
    visitor.send("Sum up")
    expect(page.locator("#tp-problem")).to_contain_text("16,384")
    expect(visitor.message).to_have_value("Sum up")
    visitor.button("Remove big.txt").click()
    for name, event in (
        ("a.py", "new ClipboardEvent('paste', {clipboardData"),
        ("b.md", "new DragEvent('drop', {dataTransfer"),
    ):
        make = f"const files = new DataTransfer(); files.items.add(new File(['in {name}'], '{name}'))"
        visitor.message.evaluate(f"box => {{ {make}; box.dispatchEvent({event}: files, bubbles: true}})) }}")
        expect(chips.last).to_contain_text(re.compile(f"{name}.*fits"))
    counted = int(re.search(r"(\d+) of 16,384", page.locator("#tp-compose .tp-meter").inner_text())[1])
    visitor.ask("Sum up")
    expect(chips).to_have_count(0)
    (run,) = engine.history.list()
    assert (run.prompt_tokens, "Sales rose" in run.prompt, "in b.md" in run.prompt) == (counted, True, True)

    visitor.button("Edit").click()
    visitor.button("Remove report.pdf").click()
    visitor.button("Resend").click()
    expect(page.locator(".tp-user .tp-attached .tp-file")).to_have_text(["a.py", "b.md"])
    expect(visitor.replies).to_have_count(1)
    (chat,) = engine.conversations.list("b.md")
    assert [file.text for file in engine.conversations.open(chat.id).messages[0].files] == ["in a.py", "in b.md"]

    visitor.ask("#" * 9000)
    visitor.message.fill("%" * 9000)
    expect(page.locator("#tp-compose .tp-meter")).to_contain_text("will be left out, and with them perhaps a.py")
    expect(visitor.ask("%" * 9000)).to_contain_text("left out")


def test_errors_stand_beside_their_cause_and_keep_what_was_typed(visitor, script):
    problem = visitor.page.locator("#tp-problem")
    visitor.ask("First")
    visitor.field("Repetition penalty").fill("0")
    visitor.send("Keep me")
    expect(problem).to_contain_text("Repetition penalty: it should be")
    expect(visitor.page.locator("[data-problem]")).to_contain_text("Repetition penalty")
    expect(visitor.message).to_have_value("Keep me")
    visitor.button("Reset").click()
    visitor.send("#" * 17_000)
    expect(problem).to_contain_text("16,384")
    expect(visitor.message).to_have_value("#" * 17_000)

    visitor.button("Edit").click()
    visitor.field("Edited message").fill("%" * 18_000)
    visitor.button("Resend").click()
    expect(problem).to_contain_text("18,0")
    expect(visitor.field("Edited message")).to_have_value("%" * 18_000)
    visitor.button("Cancel").click()
    expect(visitor.page.locator("#tp-transcript .tp-body")).to_have_text(["First", "Hello world."])

    visitor.page.context.set_offline(True)
    visitor.send("While it is down")
    expect(visitor.text("does not answer")).to_be_visible()
    visitor.page.context.set_offline(False)
    expect(visitor.text("does not answer")).to_be_hidden()
    expect(visitor.message).to_have_value("While it is down")
    visitor.reload()  # Gradio runs no listener after a call has failed


def test_the_inspector_shows_characters_and_its_branch_is_a_saved_chat(visitor, script, engine):
    script.reply = "今天下雨"
    inspector = visitor.inspect(visitor.ask("Weather?"))
    expect(inspector.locator(".tp-tokens")).to_have_text("今天下雨")
    inspector.locator(".tp-token").first.focus()
    for key in ("ArrowRight", "Enter", "Tab", "Enter"):
        visitor.page.keyboard.press(key)
    expect(visitor.page.locator("#tp-saved li")).to_have_text([re.compile("Weather.*branch"), re.compile("Weather")])
    branch, first = engine.history.list()
    second_best = list(engine.inspect(first))[-1].choices[1].alternatives[1].token_id
    assert branch.token_ids[:2] == [first.token_ids[0], second_best]
    visitor.button("Close").click()
    expect(inspector).to_have_count(0)


def test_saved_chats_are_searched_renamed_and_exported(visitor, script, engine, targets):
    setup = ChatSetup(target=str(targets[0]), system="Be brief", settings=Settings(top_k=3))
    for question in ("Rain in Köln?", "Sun"):
        save_chat(engine, question, setup)
    names = visitor.page.locator("#tp-saved b")
    visitor.field("Search chats").fill("KÖLN")
    expect(names).to_have_text(["Rain in Köln?"])
    visitor.button("Rename, export or delete").click()
    visitor.field("Name of the chat").fill("<b>Wet</b>")
    visitor.button("Rename").click()
    expect(names).to_have_text(["<b>Wet</b>"])
    visitor.button("Rename, export or delete").click()
    exported = {}
    for kind in ("Markdown", "JSON"):
        with visitor.page.expect_download() as download:
            visitor.button(f"Export {kind}").click()
        exported[download.value.suggested_filename] = download.value.path().read_text(encoding="utf-8")
    assert exported["b-Wet-b.md"].endswith("## User\n\nRain in Köln?\n\n## Assistant\n\nYes\n")
    assert [turn["content"] for turn in json.loads(exported["b-Wet-b.json"])["messages"]] == [
        "Be brief",
        "Rain in Köln?",
        "Yes",
    ]
    visitor.field("Search chats").fill("")


def test_a_phone_is_filled_by_the_conversation_and_has_room_for_a_finger(visitor, script):
    script.reply = "x" * 200 + "\n```\n" + "y" * 200 + "\n```\n" + "line\n" * 40
    page = visitor.page
    page.set_viewport_size(PHONE)
    expect(visitor.ask("Hi").locator(".tp-figures")).to_be_in_viewport()
    expect(visitor.message).to_be_in_viewport(ratio=1)
    assert page.locator("#tp-log").bounding_box()["height"] > 480
    assert page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]") == [390, 720]
    too_small = "all => all.filter(e => Math.min(e.offsetWidth, e.offsetHeight) < 44).map(e => e.textContent)"
    assert page.locator("#tp-chat button:visible, [role=tab]:visible").evaluate_all(too_small) == []


def test_a_late_turn_sends_the_page_no_more_than_an_early_one(stage):
    client, sizes = PageClient(stage.url), []
    for turn in range(8):
        sent = client.fire("Send", values={"Message": f"Question {turn}: " + "why " * 20})
        client.watch(sent)
        sizes.append(len(sent + (answered := client.fire("tp-live", "ended"))))
        assert "Hello world." in answered
    assert sizes[-1] < 1.1 * sizes[1] < 8000


def test_the_picker_suggests_a_few_ways_and_works_by_keyboard(visitor, engine, targets):
    engine.presets.save("mine", ModelPreset(model=targets[0].model, description="My own"))
    menu, keys = visitor.page.locator(".tp-menu:popover-open"), visitor.page.keyboard
    visitor.picker().press("Enter")
    expect(menu).to_contain_text("mine: My own")
    assert 2 <= menu.locator("section").last.locator("[data-target]:visible").count() <= 4
    for key in ("ArrowDown", "ArrowRight", "ArrowUp", "ArrowDown"):
        keys.press(key)
    expect(menu.locator(":focus")).to_contain_text("PyTorch fp32")
    keys.press("Enter")
    expect(visitor.message).to_be_focused()
    visitor.picker().press("Enter")
    keys.type(f"{targets[0]}\n")
    expect(visitor.message).to_be_focused()
    expect(menu).to_have_count(0)


def test_a_tool_is_called_and_its_typed_result_goes_on_with_the_thoughts(visitor, script, engine):
    engine.presets.save("calling", TemplatePreset(jinja=CALLING))
    script.reply = '<think>Ask it</think><tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    visitor.unfold("Template")
    visitor.field("Chat template").fill("calling")
    visitor.field("Chat template").press("Enter")
    visitor.unfold("Tool calls")
    visitor.field("Tools").fill("weather")
    visitor.send("Rain?")
    expect(visitor.page.locator("#tp-problem")).to_contain_text("Tools: write them as JSON")
    visitor.field("Tools").fill('{"type": "function", "function": {"name": "weather"}}')
    reply = visitor.ask("Rain?")
    expect(reply.locator(".tp-call")).to_have_text('Calls weather{"city": "Oslo"}')
    expect(reply).to_contain_text(re.compile(r"thought for \d+ tokens"))
    script.reply = "No rain"
    visitor.field("Result of weather").fill("Sunny")
    visitor.reload()
    expect(visitor.field("Result of weather")).to_have_value("Sunny")
    visitor.button("Send results").click()
    expect(visitor.replies.last).to_contain_text("No rain")
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    assert engine.history.list()[0].prompt.endswith(f"[weather]Rain?(Ask it){call}Sunny")
    expect(visitor.button("Send results")).to_have_count(0)
    visitor.unfold("Tool calls")


def test_presets_and_sliders_show_what_is_in_force(visitor, script, engine):
    engine.presets.save("pinned", SamplingPreset(seed=2**62 + 1, max_tokens=9, json_schema={"const": "ünï"}))
    visitor.open_tab("History"), visitor.open_tab("Chat")
    preset = visitor.field("Sampling preset")
    expect(visitor.field("Temperature")).to_have_attribute("placeholder", "0")
    visitor.choose("Sampling preset", "pinned")
    expect(visitor.ask("JSON").locator(".tp-body")).to_have_text('"ünï"')
    assert engine.history.list()[0].settings.seed == 2**62 + 1
    visitor.choose("Sampling preset", "focused")
    expect(visitor.field("Top-p")).to_have_value("0.85")
    visitor.page.locator(".tp-field:visible", has_text="Top-k").locator("[type=range]").fill("7")
    expect(preset).to_have_value("(changed)")
    visitor.unfold("Save as a sampling preset")
    visitor.field("Name of the sampling preset").fill("seven")
    visitor.button("Save sampling preset").click()
    expect(preset).to_have_value("seven")
    assert engine.presets.load().settings("seven") == engine.presets.load().settings("focused").replace(top_k=7)

    visitor.unfold("Template")
    visitor.choose("Chat template", "(my own Jinja)")
    visitor.field("Jinja template").fill("Q: {{ messages[-1].content }}")
    visitor.ask("Hi")
    run = engine.history.list()[0]
    assert (run.prompt, run.settings.top_k) == ("Q: Hi", 7)

    visitor.button("New chat").click()
    expect(visitor.replies).to_have_count(0)
    visitor.field("Raw mode").check()
    visitor.ask("Once ")
    visitor.ask("")
    assert engine.history.list()[0].prompt == "<s>Once Hello world."
    visitor.choose("Chat template", "(the model's own)")
