import os
import re
import signal
import socket
from unittest import mock

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.requests import HTTPConnection

from tests.support import start_command, wait_until
from tests.support.page import PageClient, as_file, serving
from tokenpace import Target
from tokenpace.engine.hosting.configuration import Hosting
from tokenpace.ui.server import app
from tokenpace.ui.server.callers import address_of
from tokenpace.ui.web.gradio_compat import leftovers
from tokenpace.ui.web.site import Site

HI = {"model": "roomy", "prompt": "Hi", "max_tokens": 1}
CROSS_SITE = {"Sec-Fetch-Site": "cross-site"}


@pytest.fixture
def targets(roomy_llama):
    return [Target(str(roomy_llama), "cpu")]


@pytest.mark.slow
def test_on_loopback_no_other_website_and_no_path_gets_through(engine, targets, script, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))  # the worst case: the data folder lies in Gradio's own
    with serving(Site(engine, targets), hosts={"127.0.0.1"}) as url:
        client = PageClient(url)
        http, gets = client.http, ["/", "/config", "/metrics", "/v1/models", "/gradio_api/heartbeat/a"]
        posts = ["/gradio_api/run/predict", "/gradio_api/queue/join", "/gradio_api/upload", "/v1/completions"]
        origins = [{"Origin": origin} for origin in ("https://other.invalid", "null", "http://127.0.0.1:1")]
        for headers in [*origins, CROSS_SITE, {"Sec-Fetch-Site": "same-site"}, {"Host": "other.invalid"}]:
            answers = [http.get(route, headers=headers) for route in gets]
            answers += [http.request(m, route, headers=headers) for route in posts for m in ("POST", "OPTIONS")]
            assert {answer.status_code for answer in answers} == {400 if "Host" in headers else 403}
        linked = http.get("/", headers=CROSS_SITE | {"Sec-Fetch-Dest": "document"})
        assert (linked.status_code, linked.headers["content-security-policy"]) == (200, "frame-ancestors 'self'")
        assert http.get("/", headers=CROSS_SITE | {"Sec-Fetch-Dest": "iframe"}).status_code == 403

        assert "Hello world." in client.ask("Hi")
        (prompts := engine.home / "prompts.txt").write_text("walrus9")
        uploaded = client.upload("mine.txt", "Hi")["path"]
        assert http.get(f"/gradio_api/file={uploaded}").text == "Hi"
        for path in (prompts, "home/prompts.txt", f"{uploaded}/%2e%2e/%2e%2e/home/prompts.txt", f"{url}/health"):
            for route in ("file=", "file/", "proxy="):
                assert http.get(f"/gradio_api/{route}{path}").status_code == 403
            assert "walrus9" not in client.fire("Run batch", values={"file": as_file(path)})
        assert [run.kind for run in engine.history.list()] == ["chat"]


@pytest.mark.slow
def test_a_login_guards_every_route_and_is_the_same_visitor_anywhere(engine, targets, script):
    hosting = Hosting(users={"ann": "a:1", "bob": "b"}, proxy=True)
    with serving(Site(engine, targets, public=True, hosting=hosting), api_key="sesame") as url:
        http = httpx.Client(base_url=url, timeout=60, verify=False)

        def log_in(name, password, **headers):
            http.cookies.clear()
            return http.post("/login", data={"name": name, "password": password}, headers=headers)

        assert "Log in" in http.get("/").text and http.get("/health").is_success
        closed = [http.get(route) for route in ("/config", "/metrics", "/v1/models", "/tokenpace/live/a")]
        assert {answer.status_code for answer in [*closed, log_in("ann", "b"), log_in("nobody", "")]} == {401}
        framed = log_in("ann", "a:1", **{"X-Forwarded-Proto": "https"}).headers["set-cookie"]
        assert "HttpOnly; SameSite=None; Secure; Partitioned" in framed
        anns = [log_in("ann", "a:1").headers["set-cookie"].partition(";")[0] for _ in range(2)]
        bobs = log_in("bob", "b").headers["set-cookie"].partition(";")[0]
        PageClient(url, Cookie=anns[0]).ask("zebra7")
        assert ["zebra7" in PageClient(url, Cookie=cookie).fire("New chat") for cookie in (anns[1], bobs)] == [1, 0]
        assert http.get("/config", headers={"Cookie": bobs.replace("bob", "ann")}).status_code == 401
        assert http.post("/logout").is_redirect and http.get("/config").status_code == 401
        for key, status in [("ann:a:1", 200), ("sesame", 200), ("ann:b", 401)]:
            answer = http.post("/v1/completions", json=HI, headers={"Authorization": f"Bearer {key}"})
            assert answer.status_code == status
        by_key, by_login, in_chat = (run.owner for run in engine.history.list())
        assert by_key != by_login == in_chat
        wrong = {"Authorization": "Bearer wrong"}
        assert {http.get("/v1/models", headers=wrong).status_code for _ in range(20)} == {401, 429}
        assert 429 in {log_in("ann", "guess").status_code for _ in range(20)}


