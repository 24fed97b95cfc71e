import re

import pytest
from playwright.sync_api import expect

from tests.support import tiny, wait_until
from tests.support.page import serving
from tests.support.scripted import Script, use_backend
from tokenpace import ComparisonRequest, Engine, Request, Target
from tokenpace.engine.core.appearance import Palette
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.tabs.compare.board import Board
from tokenpace.ui.web.tabs.compare.defaults import default_targets


@pytest.fixture
def targets(roomy_llama):
    return [Target(str(roomy_llama), "cpu", precision) for precision in ("fp32", "bf16")]


@pytest.fixture
def scripts(monkeypatch):
    made = {precision: Script(tiny.byte_level_bpe()) for precision in ("fp32", "bf16", "fp16")}
    made["fp32"].reply, made["bf16"].reply = "The <b> is 1", "The <b> is 2"
    use_backend(monkeypatch, lambda files: made[files.target.precision])
    return made


def open_compare(visit, url, **options):
    visitor = visit(f"{url}/#compare", **options)
    expect(visitor.page.locator("#tp-setup-B .tp-face .tp-note")).to_be_visible()
    return visitor


def compare(visitor, text):
    visitor.page.get_by_placeholder("One message for every column").fill(text)
    visitor.button("Compare").click()


def test_a_comparison_goes_on_through_a_reload_and_in_a_second_tab(scripts, url, visit, engine):
    visitor = open_compare(visit, url)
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
    expect(page.get_by_placeholder("One message for every column")).to_have_value("Too soon")

    page.get_by_role("radio", name="4 columns").check()
    visitor.pick("Model D", "./nowhere")
    page.keyboard.press("Escape")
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


def test_four_replies_stop_resume_and_begin_on_the_first_screen(scripts, url, visit, engine):
    visitor = open_compare(visit, url, viewport={"width": 1280, "height": 800})
    visitor.page.get_by_role("radio", name="4 columns").check()
    reached, resume = scripts["bf16"].pause_at(5)
    compare(visitor, "One")
    assert reached.wait(60)
    with visitor.page.expect_response(lambda answer: "predict" in answer.url and answer.json()["data"] == []):
        visitor.button("Stop all").click()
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


def test_a_blind_round_outlives_a_restart_and_leaks_nothing(scripts, home, targets, visit):
    with Engine() as engine, serving(Site(engine, targets)) as url:
        visitor = open_compare(visit, url)
        visitor.field("Blind vote").check()
        received = visitor.record_server_messages()
        compare(visitor, "One")
        expect(visitor.button("Reply 1 is better")).to_be_visible()
        replies = visitor.page.locator(".tp-column .tp-body").all_inner_texts()
        data = received()
        assert "is 1" in data and "is 2" in data
        assert not any(secret in data.partition("tokenpace/live")[2] for secret in ("bf16", "tokens/s", "first token"))
        assert visitor.picker("Model A").evaluate("e => getComputedStyle(e, '::before').content") == "none"
        visitor.page.reload()
        expect(visitor.page.locator(".tp-column .tp-body")).to_have_text(replies)
        visitor.page.close()

    with Engine() as engine, serving(Site(engine, targets)) as url:
        visitor = visit(f"{url}/#history")
        expect(visitor.text("No runs yet")).to_be_visible()
        expect(visitor.text("waits for your vote")).to_be_visible()
        visitor.page.get_by_role("link", name="One").click()
        expect(visitor.page.locator(".tp-column .tp-body")).to_have_text(replies)
        expect(visitor.field("Blind vote")).to_be_checked()
        visitor.button(f"Reply {replies.index('The <b> is 2') + 1} is better").click()
        expect(visitor.page.locator(".tp-column[data-chosen]")).to_contain_text(
            re.compile("Your choice.*is 2.*bf16", re.S)
        )
        expect(visitor.page.locator("#tp-ranking")).to_contain_text("too few votes")
        (vote,) = engine.votes.list()
        assert vote.contenders[vote.winner].endswith("bf16")
        assert set(engine.history.ids(kind="compare")) == set(vote.run_ids)


def test_the_default_columns_need_no_conversion(engine, llama):
    named = Target(str(llama), "cpu", "bf16")
    with Site(engine, [named]) as site:
        defaults = default_targets(site)
    converting = {option.target for option in engine.models.check(str(llama)).options if option.converts}
    assert defaults[0] == named != defaults[1] and converting and converting.isdisjoint(defaults)


def test_an_address_opens_only_for_its_owner(scripts, engine, targets, visit):
    with serving(site := Site(engine, targets, public=True)) as url:
        site.served.start()
        wait_until(lambda: all(offer.ready for offer in site.served.named))
        owner = open_compare(visit, url)
        compare(owner, "A secret")
        expect(owner.page.locator("#tp-comparison")).to_contain_text("PyTorch bf16")
        assert targets[0].model not in owner.page.content()
        other = visit(owner.page.url)
        expect(other.text("no such result")).to_be_visible()
        other.open_tab("History")
        expect(other.text("2 runs in 1 visit")).to_be_visible()
        expect(other.text("is listed here")).to_be_visible()
        assert "A secret" not in other.page.content()


def test_thoughts_are_folded_and_sent_back_with_the_next_turn(scripts, engine, targets):
    scripts["fp32"].reply = "<think>Hmm</think>Yes"
    requests = [Request(target=target, prompt="Well?") for target in targets]
    result = engine.studies.start(ComparisonRequest(requests=requests, blind=True)).result()
    assert re.search("tp-think.*Hmm.*</details>.*Yes", Board(result, Palette()).written(running=False), re.S)
    assert ("Hmm", "Yes") in [(m.reasoning, m.content) for column in (0, 1) for m in result.conversation(column, 1)]
