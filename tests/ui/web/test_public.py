"""Public mode, through the real routes and with values that no browser would send."""

import contextlib
import html
import json
import re
from functools import partial

import pytest
from playwright.sync_api import expect

from tests.support import wait_until
from tests.support.page import PageClient, as_file, serving
from tokenpace import Request, Target
from tokenpace.engine.history.conversations import ChatMessage, Conversation
from tokenpace.engine.hosting.configuration import Hosting
from tokenpace.engine.hosting.limits import Limits, Rate
from tokenpace.ui.web.site import Site

pytestmark = pytest.mark.slow

SECRET, OPERATORS = "zebra7", "walrus9"
READ_THEIR_EVENT = ("action", "inspect", "branch", "opened", "manage", "browse")
ROOMY = {"requests_per_minute": 10_000}


@pytest.fixture
def host(engine, llama, monkeypatch):
    monkeypatch.setattr("tokenpace.ui.web.tabs.compare.tab.PAUSE_S", 0)
    monkeypatch.setattr("tokenpace.ui.web.tabs.evaluate.measurements.DRAWING_PAUSE_S", 0)
    monkeypatch.setattr("tokenpace.engine.measures.bandwidth.measure_bandwidth", lambda: 1e9)
    with contextlib.ExitStack() as stack:

        def host(**limits):
            targets = [Target(str(llama), "cpu"), Target(str(llama), "cpu", "bf16")]
            site = Site(engine, targets, public=True, hosting=Hosting(limits=Limits(**ROOMY | limits)))
            site.served.start()
            wait_until(lambda: all(offer.ready for offer in site.served.named))
            return stack.enter_context(serving(site))

        yield host


def download(client, answer):
    return client.http.get(re.findall(r'"url": "([^"]+)"', answer)[-1]).text


def export(client, **filters):
    return client.http.get("/tokenpace/history.jsonl", params={"filters": json.dumps(filters)}).text


def study(client, button, status, values):
    """Runs one to its end, and gives all that was shown, and the values of a page that has it open."""
    started = client.fire(button, values=values)
    assert "tp-error" not in started, started[started.find("tp-error") :][:400]
    return client.watch_study(started, status)


