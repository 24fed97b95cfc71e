import json
import re
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from tests.support.page import PageClient
from tests.support.timing import steady_machine
from tokenpace.engine.history.conversations import ChatMessage, Conversation
from tokenpace.ui.web.tabs.evaluate.task import typed_cases

PHONE = {"width": 390, "height": 720}


@pytest.fixture(autouse=True)
def steady(monkeypatch):
    steady_machine(monkeypatch)
    monkeypatch.setattr("tokenpace.ui.web.tabs.evaluate.measurements.DRAWING_PAUSE_S", 0)


def ask(visitor, question):
    visitor.page.get_by_role("radio", name=question).check()
    return visitor


def download(visitor, label):
    with visitor.page.expect_download() as saved:
        visitor.page.get_by_role("link", name=label).click()
    return saved.value.path()


def test_an_evaluation_with_a_reload_in_the_middle(stage, visit, tmp_path):
    stage.script.reply = "<b>yes"
    rows = [f"Ticket {n},{'no' if n % 10 == 0 else '<b>yes'}\n" for n in range(1, 31)]
    (file := tmp_path / "tickets.csv").write_text("".join(["text,label\n", *rows]))
    visitor = ask(stage.open("#evaluate"), "Which model does my task?")
    page, grid = visitor.page, visitor.page.locator("#tp-evaluate-answers")
    visitor.button("Evaluate").click()
    expect(page.locator("#tp-evaluate-problem")).to_contain_text("question => answer")
    page.get_by_role("radio", name="A file").check()
    visitor.upload(file)
    visitor.field("Prompts to try").fill("Urgent? {{text}}\n---\nIs this urgent: {{text}}")
    reached, resume = stage.script.pause_at(1)
    visitor.button("Evaluate").click()
    expect(visitor.button("Cancel")).to_be_visible()
    assert reached.wait(60)
    assert "bring a file of them" not in page.request.get(f"{stage.url}/config").text(), "a reload would show it first"
    page.reload()
    expect(visitor.button("Cancel")).to_be_visible()
    resume.set()

    # Always answering "yes" is no better than a constant, however many that gets right.
    expect(page.locator("#tp-evaluate .tp-verdict")).to_have_attribute("data-outcome", "reject")
    expect(page.locator("#tp-evaluate")).to_contain_text("27 of 30")
    expect(page.get_by_role("img", name="Accuracy against waiting time")).to_be_visible()
    expect(page.locator("#tp-evaluate h2")).to_contain_text(["answered"])
    assert not re.search(r"\bp\b|flip|nats", page.locator("#tp-evaluate").inner_text()), "statistics are folded"
    expect(grid.locator("tbody tr")).to_have_count(25)
    visitor.button("Next").click()
    expect(grid.locator("tbody tr")).to_have_count(5)
    visitor.button("Only disagreements (0)").click()
    expect(grid).to_contain_text("No such cases")
    visitor.button("Only failures (3)").click()
    expect(grid.locator(".tp-failed")).to_have_count(6)
    grid.locator(".tp-failed").nth(1).click()
    expect(page.get_by_role("dialog").locator("pre")).to_contain_text(["Is this urgent: Ticket 10", "<b>yes", "no"])
    visitor.button("Close").click()
    expect(page.get_by_role("dialog")).to_have_count(0)
    colour = grid.locator("thead .tp-target i").first.get_attribute("style").removeprefix("background:")
    assert f'fill="{colour}"' in download(visitor, "Download the report").read_text(encoding="utf-8")
    assert len(json.loads(download(visitor, "Results as JSON").read_bytes())["rows"][1]["cases"]) == 30

    # A phone gets the result and its form from the address, with the form in reach, and needs no second upload.
    other = visit(page.url, viewport=PHONE)
    expect(other.page.locator("#tp-evaluate .tp-verdict")).to_be_in_viewport()
    expect(other.button("Change the form")).to_be_in_viewport()
    other.button("Change the form").click()
    expect(other.field("Prompts to try")).to_have_value("Urgent? {{text}}\n---\nIs this urgent: {{text}}")
    other.unfold("Limits")
    other.field("Least accuracy").fill("0,95")
    other.button("Evaluate").click()
    expect(other.page.locator("#tp-evaluate-problem")).to_contain_text("Least accuracy: '0,95' is not an accuracy")
    other.field("Least accuracy").fill("95%")
    other.button("Evaluate").click()
    expect(other.page.locator("#tp-evaluate")).to_contain_text("under the minimum")


def test_a_typo_keeps_a_benchmark(stage, roomy_llama):
    visitor = ask(stage.open("#evaluate"), "Which is faster?")
    page, problem = visitor.page, visitor.page.locator("#tp-bench-problem")
    for precision in ("fp32", "bf16"):
        visitor.pick("Models to time", f"{roomy_llama}@cpu/{precision}")
        expect(visitor.picker("Models to time")).to_contain_text(precision)
        visitor.button("Add to the list").click()
        expect(page.locator(".block.tp-targets:visible")).to_contain_text(precision)
    visitor.field("Repeats").fill("2")
    visitor.field("Exact lengths").fill("8x2")
    page.get_by_role("checkbox", name="chat", exact=True).uncheck()
    visitor.button("Run benchmark").click()
    expect(page.locator("#tp-bench .tp-verdict")).to_contain_text(re.compile("too few repeats", re.IGNORECASE))
    for label, typo, words in (("Requests at once", "0", "Requests at once: it"), ("Exact lengths", "8by2", "8by2")):
        visitor.field(label).fill(typo)
        visitor.button("Run benchmark").click()
        expect(problem).to_contain_text(words)
        visitor.field("Requests at once").fill("")
    expect(page.locator("#tp-bench .tp-chart")).to_have_count(2)
    assert len(download(visitor, "Runs as JSONL").read_text().splitlines()) == 6
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function("(t => t.scrollWidth <= t.clientWidth)(document.querySelector('#tp-bench .tp-table'))")


