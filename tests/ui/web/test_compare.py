import re

import pytest
from playwright.sync_api import expect

from tokenpace import ComparisonRequest, Request, Target
from tokenpace.engine.core.appearance import Palette
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.compare.board import Board, render_ballot
from tokenpace.ui.web.tabs.compare.tab import default_targets


@pytest.fixture
def engine(stage):
    return stage.engine


@pytest.fixture
def scripts(stage):
    stage.scripts["fp32"].reply, stage.scripts["bf16"].reply = "The <b> is 1", "The <b> is 2"
    return stage.scripts


@pytest.fixture
def visitor(stage, monkeypatch):
    monkeypatch.setattr("tokenpace.ui.web.tabs.compare.tab.PAUSE_S", 0)
    visitor = stage.open("#compare")
    expect(visitor.page.locator("#tp-setup-B .tp-face .tp-note")).to_be_visible()
    with visitor.answer_to("New comparison"):
        visitor.button("New comparison").click()
    expect(visitor.text("One message, several models")).to_be_visible()
    visitor.page.get_by_role("radio", name="2 columns").check()
    visitor.field("Blind vote").uncheck()
    return visitor


def compare(visitor, text):
    visitor.page.get_by_placeholder("Ask every column").fill(text)
    visitor.button("Compare").click()


def test_a_comparison_goes_on_through_a_reload_and_in_a_second_tab(scripts, visitor, visit, engine, stage_targets):
    page, columns = visitor.page, visitor.page.locator(".tp-column")
    _, resume = scripts["bf16"].pause_at(5)
    compare(visitor, "One")
    expect(page).to_have_url(re.compile(r"#compare/\w+"))
    page.reload()
    expect(columns).to_contain_text(["The <b> is 1", re.compile(r"The.*5 tokens", re.S)])
    compare(visitor, "Too soon")
    expect(visitor.text("Replies are being written")).to_be_visible()
    resume.set()
    expect(page.locator(".tp-parting")).to_contain_text("A chose “1” at 100.0%, and gave “2” <0.1%")
    after_marks = page.locator(".tp-part").evaluate_all("all => all.map(mark => mark.nextSibling.textContent.trim())")
    assert after_marks == ["1", "2"]
    expect(page.locator("#tp-race .scatterlayer .trace")).to_have_count(2)
    expect(page.locator("#tp-comparison [data-label='Total time']")).to_have_text([re.compile(r"\d m?s")] * 2)
    expect(page.get_by_placeholder("Ask every column")).to_have_value("Too soon")

    page.get_by_role("radio", name="4 columns").check()
    visitor.pick("Model D", "./nowhere")
    page.locator("#tp-setup-B").get_by_text("Own prompt and settings").click()
    visitor.field("Own system prompt").fill("Be brief")
    visitor.field("Own sampling settings").check()
    visitor.field("Max tokens").fill("77")
    compare(visitor, "Two")
    expect(page.locator("#tp-compared .tp-column")).to_have_count(6)
    expect(columns.nth(4)).to_contain_text("It did not see turn 1")
    expect(columns.nth(5)).to_contain_text("There is no folder")
    expect(page.locator(".tp-turn").first.locator(".tp-part")).to_have_count(2)
    seen = [
        (run.prompt.count("user:"), "is 2" in run.prompt, "Be brief" in run.prompt) for run in engine.history.list(3)
    ]
    assert seen == [(1, False, False), (2, True, True), (2, False, False)]

    second = visit(page.url)
    expect(second.page.get_by_role("radio", name="4 columns")).to_be_checked()
    scripts["bf16"].reply = "Again"
    second.button("Retry").nth(1).click()
    expect(second.page.locator("#tp-compared .tp-column").nth(3)).to_contain_text("Again")
    (retried, *_) = runs = engine.history.list()
    assert (len(runs), retried.prompt.count("user:"), "Be brief" in retried.prompt) == (6, 2, True)
    assert [run.settings.max_tokens for run in runs].count(77) == 2
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(columns.nth(3)).to_contain_text("Again")
    visitor.field("Own system prompt").fill("")
    visitor.field("Own sampling settings").uncheck()
    page.locator("#tp-setup-B").get_by_text("Own prompt and settings").click()
    visitor.pick("Model D", stage_targets[1])