def test_no_listener_shows_or_changes_what_is_anothers(script, host, engine, llama, roomy_llama, monkeypatch):
    own = engine.generate(Request(target=f"{llama}@cpu", prompt=OPERATORS, workload=OPERATORS))
    own_chat = engine.conversations.save(Conversation(messages=[ChatMessage(role="user", content=OPERATORS)]))
    (private := engine.home / "prompts.txt").write_text(OPERATORS)
    url = host()
    ann, bob = PageClient(url), PageClient(url)
    attached = ann.http.post("/tokenpace/read-file", params={"name": f"{SECRET}.txt"}, content=SECRET).json()
    seen = ann.ask(SECRET, **{"Stop texts": SECRET, "System prompt": SECRET, "Attached to Message": [attached]})
    blind = {"Message to all": SECRET, "tp-blind": True, "Own sampling settings": True, "Stop texts": SECRET}
    compared, comparison = study(ann, "Compare", "tp-writing", blind)
    seen += compared + ann.fire("tp-ballot", "action", comparison, choice="0")
    assert "own settings" in seen
    answered, batch = study(
        ann, "Run batch", "tp-batch-status", {"file": ann.upload(f"{SECRET}.txt", SECRET), "Results as": "CSV"}
    )
    seen += answered + ann.http.get(f"/tokenpace/studies/{batch['Study']}/output").text
    seen += export(ann) + ann.fire("Refresh")
    assert seen.count(SECRET) > 5
    assert "#history/" in seen, "a visitor's own runs are not listed"
    runs, chats = engine.history.list(), engine.conversations.list()
    assert (len(runs), len(chats)) == (5, 2)

    looked_up, find = set(), engine.router.local.placer.library.find
    monkeypatch.setattr(engine.router.local.placer.library, "find", lambda n, *a: looked_up.add(n) or find(n, *a))
    bob.session, answers = ann.session, bob.http.get("/config").text + bob.http.get("/metrics").text
    other = f"{roomy_llama}@cpu"
    words = {"Message": "Hi", "Message to all": "Hi", "Prompts": "Hi", "Prompts to answer": "Hi"}
    words |= {"Measure on": "My prompts", "Repeats": "1", "Workloads": [], "Exact lengths": "8x2"}
    forgeries, sent = [(words, {"action": "page", "offset": 0, "item": "", "reloaded": False})], []
    addresses = [f"tp-address-{tab}" for tab in ("chat", "compare", "evaluate", "batch", "history")]
    for theirs in (runs[-2].id, own.id, chats[0].id, own_chat.id, comparison["Study"], batch["Study"]):
        named = dict.fromkeys([*addresses, "Study", "Saved chat"], theirs)
        ids = dict.fromkeys(["run", "id", "item", "study"], theirs) | {"reloaded": False, "only": "", "choice": "0"}
        ids |= dict.fromkeys(["position", "token", "offset", "index", "turn", "column"], "0")
        values = named | {"Measure on": "A saved chat", "Workloads": []}
        forgeries += [(values, ids | {"action": action}) for action in ("json", "delete")]
    pickers = ["Model", "Model A", "Target model", "Models to try", "Models to time"]
    forgeries += [
        (words | {"Draft model": other}, {"action": "regenerate"}),
        (words | dict.fromkeys(pickers, other), {"action": "regenerate", "target_text": other}),
        ({"file": as_file(private), "Upload": str(private), "Workloads": []}, {"item": "", "reloaded": True}),
    ]
    for values, event in forgeries:
        for listener in bob.listeners:
            reads_event = any(kind in READ_THEIR_EVENT for _, kind in listener["targets"])
            if (call := (listener["id"], bob.fill(listener, values), reads_event and event)) not in sent:
                sent.append(call)
                answers += (answer := bob.call(listener, values, event | {"waiting": []})) + bob.watch(answer)
                answers += download(bob, answer) if "file=" in answer else ""
    answers += export(bob, owner=runs[0].owner) + export(bob, of_visitors=True, owner=None)
    assert "all visitors" in answers
    assert "does not offer that model" in answers
    assert [word for word in (SECRET, OPERATORS) if word in answers] == []
    folders = (llama.parent, engine.home)
    assert [folder for folder in folders if str(folder) in (seen + answers)] == []
    assert looked_up == {str(llama)} and not engine.presets.folder.exists()
    assert engine.history.find(run.id for run in runs).keys() == {run.id for run in runs}
    assert set(chats) <= set(engine.conversations.list())
    assert SECRET in ann.fire("New chat") and SECRET in ann.fire("tp-batch-status", "ended", batch)
    # Whatever a visitor starts, in any tab, is theirs.
    assert {run.kind for run in engine.history.list() if run.owner is None} == {own.kind}


def test_the_public_page_has_nothing_that_manages_the_machine(script, host):
    client = PageClient(host())
    names = " | ".join(str(client.name(number)) for number in client.components)
    assert all(tab in names for tab in ("Chat", "Compare", "Evaluate", "Batch", "History"))
    assert re.findall("tp-inventory|tp-advice|Save |Import|tp-import|Jinja|Tokenizer|Threads", names) == []


