import json
import re
import time

from playwright.sync_api import expect

from tests.support import wait_until
from tokenpace import Settings
from tokenpace.engine.history.conversations import ChatMessage, ChatSetup, Conversation
from tokenpace.engine.presets import ModelPreset, SamplingPreset, TemplatePreset

CALLING = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}{{ m.content }}"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}</tool_call>{% endfor %}{% endfor %}"
)
HOSTILE = (
    "List<int> <script>alert(1)</script> <img src=x onerror=alert(2)> $5 and $6 ![cat](http://127.0.0.1:9/cat.png) "
    "${alert(3)} {{value}} @children 今天下雨 👩🏽‍🚀🌧️ a != b , isn 't  end"
)


def test_text_stays_text_while_it_streams_and_after(script, url, visit):
    script.reply = HOSTILE
    _, resume = script.pause_at(len(script.ids()) - 1)
    visitor = visit(url)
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

    script.reply = "<think>Let me see</think>Four"
    reply = visitor.ask("Two and two?")
    expect(reply.get_by_text("Four", exact=True)).to_be_visible()
    expect(reply.get_by_text("Let me see", exact=True)).to_be_hidden()
    script.reply = "<think>Still thinking"
    expect(visitor.ask("And?").get_by_text("Still thinking", exact=True)).to_be_visible()


def test_regenerate_edit_reopen_and_delete(script, url, visit, engine):
    visitor = visit(url)
    visitor.field("System prompt").fill("Be brief")
    visitor.ask("One")
    visitor.ask("Two")
    script.reply = "Again"
    visitor.button("Regenerate").click()
    expect(visitor.replies.locator(".tp-body")).to_have_text(["Hello world.", "Again"])
    visitor.button("Edit").first.click()
    visitor.field("Edited message").fill("Uno")
    visitor.button("Resend").click()
    expect(visitor.page.locator("#tp-transcript .tp-body")).to_have_text(["Uno", "Again"])
    assert engine.history.list()[0].prompt == "<s>system: Be brief\nuser: Uno\nassistant:"

    later = visit(url)
    later.page.get_by_role("link", name="Uno").click()
    expect(later.replies).to_contain_text("tokens/s")
    later.ask("Dos")
    assert engine.history.list()[0].prompt == "<s>system: Be brief\nuser: Uno\nassistant: Again\nuser: Dos\nassistant:"
    later.button("Rename, export or delete").click()
    later.button("Delete").click()
    expect(later.replies).to_have_count(0)
    assert (engine.conversations.list(), engine.history.count()) == ([], 5)


def test_a_reload_loses_nothing_and_a_second_tab_shows_the_same(script, url, visit, engine):
    script.reply = "word " * 20
    _, resume = script.pause_at(10)
    visitor = visit(url)
    visitor.field("Max tokens").fill("77")
    visitor.message.fill("First")
    visitor.button("Send").dblclick(delay=150)
    expect(visitor.live).to_contain_text(re.compile(r"tokens/s.*10 tokens"))
    visitor.message.fill("A draft")
    waiting = visit(url)
    waiting.field("Max tokens").fill("3")
    waiting.send("Not begun")
    expect(waiting.button("Stop")).to_be_visible()
    for page in (visitor, waiting):
        page.reload()
    second_tab = visit(visitor.page.url)
    for page in (visitor, second_tab):
        expect(page.live).to_contain_text("10 tokens")
        expect(page.field("Max tokens")).to_have_value("77")
    expect(waiting.page.locator(".tp-user")).to_contain_text("Not begun")
    resume.set()
    for page in (visitor, second_tab):
        expect(page.replies.locator(".tp-body")).to_have_text(script.reply)
    expect(waiting.replies).to_contain_text("length limit")
    expect(visitor.message).to_have_value("A draft")
    assert sorted(run.finish_reason for run in engine.history.list()) == ["eos", "length"]

    visitor.open_tab("History")
    visitor.reload()
    expect(visitor.page.get_by_role("tab", name="History")).to_have_attribute("aria-selected", "true")
    expect(visitor.replies).to_have_count(1)  # hidden, but there: a reply under way would be watched
    visitor.open_tab("Chat")
    expect(visitor.replies).to_be_visible()


def test_errors_stand_beside_their_cause_and_keep_what_was_typed(script, url, visit):
    visitor = visit(url)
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
    visitor.reload()
    expect(visitor.message).to_have_value("While it is down")


def test_presets_and_sliders_show_what_is_in_force(script, url, visit, engine, targets):
    engine.presets.save("mine", ModelPreset(model=targets[0].model, description="My own"))
    engine.presets.save("pinned", SamplingPreset(seed=2**62 + 1, max_tokens=9, json_schema={"const": "ünï"}))
    visitor = visit(url)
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

    visitor.picker().click()
    expect(visitor.page.locator(".tp-menu:popover-open")).to_contain_text("mine: My own")
    visitor.page.get_by_role("button", name="PyTorch bf16").click()
    expect(visitor.picker()).to_contain_text("roomy · PyTorch bf16")
    visitor.unfold("Template")
    visitor.choose("Chat template", "(my own Jinja)")
    visitor.field("Jinja template").fill("Q: {{ messages[-1].content }}")
    visitor.ask("Hi")
    run = engine.history.list()[0]
    assert (run.prompt, run.settings.top_k, run.target[-8:]) == ("Q: Hi", 7, "cpu/bf16")

    visitor.button("New chat").click()
    expect(visitor.replies).to_have_count(0)
    visitor.field("Raw mode").check()
    visitor.ask("Once ")
    visitor.ask("")
    assert engine.history.list()[0].prompt == "<s>Once Hello world."