def test_the_quality_of_a_saved_chat(stage):
    stage.engine.conversations.save(Conversation(messages=[ChatMessage(role="user", content="Name a river")]))
    visitor = ask(stage.open("#evaluate"), "What does shrinking lose?")
    visitor.page.get_by_role("radio", name="A saved chat").check()
    visitor.choose("Saved chat", "Name a river")
    visitor.button("Measure").click()
    expect(visitor.page.locator("#tp-quality .tp-table").first).to_contain_text("negligible")
    expect(visitor.text("in 1 text")).to_be_visible()
    assert "nats" not in visitor.page.locator("#tp-quality").inner_text(), "statistics are folded"


def test_advice_leads_to_chat_and_to_an_export(stage, converted, llama, shared_engine):
    converted("fp32")
    (stage.engine.home / "models").symlink_to(shared_engine.home / "models")
    visitor = ask(stage.open("#evaluate"), "How do I run it best?")
    visitor.pick("Models to consider", f"{llama}@openvino/fp32")
    expect(visitor.picker("Models to consider")).to_contain_text("OpenVINO fp32")
    visitor.button("Add to the list").click()
    expect(visitor.button("Remove")).to_be_visible()
    visitor.button("What will it take?").click()
    expect(visitor.text("Measuring 1 of 1 option will take roughly")).to_be_visible()
    visitor.button("Measure and advise").click()
    expect(visitor.page.locator("#tp-advice .tp-verdict")).to_contain_text("OpenVINO fp32")
    expect(visitor.page.locator("#tp-advice .tp-chart")).to_have_count(2)
    visitor.unfold("A script that runs it without Tokenpace")
    visitor.button("Copy").click()
    assert "OVModelForCausalLM" in visitor.page.evaluate("navigator.clipboard.readText()")
    packed = zipfile.ZipFile(download(visitor, "Export the converted folder"))
    assert "llama-fp32/openvino_model.bin" in packed.namelist()
    visitor.page.get_by_role("link", name="Open in Chat").click()
    expect(visitor.message).to_be_visible()
    expect(visitor.picker()).to_contain_text("OpenVINO fp32")


@given(st.text("ab =>\té", min_size=1).filter(str.strip), st.text("ab é", min_size=1).filter(str.strip))
def test_the_answer_is_what_follows_the_last_mark(question, answer):
    for mark in (" => ", "\t"):
        assert typed_cases(f"\n{question}{mark}{answer}\r\n") == [
            {"text": question.strip(), "expected": answer.strip()}
        ]


def test_a_judge_and_blind_votes_with_a_reload_between_them(stage):
    stage.script.reply = '{"reason": "<b>Fine", "verdict": "pass"}'
    visitor = ask(stage.open("#evaluate"), "Which model does my task?")
    page, panel = visitor.page, visitor.page.locator("#tp-evaluate-answers")
    page.get_by_role("radio", name="Typed").check()
    visitor.field("Prompts to try").fill("")
    visitor.field("Cases, one on each line").fill("Greet <i>Ada\nGreet Bo")
    visitor.button("Evaluate").click()
    visitor.button("Vote on the replies").click()
    expect(panel).to_contain_text("Case 1 of 2")
    expect(page.locator(".tp-outcome:visible .tp-target")).to_have_count(0)
    visitor.button("Reply 1 is good").click()
    visitor.button("Save my vote").click()
    expect(panel).to_contain_text("Case 2 of 2")
    page.reload()
    visitor.button("Go on voting").click()
    visitor.button("None is good").click()
    expect(page.locator("#tp-evaluate")).to_contain_text("1 of 2 (50%)")
    expect(panel.locator(".tp-failed")).to_have_count(1)

    visitor.choose("A reply is right if", "another model judges it good")
    expect(visitor.picker("Judge")).to_be_visible()
    expect(visitor.field("Field, pattern, answers or rubric")).to_have_attribute("placeholder", re.compile("polite"))
    visitor.button("Evaluate").click()
    expect(page.locator("#tp-evaluate-problem")).to_contain_text("Say what a good reply is")
    visitor.field("Field, pattern, answers or rubric").fill("It is warm.")
    visitor.button("Evaluate").click()
    # This judge repeats the very verdict that stands in the reply, which must not count.
    expect(page.locator("#tp-evaluate")).to_contain_text("The judge gave no clear verdict")


@pytest.mark.slow
def test_only_the_controls_in_sight_are_read_and_blamed(stage):
    client = PageClient(stage.url)
    hidden = {"Field, pattern, answers or rubric": "left over", "Judge": "not a@target@", "Answer column": "gone"}
    typed = {"Cases, one on each line": "Hi => Hello", "A reply is right if": "contains"}
    _, shown = client.watch_study(client.fire("Evaluate", values=hidden | typed), "tp-evaluate-status")
    request = stage.engine.studies.open(shown["Study"]).request
    assert (request.check, request.judge, request.expected) == ("contains", None, None)

    stage.engine.studies.delete(shown["Study"])
    refusal = client.fire("Evaluate", values=typed | {"Cases": "A file"})
    assert "File of cases: Choose one" in refusal and stage.engine.studies.list() == []
