import re

import pytest
from playwright.sync_api import expect

from tests.support import tiny, wait_until
from tests.support.scripted import Script, use_backend
from tokenpace import InputError, Target
from tokenpace.engine.history.conversations import ChatMessage, ChatSetup
from tokenpace.ui.web.plots.palette import Palette
from tokenpace.ui.web.tabs.compare.session import Column, CompareSession
from tokenpace.ui.web.widgets.transcript import render_transcript


@pytest.fixture
def targets(roomy_llama):
    return [Target(str(roomy_llama), "cpu", precision) for precision in ("fp32", "bf16")]


@pytest.fixture
def scripts(monkeypatch):
    made = {precision: Script(tiny.byte_level_bpe()) for precision in ("fp32", "bf16", "fp16")}
    made["fp32"].reply, made["bf16"].reply = "The <b> is 1", "The <b> is 2"
    use_backend(monkeypatch, lambda files: made[files.target.precision])
    return made


def compare(visitor, text):
    visitor.page.get_by_placeholder("One message for every column").fill(text)
    visitor.button("Compare").click()


def test_columns_stream_continue_and_outlive_a_failure(scripts, url, visit, engine):
    visitor = visit(url)
    visitor.open_tab("Compare")
    columns = visitor.page.locator(".tp-column")
    _, resume = scripts["bf16"].pause_at(5)
    compare(visitor, "One")
    expect(columns).to_contain_text(["The <b> is 1", re.compile(r"The.*5 tokens", re.S)])
    resume.set()
    expect(visitor.page.locator("#tp-comparison")).to_contain_text("A chose “1” at 100.0%, and gave “2” <0.1%")
    assert [
        body.replace(" ", "")
        for body in columns.locator(".tp-body:has(mark)").evaluate_all(
            "all => all.map(e => e.querySelector('mark').nextSibling.textContent)"
        )
    ] == ["1", "2"]
    expect(visitor.page.locator("#tp-race .scatterlayer .trace")).to_have_count(2)

    visitor.page.get_by_role("radio", name="3").check()
    visitor.field("Model C").fill("./nowhere")
    visitor.field("Model C").press("Enter")
    visitor.unfold("Own settings for B")
    visitor.field("Use these for B").check()
    visitor.page.locator("#tp-setup-B").get_by_label("Max tokens").fill("2")
    compare(visitor, "Two")
    expect(visitor.page.locator("#tp-comparison")).to_contain_text("length limit")
    expect(columns.last).to_contain_text("There is no folder")
    assert [
        (run.prompt.count("user:"), run.prompt.count("is 2"), run.settings.max_tokens) for run in engine.history.list(2)
    ] == [(2, 1, 2), (2, 0, 512)]


def test_a_blind_vote(scripts, url, visit, engine):
    visitor = visit(url)
    visitor.open_tab("Compare")
    expect(visitor.page.locator("#tp-setup-B").get_by_text("Runs as")).to_be_visible()
    expect(visitor.text("No votes yet")).to_be_visible()
    visitor.field("Blind").check()
    received = visitor.record_server_messages()
    compare(visitor, "One")
    expect(visitor.button("A is better")).to_be_visible()
    visitor.open_tab("History")
    expect(visitor.text("No runs yet")).to_be_visible()
    data = received()
    visitor.open_tab("Compare")
    assert "is 1" in data and "is 2" in data
    for secret in ("fp32", "bf16", "tokens/s", "first token", *(run.id for run in engine.history.list())):
        assert secret not in data

    winner = "AB"[["is 2" in text for text in visitor.page.locator(".tp-column").all_inner_texts()].index(True)]
    visitor.button(f"{winner} is better").click()
    expect(visitor.page.locator("#tp-comparison")).to_contain_text(re.compile(rf"{winner}: \S+@cpu/bf16"))
    expect(visitor.page.locator("#tp-ranking")).to_contain_text("too few votes")
    (vote,) = engine.votes.list()
    assert vote.contenders[vote.winner].endswith("bf16")


