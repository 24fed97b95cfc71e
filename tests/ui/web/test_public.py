"""Public mode, through the real routes and with values that no browser would send."""

import contextlib
import html
import re

import pytest
from playwright.sync_api import expect

from tests.support import wait_until
from tests.support.page import PageClient, as_file, serving
from tokenpace import Request, Target
from tokenpace.engine.history.conversations import ChatMessage, Conversation
from tokenpace.engine.hosting.configuration import Hosting
from tokenpace.engine.hosting.limits import Limits
from tokenpace.ui.web.site import Site

SECRET, OPERATORS = "zebra7", "walrus9"
ROOMY = {"requests_per_minute": 10_000}


@pytest.fixture
def host(engine, llama, monkeypatch):
    monkeypatch.setattr("tokenpace.ui.web.tabs.compare.session.SETTLE_S", 0)
    monkeypatch.setattr("tokenpace.ui.web.tabs.evaluate.bench.DRAWING_PAUSE_S", 0)
    monkeypatch.setattr("tokenpace.engine.studies.bench.bandwidth.measure_bandwidth", lambda: 1e9)
    with contextlib.ExitStack() as stack:

        def host(**limits):
            targets = [Target(str(llama), "cpu"), Target(str(llama), "cpu", "bf16")]
            site = Site(engine, targets, public=True, hosting=Hosting(limits=Limits(**ROOMY | limits)))
            wait_until(lambda: all(offer.ready for offer in site.served.offers))
            return stack.enter_context(serving(site))

        yield host


def download(client, answer):
    return client.http.get(re.findall(r'"url": "([^"]+)"', answer)[-1]).text


def test_no_listener_shows_or_changes_what_is_anothers(script, host, engine, llama, roomy_llama, monkeypatch):
    own = engine.generate(Request(target=f"{llama}@cpu", prompt=OPERATORS, workload=OPERATORS))
    own_chat = engine.conversations.save(Conversation(messages=[ChatMessage(role="user", content=OPERATORS)]))
    (private := engine.home / "prompts.txt").write_text(OPERATORS)
    url = host()
    ann, bob = PageClient(url), PageClient(url)
    seen = ann.ask(SECRET, **{"Stop texts": SECRET, "System prompt": SECRET})
    blind = {"Message to all": SECRET, "Blind": True, "Use these for A": True, "Stop texts": SECRET}
    seen += ann.watch(ann.fire("Compare", values=blind)) + ann.fire("tp-compared", "action", choice="0")
    assert "llama@cpu/fp32 (own settings)" in seen
    seen += (batch := ann.fire("Run batch", values={"file": ann.upload(f"{SECRET}.txt", SECRET)}))
    seen += download(ann, batch) + download(ann, ann.fire("Export runs")) + ann.fire("Refresh")
    assert seen.count(SECRET) > 5 and "Your runs" in seen
    runs, chats = engine.history.list(), engine.conversations.list()
    assert (len(runs), len(chats)) == (5, 2)

    looked_up, find = set(), engine.router.local.placer.library.find
    monkeypatch.setattr(engine.router.local.placer.library, "find", lambda n, *a: looked_up.add(n) or find(n, *a))
    bob.session, answers = ann.session, bob.http.get("/config").text + bob.http.get("/metrics").text
    other = f"{roomy_llama}@cpu"
    words = {"Message": "Hi", "Message to all": "Hi", "Prompts": "Hi", "Prompts to answer": "Hi"}
    words |= {"Measure on": "My prompts", "Repeats": "1", "Workloads": [], "Exact lengths": "8x2"}
    forgeries, sent = [(words, {"action": "page", "offset": 0})], []
    for run, chat in ((runs[-2], chats[0]), (own, own_chat)):
        ids = {"run": run.id, "id": chat.id, "position": 0, "token": 5, "offset": 0, "index": 0, "choice": "0"}
        forgeries += [
            (
                {None: chat.id, "Saved chat": chat.id, "Measure on": "A saved chat", "Workloads": []},
                ids | {"action": action},
            )
            for action in ("open", "delete")
        ]
    forgeries += [
        (words | {"Draft model": other, "Draft target": other}, {"action": "regenerate"}),
        (words | {"dropdown": other, "Targets": other}, {"action": "regenerate"}),
        ({"file": as_file(private), "Measure on": "My prompts", "Workloads": []}, {}),
    ]
    for values, event in forgeries:
        for listener in bob.listeners:
            reads_event = any(kind in ("action", "inspect", "branch") for _, kind in listener["targets"])
            if (call := (listener["id"], bob.fill(listener, values), reads_event and event)) not in sent:
                sent.append(call)
                answers += (answer := bob.call(listener, values, event)) + bob.watch(answer)
                answers += download(bob, answer) if "file=" in answer else ""
    assert "all visitors" in answers
    assert "does not offer that model" in answers
    assert [word for word in (SECRET, OPERATORS) if word in answers] == []
    folders = (llama.parent, engine.home)
    assert [folder for folder in folders if str(folder) in (seen + answers)] == []
    assert looked_up == {str(llama)} and not engine.presets.folder.exists()
    assert engine.history.find(run.id for run in runs).keys() == {run.id for run in runs}
    assert set(chats) <= set(engine.conversations.list())
    assert SECRET in ann.fire("tp-live", "ended")
    # Whatever a visitor starts, in any tab, is theirs.
    assert {run.kind for run in engine.history.list() if run.owner is None} == {own.kind}


