import re
import time

from playwright.sync_api import expect

from tests.support import wait_until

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
    visitor.replies.get_by_text("Exact prompt").click()
    assert visitor.replies.locator(".tp-sent pre").inner_text() == f"<s>user: {HOSTILE}\nassistant:"

    script.reply = "Code:\r\n```python\nprint('<b>')\n```"
    reply = visitor.ask("More")
    for name, copied in (("Copy", script.reply), ("Copy code", "print('<b>')\n")):
        reply.get_by_role("button", name=name, exact=True).click()
        assert visitor.page.evaluate("navigator.clipboard.readText()") == copied

    script.reply = "<think>Let me see</think>Four"
    reply = visitor.ask("Two and two?")
    expect(reply.get_by_text("Four", exact=True)).to_be_visible()
    expect(reply.get_by_text("Let me see", exact=True)).to_be_hidden()
    script.reply = "<think>Still thinking"
    expect(visitor.ask("And?").get_by_text("Still thinking", exact=True)).to_be_visible()


def test_regenerate_edit_reopen_and_delete(script, url, visit, engine):
    visitor = visit(url)
    visitor.unfold("Prompt")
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
    later.button("Uno").click()
    expect(later.replies).to_contain_text("tokens/s")
    later.ask("Dos")
    assert engine.history.list()[0].prompt == "<s>system: Be brief\nuser: Uno\nassistant: Again\nuser: Dos\nassistant:"
    later.button("Delete").click()
    expect(later.replies).to_have_count(0)
    assert (engine.conversations.list(), engine.history.count()) == ([], 5)


def test_errors_keep_what_was_typed(script, url, visit):
    visitor = visit(url)
    problem = visitor.page.locator("#tp-problem")
    visitor.ask("First")
    visitor.unfold("Sampling")
    visitor.field("Repetition penalty").fill("0")
    visitor.send("Keep me")
    expect(problem).to_contain_text("repetition_penalty")
    expect(visitor.message).to_have_value("Keep me")
    visitor.field("Repetition penalty").fill("")
    visitor.send("#" * 17_000)
    expect(problem).to_contain_text("16,384")
    expect(visitor.message).to_have_value("#" * 17_000)
    expect(visitor.page.locator("#tp-transcript .tp-body")).to_have_text(["First", "Hello world."])


def test_raw_mode_and_presets(script, url, visit, engine):
    visitor = visit(url)
    visitor.unfold("Sampling")
    visitor.choose("Sampling preset", "focused")
    expect(visitor.field("Top-p")).to_have_value("0.85")
    visitor.field("Top-k").fill("7")
    visitor.unfold("Save as a sampling preset")
    visitor.field("Name of the sampling preset").fill("mine")
    visitor.button("Save sampling preset").click()
    expect(visitor.text("Saved in")).to_be_visible()
    assert engine.presets.load().settings("mine").top_k == 7

    visitor.field("JSON schema").fill('{"const": "ünï"}')
    expect(visitor.ask("JSON").locator(".tp-body")).to_have_text('"ünï"')
    visitor.field("JSON schema").fill("")

    visitor.unfold("Prompt")
    visitor.choose("Chat template", "(my own Jinja)")
    visitor.field("Jinja template").fill("Q: {{ messages[-1].content }}")
    visitor.ask("Hi")
    assert (engine.history.list()[0].prompt, engine.history.list()[0].settings.top_k) == ("Q: Hi", 7)

    visitor.button("New chat").click()
    expect(visitor.replies).to_have_count(0)
    visitor.field("Raw mode").check()
    visitor.ask("Once ")
    visitor.ask("")
    assert engine.history.list()[0].prompt == "Once Hello world."


def test_stop_and_a_closed_tab_end_only_their_own_reply(script, url, visit, engine):
    script.reply = "word " * 20
    _, resume = script.pause_at(10)
    first, second = visit(url), visit(url)
    first.send("First")
    expect(first.live).to_contain_text("10 tokens")
    second.send("Second")
    second.button("Stop").click()
    expect(second.message).to_have_value("Second")
    resume.set()
    expect(first.replies).to_contain_text(f"{len(script.ids()) - 1} tokens")

    script.reply, script.before_step = [40], lambda position: time.sleep(0.1)
    second.send("Second")
    expect(second.live).to_contain_text(re.compile(r"\d+ tokens"))
    second.page.close()
    wait_until(lambda: len(engine.conversations.list()) == 2)
    assert [run.finish_reason for run in engine.history.list()] == ["cancelled", "eos"]


def test_an_idle_page_stops_drawing_frames(script, url, visit):
    frames_asked_for = """async (seconds) => {
        const pause = (ms) => new Promise((done) => setTimeout(done, ms));
        await pause(1000 * seconds); // asking for a frame here delays the page's own look at them
        const before = requestAnimationFrame(() => {});
        await pause(500);
        return requestAnimationFrame(() => {}) - before - 1;
    }"""
    page = visit(url).page
    assert any(page.evaluate(frames_asked_for, seconds) == 0 for seconds in (3, 6, 12, 24))


def test_nothing_overflows_a_phone(script, url, visit):
    script.reply = "x" * 200 + "\n```\n" + "y" * 200 + "\n```"
    visitor = visit(url, viewport={"width": 390, "height": 800}, color_scheme="dark")
    visitor.ask("Hi")
    assert visitor.page.evaluate("document.documentElement.scrollWidth") <= 390