def test_stop_and_a_closed_tab_end_only_their_own_reply(script, url, visit, engine, monkeypatch):
    script.reply = "word " * 20
    _, resume = script.pause_at(10)
    first, second = visit(url), visit(url)
    first.page.get_by_role("button", name="Write code").click()
    expect(first.live).to_contain_text("10 tokens")
    second.send("Second")
    second.button("Stop").click()
    expect(second.message).to_have_value("Second")
    resume.set()
    expect(first.replies).to_contain_text(script.reply)

    script.reply, script.before_step = [40], lambda position: time.sleep(0.1)
    second.send("Second")
    expect(second.live).to_contain_text("tokens/s")
    second.button("New chat").click()
    expect(second.page.locator("#tp-saved li")).to_have_count(2)
    expect(second.message).to_have_value("")
    second.send("Third")
    expect(second.live).to_contain_text("tokens/s")
    second.page.close()
    monkeypatch.setattr("tokenpace.ui.web.tabs.chat.session.UNWATCHED_S", 1)
    wait_until(lambda: engine.history.count() == 3)
    assert len(engine.conversations.list()) == 3
    assert [run.finish_reason for run in engine.history.list()] == ["cancelled", "cancelled", "eos"]


def test_the_inspector_shows_characters_and_its_branch_is_a_saved_chat(script, url, visit, engine):
    script.reply = "今天下雨"
    visitor = visit(url)
    inspector = visitor.inspect(visitor.ask("Weather?"))
    expect(inspector.locator(".tp-tokens")).to_have_text("今天下雨")
    inspector.locator(".tp-token").first.focus()
    for key in ("ArrowRight", "Enter", "Tab", "Enter"):
        visitor.page.keyboard.press(key)
    expect(visitor.page.locator("#tp-saved li")).to_have_text([re.compile("Weather.*branch"), re.compile("Weather")])
    branch, first = engine.history.list()
    second_best = list(engine.inspect(first))[-1].choices[1].alternatives[1].token_id
    assert branch.token_ids[:2] == [first.token_ids[0], second_best]
    visitor.page.go_back()
    expect(inspector).to_have_count(0)


def test_a_tool_is_called_and_its_typed_result_goes_on_with_the_thoughts(script, url, visit, engine):
    engine.presets.save("calling", TemplatePreset(jinja=CALLING))
    script.reply = '<think>Ask it</think><tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    visitor = visit(url)
    visitor.unfold("Template")
    visitor.choose("Chat template", "calling")
    visitor.unfold("Tool calls")
    visitor.field("Tools").fill("weather")
    visitor.send("Rain?")
    expect(visitor.page.locator("#tp-problem")).to_contain_text("Tools: write them as JSON")
    visitor.field("Tools").fill('{"type": "function", "function": {"name": "weather"}}')
    reply = visitor.ask("Rain?")
    expect(reply.locator(".tp-call")).to_have_text('Calls weather{"city": "Oslo"}')
    expect(reply).to_contain_text(re.compile(r"thought for \d+ tokens"))
    visitor.reload()
    script.reply = "No rain"
    visitor.field("Result of weather").fill("Sunny")
    visitor.button("Send results").click()
    expect(visitor.replies.last).to_contain_text("No rain")
    assert engine.history.list()[0].prompt.endswith("[weather]Rain?(Ask it)<tool_call>weather</tool_call>Sunny")
    expect(visitor.button("Send results")).to_have_count(0)


def test_saved_chats_are_searched_renamed_and_exported(script, url, visit, engine, targets):
    setup = ChatSetup(target=str(targets[0]), system="Be brief", settings=Settings(top_k=3))
    for question in ("Rain in Köln?", "Sun"):
        messages = [ChatMessage(role="user", content=question), ChatMessage(role="assistant", content="Yes")]
        engine.conversations.save(Conversation(setup=setup, messages=messages))
    visitor = visit(url)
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


def test_the_conversation_and_its_box_fill_a_phone(script, url, visit):
    script.reply = "x" * 200 + "\n```\n" + "y" * 200 + "\n```\n" + "line\n" * 40
    visitor = visit(url, viewport={"width": 390, "height": 720}, color_scheme="dark")
    expect(visitor.ask("Hi").locator(".tp-figures")).to_be_in_viewport()
    expect(visitor.message).to_be_in_viewport(ratio=1)
    assert visitor.page.locator("#tp-log").bounding_box()["height"] > 480
    assert visitor.page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]") == [
        390,
        720,
    ]
