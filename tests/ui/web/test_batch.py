import io
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openpyxl
import pytest
from playwright.sync_api import expect

from tests.support import wait_until
from tests.support.page import PageClient, serving
from tokenpace import Engine
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.site import Site


def download(visitor):
    with visitor.page.expect_download() as downloading:
        visitor.text("Download ").click()
    return downloading.value


def rows(visitor):
    return visitor.page.locator("#tp-batch-results tbody tr")


@pytest.fixture
def pause_after(script):
    """Holds the model in its first step after that many replies."""

    def pause_after(replies):
        reached, resume = script.pause_at(0)
        pause, first = script.before_step, script.steps + replies * len(script.ids())
        script.before_step = lambda position: script.steps >= first and pause(position)
        return reached, resume

    return pause_after


def test_a_file_comes_back_as_a_table_with_its_own_columns(script, url, visit, tmp_path, engine):
    script.reply = "=<b>sum</b>"
    (tmp_path / "in.csv").write_text("ticket;Prompt\r\n7;Café\r\n8;\r\n9;<i>c</i>\r\n", encoding="utf-16")
    visitor = visit(f"{url}/#batch")
    visitor.button("Run batch").click()
    expect(visitor.text("Type some prompts or choose a file")).to_be_visible()
    visitor.upload(tmp_path / "in.csv")
    visitor.page.wait_for_function("sessionStorage['tokenpace-form-Batch']?.includes('in.csv')")
    visitor.page.reload()
    expect(visitor.page.locator(".tp-upload:visible .file-preview")).to_contain_text("in")
    visitor.button("Run batch").click()
    expect(visitor.text("Finished: 3 of 3 results, 1 failed")).to_be_visible()
    expect(rows(visitor)).to_contain_text(["Café=<b>sum</b>", "Line 3", "<i>c</i>"])
    assert all(run.prompt not in ("Café", "<i>c</i>") for run in engine.history.list())  # the template is on
    visitor.button("Only the failed (1)").click()
    expect(rows(visitor)).to_contain_text(["Line 3"])
    expect(rows(visitor)).to_have_count(1)

    file = download(visitor)
    assert file.suggested_filename == "in.results.xlsx"
    table = list(openpyxl.load_workbook(io.BytesIO(file.path().read_bytes())).active.values)
    assert table[:2] == [("ticket", "Prompt", "reply", "message"), (7, "Café", "=<b>sum</b>", None)]

    visitor.unfold("Options")
    visitor.field("Batch size").fill("many")
    visitor.button("Run batch").click()
    expect(visitor.page.locator(".tp-error:visible")).to_contain_text("Batch size:")
    expect(visitor.text("Finished: 3 of 3")).to_be_visible()


def test_a_batch_outlives_a_reload_a_second_tab_and_a_restart(script, pause_after, visit, engine, targets, monkeypatch):
    cancel, cancelled = Study.cancel, threading.Event()
    monkeypatch.setattr(Study, "cancel", lambda study: (cancel(study), cancelled.set()))
    prompts = "\n".join(f"Prompt {number}" for number in range(30))
    with serving(Site(engine, targets)) as url:
        visitor = visit(f"{url}/#batch")
        visitor.field("Prompts").fill(prompts)
        visitor.unfold("Options")
        visitor.field("Batch size").fill("1")
        visitor.choose("Results as", "JSONL")
        reached, resume = pause_after(4)
        visitor.button("Run batch").click()
        assert reached.wait(60)
        expect(visitor.page).to_have_url(re.compile(r"#batch/\w+"))
        visitor.page.reload()
        second = visit(visitor.page.url)
        for each in (visitor, second):
            expect(rows(each)).to_have_count(4)
            expect(each.button("Cancel")).to_be_visible()
        second.button("Cancel").click()
        wait_until(lambda: second.page.wait_for_timeout(10) or cancelled.is_set())
        resume.set()
        for each in (visitor, second):
            expect(each.text("Stopped: 4 of 30")).to_be_visible()
        stopped = visitor.page.url.partition("#")[2]
        visitor.field("Prompts").fill("Another")
        visitor.button("Run batch").click()
        expect(visitor.text("Finished: 1 of 1")).to_be_visible()
        expect(visitor.page.locator("#tp-batch-others")).to_contain_text("Stopped: 4 of 30")
        visitor.page.close(), second.page.close()
    engine.close()

    with Engine() as restarted, serving(Site(restarted, targets)) as url:
        visitor = visit(f"{url}/#{stopped}")
        expect(visitor.field("Prompts")).to_have_value(prompts)
        expect(rows(visitor)).to_have_count(4)
        visitor.button("Resume").click()
        expect(visitor.text("Finished: 30 of 30")).to_be_visible()
        visitor.button("Next").click()
        expect(rows(visitor)).to_contain_text([f"Prompt {number}" for number in range(25, 30)])
        lines = download(visitor).path().read_text().splitlines()
        assert [json.loads(line)["index"] for line in lines] == list(range(30))
        visitor.page.close()


@pytest.mark.slow
def test_in_public_a_double_click_starts_one_batch_and_only_its_owner_gets_it(script, engine, targets, monkeypatch):
    monkeypatch.setattr("tokenpace.ui.web.widgets.studies.DOUBLE_CLICK_S", 600)
    with serving(site := Site(engine, targets, public=True)) as url:
        owner, other = PageClient(url), PageClient(url)
        values = {"file": owner.upload("zebra7.txt", "Hi"), "Results as": "CSV"}
        with ThreadPoolExecutor() as clicks:
            answers = list(clicks.map(lambda _: owner.fire("Run batch", values=values), range(2)))
        owner.watch_study("".join(answers), "tp-batch-status")
        assert (len(engine.history.list()), "tp-error" in "".join(answers)) == (1, False)
        shown = owner.fire("tp-address-batch", "opened", item="", reloaded=False)
        address = re.search(r"tokenpace/studies/(\w+)/output", shown)
        assert "zebra7" in shown and str(engine.home) not in shown
        assert "Hello world." in owner.http.get(f"/{address[0]}").text
        assert [client.get(f"{url}/{address[0]}").status_code for client in (other.http, httpx)] == [404, 403]
        wait_until(lambda: not list(site.scratch.glob("tmp*")))  # each download's folder is removed
        for item in ("", address[1]):
            assert "zebra7" not in other.fire(
                "tp-address-batch", "opened", {"tp-address-batch": item}, item=item, reloaded=False
            )