def test_four_replies_stop_resume_and_begin_on_the_first_screen(scripts, visitor, engine):
    visitor.page.get_by_role("radio", name="4 columns").check()
    reached, resume = scripts["bf16"].pause_at(5)
    compare(visitor, "One")
    assert reached.wait(60)
    expect(visitor.button("Stop all")).to_be_visible()
    with visitor.answer_to("Stop all"):
        visitor.page.keyboard.press("Escape")
    resume.set()
    visitor.button("Resume").click()
    expect(visitor.page.locator("#tp-compared .tp-body")).to_have_count(4)
    assert [run.finish_reason for run in engine.history.list()] == ["eos", "eos", "eos", "cancelled", "eos"]
    for width, height in ((1280, 800), (390, 720)):
        visitor.page.set_viewport_size({"width": width, "height": height})
        for place, letter in enumerate("ABCD"):
            reply = visitor.page.locator(".tp-column").nth(place).bounding_box()
            assert reply["x"] == pytest.approx(visitor.picker(f"Model {letter}").bounding_box()["x"], abs=2)
            assert reply["y"] < height / 2
        assert visitor.page.evaluate("document.documentElement.scrollWidth") <= width
    visitor.button("New comparison").click()
    expect(visitor.page).to_have_url(re.compile("#compare$"))
    expect(visitor.page.locator(".tp-column")).to_have_count(0)


def test_a_blind_round_leaks_nothing_and_waits_in_history_for_its_vote(scripts, visitor, engine, stage_targets):
    page, bodies = visitor.page, visitor.page.locator(".tp-column .tp-body")
    visitor.field("Blind vote").check()
    visitor.pick("Model B", stage_targets[0])
    compare(visitor, "One")
    expect(visitor.text("cannot tell these columns apart")).to_be_visible()
    visitor.pick("Model B", stage_targets[1])
    expect(visitor.attach(notes_txt=b"From the file")).to_contain_text("fits")
    received = visitor.record_server_messages()
    compare(visitor, "One")
    expect(visitor.button("Reply 1 is better")).to_be_visible()
    replies, data = bodies.all_inner_texts(), received().partition("tokenpace/live")[2]
    data = re.sub(r"[0-9a-f]{8,}", "ID", data)  # A random id can spell bf16.
    assert [words for words in ("is 1", "is 2", "bf16", "tokens/s", "first token") if words in data] == ["is 1", "is 2"]
    assert visitor.picker("Model A").evaluate("e => getComputedStyle(e, '::before').content") == "none"

    visitor.button("New comparison").click()
    expect(bodies).to_have_count(0)
    visitor.open_tab("History")
    expect(visitor.text("No runs yet")).to_be_visible()
    expect(visitor.text("waits for your vote")).to_be_visible()
    page.get_by_role("link", name="One").click()
    expect(bodies).to_have_text(replies)
    expect(page.locator("#tp-compared .tp-file")).to_have_text("notes.txt")
    visitor.button(f"Reply {replies.index('The <b> is 2') + 1} is better").click()
    expect(page.locator(".tp-column[data-chosen]")).to_contain_text(re.compile("Your choice.*is 2.*bf16", re.S))
    expect(page.locator("#tp-ranking")).to_contain_text("too few votes")
    (vote,) = engine.votes.list()
    assert vote.contenders[vote.winner].endswith("bf16")
    assert {run.id for run in engine.history.list(kind="compare") if "From the file" in run.prompt} == set(vote.run_ids)


def test_a_vote_between_equal_targets_is_not_stored_and_says_so(engine, stage_targets):
    before, requests = engine.votes.list(), [Request(target=stage_targets[0], prompt="Well?")] * 2
    (study := engine.studies.start(ComparisonRequest(requests=requests, blind=True))).result()
    assert "was not stored" in render_ballot(Board(engine.vote(study.id, 0).latest, Palette()))
    assert engine.votes.list() == before


def test_the_default_columns_need_no_conversion(engine, llama):
    named = Target(str(llama), "cpu", "bf16")
    with Site(engine, [named]) as site:
        defaults = default_targets(site)
    converting = {option.target for option in engine.models.check(str(llama)).options if option.converts}
    assert defaults[0] == named != defaults[1] and converting and converting.isdisjoint(defaults)


def test_thoughts_are_folded_and_sent_back_with_the_next_turn(scripts, engine, stage_targets):
    scripts["fp32"].reply = "<think>Hmm</think>Yes"
    requests = [Request(target=target, prompt="Well?") for target in stage_targets]
    result = engine.studies.start(ComparisonRequest(requests=requests, blind=True)).result()
    assert re.search("tp-think.*Hmm.*</details>.*Yes", Board(result, Palette()).written(running=False), re.S)
    assert ("Hmm", "Yes") in [(m.reasoning, m.content) for column in (0, 1) for m in result.conversation(column, 1)]