def test_the_public_page_has_nothing_that_manages_the_machine(script, host):
    client = PageClient(host())
    names = " | ".join(str(client.name(number)) for number in client.components)
    assert all(tab in names for tab in ("Chat", "Compare", "Quality", "Batch", "Benchmark", "History"))
    assert re.findall("Models|Advisor|Save |Import|tp-import|Jinja|Tokenizer|Threads|KV cache", names) == []


def test_each_limit_is_refused_with_its_figure_before_any_work(host, script, roomy_llama):
    url = host(prompt_characters=200, reply_tokens=20, schema_depth=3, batch_replies=2, bench_tokens=99)
    client, hi = PageClient(url), {"Message": "Hi", "Message to all": "Hi"}
    deep = '{"type": "array", "items": {"type": "array", "items": {"type": "array", "items": {}}}}'
    mine = {"Measure on": "My prompts", "Prompts to answer": "a"}
    for button, values, words in [
        ("Send", {"Message": "a" * 201}, "limit is 200"),
        ("Send", hi | {"System prompt": "a" * 200}, "limit is 200"),
        ("Send", hi | {"Max tokens": "21"}, "20 tokens"),
        ("Send", hi | {"JSON schema": deep}, "limit is 3"),
        ("Send", hi | {"Chat template": "{{ messages }}"}, "only its own templates"),
        ("Send", hi | {"Draft model": str(roomy_llama)}, "does not offer"),
        ("Run batch", {"Prompts": "a\nb\nc"}, "at most 2"),
        ("Send", hi | {"Stop texts": "a" * 200}, "limit is 200"),
        ("Run batch", {"Prompts": "a" * 190, "Samples": "2"}, "limit is 99"),
        ("Run batch", {"Samples": "3"}, "at most 2"),
        ("Run batch", {"file": client.upload("long.txt", "a" * 201)}, "limit is 200"),
        ("Measure", mine | {"Prompts to answer": "a\nb\nc"}, "at most 2"),
        ("Measure", mine | {"Reply length": "21"}, "20 tokens"),
        ("Run benchmark", {"Workloads": [], "Exact lengths": "8x8"}, "limit is 99"),
        ("Run benchmark", {"Workloads": [], "Exact lengths": "1x21", "Repeats": "1"}, "20 tokens"),
    ]:
        assert words in html.unescape(client.fire(button, values=values)), (button, values)
    client.watch(client.fire("Compare", values=hi | {"Max tokens": "21"}))
    assert "20 tokens" in client.fire("tp-compared", "ended")
    assert client.http.post("/gradio_api/upload", files={"files": ("a", b"a" * 1_000_001)}).status_code == 413
    for body, status in [({"max_tokens": 21}, 400), ({"n": 3}, 400), ({"model": f"{roomy_llama}@cpu"}, 404)]:
        assert client.http.post("/v1/completions", json={"model": "llama", "prompt": "a"} | body).status_code == status
    assert script.steps == 0
    script.reply = [5]
    assert "20 tokens" in client.ask("Hi")


def test_a_visitors_measurements_and_replays_are_their_own(script, host, engine):
    client = PageClient(host())
    client.ask("Hi")
    (run,) = engine.history.list()
    seen = client.fire("tp-runs", "action", action="open", run=run.id) + client.fire("Repeat with its settings")
    seen += client.fire("tp-transcript", "inspect", run=run.id)
    seen += client.fire("Measure", values={"Measure on": "My prompts", "Prompts to answer": "Hi"})
    seen += client.fire("Run benchmark", values={"Workloads": [], "Exact lengths": "8x4", "Repeats": "2"})
    assert all(words in seen for words in ("the same reply", "tp-token", "llama@cpu/bf16", "p90"))
    assert run.target not in seen + download(client, seen)
    kinds = {(each.kind, each.owner) for each in engine.history.list()}
    assert kinds == {(kind, run.owner) for kind in ("chat", "repeat", "quality", "bench")}
    assert len(run.owner) == 64 and client.http.cookies["tokenpace-id"] not in run.owner
    assert not any(each.cold for each in engine.history.list(kind="bench"))  # nothing was unloaded
    client.fire("Delete runs…")
    client.fire("tp-transfer", "action", action="delete")
    assert engine.history.count() == 0


def test_the_queue_shows_a_place_and_then_refuses_and_a_new_cookie_resets_no_rate(host, script):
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
    ann.choose("Model", "llama@cpu/bf16")
    ann.ask(SECRET)
    ann.page.reload()
    expect(ann.replies).to_contain_text("Hello world.")
    expect(ann.field("Model")).to_have_value("llama@cpu/bf16")
    assert ann.page.evaluate("document.cookie") == ""
    bob = visit(url)
    expect(bob.text("Chats are saved here")).to_be_visible()
    bob.open_tab("History")
    expect(bob.text("1 run, from")).to_be_visible()
    assert SECRET not in bob.page.content() and bob.button("Open").count() == 0