def test_blind_columns_are_shuffled_and_a_vote_counts_once(scripts, engine, targets, monkeypatch):
    monkeypatch.setattr("tokenpace.ui.web.tabs.compare.session.SETTLE_S", 0)
    orders = set()
    for _ in range(30):
        session = CompareSession(engine, blind=True)
        session.send("Hi", [Column(ChatSetup(target=str(target)), False) for target in targets], together=False)
        wait_until(lambda: not session.busy)  # noqa: B023
        orders.add(tuple(session.order))
    assert orders == {(0, 1), (1, 0)}
    session.vote("tie")
    with pytest.raises(InputError):
        session.vote("0")


@pytest.mark.parametrize("text", ["a **b** c", "[a](http://x.invalid 'title')", "```python\nif a: b\n```", "# a\n- b"])
def test_the_parting_mark_fits_anywhere_in_markdown(text):
    for offset in range(len(text) + 1):
        html = render_transcript([ChatMessage(role="assistant", content=text)], {}, False, Palette(), parts_at=offset)
        before, _, _ = html.partition("<mark")
        assert (html.count("<mark"), before.rfind("<") < before.rfind(">"), "\ue000" in html) == (1, True, False)


def test_branching_from_a_token(url, visit, engine):
    visitor = visit(url)
    visitor.unfold("Sampling")
    visitor.field("Max tokens").fill("12")
    visitor.ask("Hello")
    visitor.button("Inspect tokens").click()
    tokens, alternatives = visitor.page.locator(".tp-token"), visitor.page.locator(".tp-alternatives button")
    expect(tokens).to_have_count(12)
    tokens.nth(2).hover()
    expect(visitor.text("Token 3,")).to_be_visible()
    expect(alternatives).to_have_count(10)
    shade = tokens.nth(2).evaluate("token => getComputedStyle(token).backgroundColor")
    visitor.button("By time").click()
    expect(tokens.nth(2)).not_to_have_css("background-color", shade)
    tokens.nth(2).focus()
    for key in ("ArrowRight", "Enter", "Tab", "Enter"):
        visitor.page.keyboard.press(key)
    expect(visitor.replies).to_contain_text("branch")
    branch, first = engine.history.list()
    second_best = list(engine.inspect(first))[-1].choices[3].alternatives[1].token_id
    assert branch.token_ids[:4] == [*first.token_ids[:3], second_best]
    assert len(engine.conversations.list()) == 2
    visitor.button("Close").click()
    expect(tokens).to_have_count(0)


def test_quality_of_a_saved_chat(url, visit, roomy_llama):
    visitor = visit(url)
    visitor.unfold("Sampling")
    visitor.field("Max tokens").fill("4")
    visitor.ask("Hello")
    visitor.open_tab("Quality")
    visitor.choose("Precision", "bf16")
    visitor.page.get_by_role("radio", name="A saved chat").check()
    visitor.choose("Saved chat", "Hello")
    visitor.field("Reply length").fill("20")
    visitor.button("Measure").click()
    result = visitor.page.locator("#tp-quality")
    expect(result).to_contain_text(f"{roomy_llama}@cpu/bf16 against {roomy_llama}@cpu/fp32, on 20 tokens in 1 text")
    expect(result).to_contain_text("Where they differ most")


def test_a_blind_run_is_withheld_before_it_is_stored(scripts, engine, targets, monkeypatch):
    monkeypatch.setattr("tokenpace.ui.web.tabs.compare.session.SETTLE_S", 0)
    session, early = CompareSession(engine, blind=True), []
    engine.watchers += [session.notice_run, lambda run: early.append(run.id in session.withheld_runs())]
    session.send("Hi", [Column(ChatSetup(target=str(target)), False) for target in targets], together=False)
    wait_until(lambda: not session.busy)
    assert (early, session.withheld_runs()) == ([True, True], set(engine.history.ids()))