def test_each_limit_is_refused_with_its_figure_before_any_work(host, script, roomy_llama):
    url = host(prompt_characters=200, reply_tokens=20, schema_depth=3, batch_replies=2, bench_tokens=99)
    client, hi = PageClient(url), {"Message": "Hi", "Message to all": "Hi"}
    deep = '{"type": "array", "items": {"type": "array", "items": {"type": "array", "items": {}}}}'
    mine = {"Measure on": "My prompts", "Prompts to answer": "a"}
    for button, values, words in [
        ("Send", {"Message": "a" * 201}, "limit is 200"),
        ("Send", hi | {"System prompt": "a" * 200}, "limit is 200"),
        ("Send", hi | {"Attached to Message": [{"file": {"name": "a", "text": "a" * 200}}]}, "limit is 200"),
        ("Send", hi | {"Max tokens": "21"}, "20 tokens"),
        ("Send", hi | {"JSON schema": deep}, "limit is 3"),
        ("Send", hi | {"Chat template": "{{ messages }}"}, "only its own templates"),
        ("Send", hi | {"Draft model": str(roomy_llama)}, "does not offer"),
        ("Compare", hi | {"Max tokens": "21"}, "20 tokens"),
        ("Run batch", {"Prompts": "a\nb\nc"}, "at most 2"),
        ("Send", hi | {"Stop texts": "a" * 200}, "limit is 200"),
        ("Run batch", {"Prompts": "a" * 190, "Replies to each prompt": "2"}, "limit is 99"),
        ("Run batch", {"Sample from no prompt": True, "Replies to each prompt": "3"}, "at most 2"),
        ("Run batch", {"file": client.upload("long.txt", "a" * 201)}, "limit is 200"),
        ("Measure", mine | {"Prompts to answer": "a\nb\nc"}, "at most 2"),
        ("Measure", mine | {"Reply length": "21"}, "20 tokens"),
        ("Run benchmark", {"Workloads": [], "Exact lengths": "8x8"}, "limit is 99"),
        ("Run benchmark", {"Workloads": [], "Exact lengths": "1x21", "Repeats": "1"}, "20 tokens"),
    ]:
        assert words in html.unescape(client.fire(button, values=values)), (button, values)
    assert client.http.post("/gradio_api/upload", files={"files": ("a", b"a" * 1_000_001)}).status_code == 413
    for body, status in [({"max_tokens": 21}, 400), ({"n": 3}, 400), ({"model": f"{roomy_llama}@cpu"}, 404)]:
        assert client.http.post("/v1/completions", json={"model": "llama", "prompt": "a"} | body).status_code == status
    for size, words in ((201, "limit of 200 characters"), (1_000_001, "limit of 1")):
        assert words in client.http.post("/tokenpace/read-file?name=a", content=b"a" * size).json()["error"]
    assert script.steps == 0
    script.reply = [5]
    assert "20 tokens" in client.ask("Hi")


def test_a_visitors_measurements_and_replays_are_their_own(script, host, engine):
    client = PageClient(host())
    client.ask("Hi")
    (run,) = engine.history.list()
    seen = client.watch(client.fire("tp-repeat", "action", action="repeat", run=run.id))
    seen += client.fire("tp-repeat", "ended", {"tp-address-history": run.id})
    seen += client.fire("tp-transcript", "inspect", run=run.id)
    seen += study(client, "Measure", "tp-quality-status", {"Measure on": "My prompts", "Prompts to answer": "Hi"})[0]
    timed, shown = study(
        client, "Run benchmark", "tp-bench-status", {"Workloads": [], "Exact lengths": "8x4", "Repeats": "2"}
    )
    seen += timed + client.http.get(f"/tokenpace/studies/{shown['Study']}/html").raise_for_status().text
    assert [words for words in ("the same reply", "tp-token", "llama@cpu/bf16", "p90") if words not in seen] == []
    assert run.target not in seen
    kinds = {(each.kind, each.owner) for each in engine.history.list()}
    assert kinds == {(kind, run.owner) for kind in ("chat", "repeat", "quality", "bench")}
    assert len(run.owner) == 64 and client.http.cookies["tokenpace-id"] not in run.owner
    assert not any(each.cold for each in engine.history.list(kind="bench"))  # nothing was unloaded
    client.fire("Delete runs…")
    client.fire("tp-transfer", "action", action="delete")
    assert engine.history.count() == 0