@pytest.mark.slow
def test_the_command_is_public_on_a_space_and_prepares_the_configured_targets(llama, tmp_path):
    (config := tmp_path / "space.toml").write_text(f"[serve]\ntargets = ['{llama}@cpu', './absent']")
    env = {"SPACE_ID": "owner/name", "TOKENPACE_CONFIG": str(config), "TOKENPACE_LIMIT_REPLY_TOKENS": "7"}
    with start_command("serve", "--port", 0, env=env) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"http://[\d.:]+", line)))
            client = PageClient(url, Host="owner-name.hf.space")
            assert wait_until(lambda: client.http.get("/v1/models").json()["data"])
            assert "Models" not in map(client.name, client.components)
            assert client.http.post("/v1/completions", json=HI | {"model": "absent"}).status_code == 503
            assert client.http.post("/v1/completions", json=HI | {"model": "llama"}).is_success
            loads = [each for each in client.listeners if "load" in [kind for _, kind in each["targets"]]]
            shown = "".join(client.call(listener, {}, {}) for listener in loads)
            assert all(words in shown for words in ("disk is temporary", "reply 7 tokens", "could not be prepared"))
            started = client.fire("Run batch", values={"file": client.upload("a.txt", "Hi")})
            client.watch_study(started, "tp-batch-status")
            assert "Finished: 1 of 1" in client.fire("tp-address-batch", "opened", item="", reloaded=False)
            framed = client.http.get("/", headers=CROSS_SITE | {"Sec-Fetch-Dest": "iframe"})
            assert framed.is_success and "content-security-policy" not in framed.headers
        finally:
            process.send_signal(signal.SIGINT)
            log = process.communicate(timeout=60)[1]
    assert "Traceback" not in log


@pytest.mark.parametrize(
    ("variables", "public", "guarded"),
    [
        ({"TOKENPACE_PROXY": "1"}, None, True),
        ({"TOKENPACE_PROXY": "1"}, False, True),
        ({"TOKENPACE_PROXY": "1"}, True, False),
        ({"SPACE_ID": "owner/name"}, None, False),
        ({"SPACE_ID": "owner/name"}, False, True),
        ({}, None, False),
    ],
)
def test_the_key_guards_the_page_on_a_network_unless_it_is_meant_for_strangers(
    engine, monkeypatch, variables, public, guarded
):
    def create_app(*arguments, key_guards_page):
        raise StopIteration(key_guards_page)

    monkeypatch.setattr(app, "create_app", create_app)
    monkeypatch.setattr(leftovers, "keep_less", lambda cache: None)
    with mock.patch.dict(os.environ, variables), pytest.raises(StopIteration) as made:
        app.run_server(engine, [], "127.0.0.1", 0, False, print, "sesame", public)
    assert made.value.value is guarded


@pytest.mark.slow
def test_a_page_behind_the_key_keeps_its_visitors_and_their_files_apart(engine, targets, script):
    def enter(key):
        return httpx.post(f"{url}/login", data={"password": key})

    def visitor():
        return PageClient(url, Cookie=f"{enter('sesame').headers['set-cookie'].partition(';')[0]}; {next(ids)}")

    ids, site = (f"tokenpace-id={letter * 43}" for letter in "AB"), Site(engine, targets, public=True)
    with serving(site, api_key="sesame", key_guards_page=True) as url:
        assert "API key" in httpx.get(url).text
        assert {httpx.get(url + route).status_code for route in ("/config", "/metrics", "/v1/models")} == {401}
        assert enter("sesam").status_code == 401
        for headers in ({"Authorization": "Bearer sesame"}, {"x-api-key": "sesame"}):
            assert all(httpx.get(url + route, headers=headers).is_success for route in ("/metrics", "/v1/models"))
        ann, bob = visitor(), visitor()
        assert ann.http.get("/v1/models").status_code == 401, "the page's cookie is no API key"
        mine = ann.upload("n" * 200 + ".txt", "walrus9")
        link = f"/gradio_api/file={mine['path']}"
        assert ann.http.get(link).text == "walrus9"
        assert bob.http.get(link).status_code == 403, "an upload opens for another visitor"
        call = {"data": [mine], "fn_index": 0, "session_hash": "a"}
        assert bob.http.post("/gradio_api/run/predict", json=call).status_code == 403, "another's upload is an input"


@pytest.mark.slow
def test_a_stalled_body_is_given_up(engine, targets, monkeypatch):
    monkeypatch.setattr("tokenpace.ui.server.gate.BODY_WAIT_S", 0.1)
    with serving(Site(engine, targets, public=True)) as url:
        for route in ("/v1/completions", "/gradio_api/run/predict"):
            with socket.create_connection(("127.0.0.1", httpx.URL(url).port), 60) as stalled:
                head = f"POST {route} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: 9"
                stalled.sendall(f"{head}\r\n\r\n".encode())
                assert stalled.recv(12) == b"HTTP/1.1 408"


def test_old_uploads_and_their_folders_are_swept(tmp_path):
    (folder := tmp_path / "empty").mkdir()
    (old := tmp_path / "old").touch(), (tmp_path / "new").touch()
    os.utime(old, (0, 0)), os.utime(folder, (0, 0))
    leftovers.sweep(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


def address(forwarded, proxy=True):
    headers = [(b"x-forwarded-for", forwarded.encode())]
    return address_of(HTTPConnection({"type": "http", "headers": headers, "client": ("10.0.0.9", 1)}), proxy)


@settings(max_examples=40)
@given(st.text() | st.ip_addresses().map(str))
def test_a_client_cannot_choose_its_address(claimed):
    assert address(f"{claimed}, 10.0.0.1") == "10.0.0.1"
    with mock.patch.dict(os.environ, SPACE_ID="owner/name"):
        assert address(f"{claimed}, 11.2.3.4:80, 10.0.0.1") == "11.2.3.4"
    assert address(claimed, proxy=False) == "10.0.0.9"


@pytest.mark.parametrize("pair", [("2a00:1:2:3::1", "[2a00:1:2:3:ffff::2]:443"), ("::ffff:11.2.3.4", "11.2.3.4")])
def test_one_subscriber_has_one_address(pair):
    assert address(pair[0]) == address(pair[1]) != address("2a00:1:2:4::1")