def test_the_queue_shows_a_place_and_then_refuses_and_a_new_cookie_resets_no_rate(host, script, monkeypatch):
    monkeypatch.setattr("tokenpace.engine.hosting.limits.Rate", partial(Rate, clock=lambda: 0))  # nothing is refilled
    url = host(queue_length=2, requests_per_minute=3, requests_at_once=1)
    ann, bob, cat = (PageClient(url, **{"X-Forwarded-For": f"192.0.2.{n}"}) for n in (1, 2, 3))
    reached, resume = script.pause_at(1)
    writing = ann.fire("Compare", values={"Message to all": "Hi"})
    assert reached.wait(60)
    assert "1 under way at once" in ann.fire("Send", values={"Message": "Hi"})
    waiting = bob.fire("Send", values={"Message": "Hi"})
    with bob.http.stream("GET", "/" + re.search(r"tokenpace/live/[\w-]+", waiting)[0]) as frames:
        assert any("number 1 in the queue" in line for line in frames.iter_lines())
    refusal = cat.http.post("/v1/completions", json={"model": "llama", "prompt": "a"})
    assert (refusal.status_code, refusal.headers["retry-after"], "queue is full" in refusal.text) == (429, "5", True)
    resume.set()
    ann.watch(writing), bob.watch(waiting)
    answers = []
    while len(answers) < 10 and "3 requests a minute" not in "".join(answers):
        cat.http.cookies.clear()
        cat.http.get("/")
        answers.append(cat.ask("Hi"))
    assert 4 <= len(answers) < 10 and "Hello world." in answers[2]
    refusal = cat.http.post("/v1/completions", json={"model": "llama", "prompt": "a"})
    assert refusal.status_code == 429 and 1 <= int(refusal.headers["retry-after"]) <= 20
    downloads = [cat.http.get(f"/tokenpace/studies/{'0' * 32}/html").status_code for _ in range(3)]
    assert 429 in downloads, "a report is written however often it is asked for"


def test_a_prompts_start_is_reused_only_by_the_same_caller(host, engine):
    url, text = host(), "one two three " * 12
    ann, bob = PageClient(url), PageClient(url)

    def cached(key="none", **body):
        headers = {"Authorization": f"Bearer {key}"}
        ann.http.post(
            "/v1/completions", json={"model": "llama", "prompt": text, "max_tokens": 2, **body}, headers=headers
        )
        return engine.history.list()[0].cached_tokens > 0

    def in_chat(client):
        client.fire("New chat")
        client.ask(text, **{"Raw mode": True, "Max tokens": "2"})
        return engine.history.list()[0].cached_tokens > 0

    assert [in_chat(ann), in_chat(ann), in_chat(bob), cached(), cached()] == [False, True, False, False, False]
    assert [cached(key, prompt_cache_key="k") for key in ("a", "a", "b")] == [False, True, False]


def test_a_chat_survives_a_reload_and_another_browser_does_not_see_it(script, host, visit):
    url = host()
    ann = visit(url)
    expect(ann.text("A shared server")).to_be_visible()
    ann.pick("Model", "llama@cpu/bf16")
    ann.ask(SECRET)
    ann.page.reload()
    expect(ann.replies).to_contain_text("Hello world.")
    expect(ann.picker()).to_contain_text("llama · PyTorch bf16")
    assert ann.page.evaluate("document.cookie") == ""
    ann.open_tab("Compare")
    expect(ann.page.locator("#tp-setup-B .tp-face .tp-note")).to_be_visible()
    ann.page.get_by_placeholder("Ask every column").fill(SECRET)
    ann.button("Compare").click()
    expect(ann.page.locator("#tp-comparison")).to_contain_text("PyTorch bf16")
    bob = visit(ann.page.url)
    expect(bob.text("no such result")).to_be_visible()
    bob.open_tab("Chat")
    expect(bob.text("Chats are saved here")).to_be_visible()
    bob.open_tab("History")
    expect(bob.text("all visitors' together")).to_be_visible()
    assert SECRET not in bob.page.content() and bob.page.locator("#tp-runs a").count() == 0
