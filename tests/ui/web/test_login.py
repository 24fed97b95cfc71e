import hashlib

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.page import PageClient, serving
from tokenpace import Engine, StorageError
from tokenpace.engine.hosting.configuration import Hosting
from tokenpace.ui.web.site import Site


@pytest.fixture
def server(engine, targets):
    def server(password="a", engine=engine, **options):
        return serving(Site(engine, targets, public=True, hosting=Hosting(users={"ann": password})), **options)

    return server


def log_in(url):
    return httpx.post(f"{url}/login", data={"name": "ann", "password": "a"}).headers["set-cookie"].partition(";")[0]


def opens(url, cookie):
    return httpx.get(f"{url}/v1/models", headers={"Cookie": cookie}).status_code == 200


def log_out(url, cookie):
    return httpx.post(f"{url}/logout", headers={"Cookie": cookie})


def test_log_out_ends_that_cookie_for_good_and_no_other(server, monkeypatch):
    monkeypatch.setattr("tokenpace.ui.server.login.RECHECK_S", 0)
    with server(with_page=False) as url, Engine() as other, server(engine=other, with_page=False) as replica:
        laptop, phone = log_in(url), log_in(url)
        assert opens(url, laptop) and opens(replica, laptop)
        assert log_out(url, laptop).is_redirect
        assert [opens(at, cookie) for at in (url, replica) for cookie in (laptop, phone)] == [False, True] * 2
    with Engine() as restarted, server(engine=restarted, with_page=False) as url:
        assert [opens(url, cookie) for cookie in (laptop, phone, phone[:-9], phone.replace("|", "|x"))] == [0, 1, 0, 0]
    with server("changed", with_page=False) as url:
        assert not opens(url, phone)


def test_a_failing_database_locks_nobody_out_and_never_fakes_a_log_out(server, engine, monkeypatch):
    def fail(*arguments):
        raise StorageError("The database cannot be used.")

    monkeypatch.setattr("tokenpace.ui.server.login.RECHECK_S", 0)
    with server(with_page=False) as url:
        before = log_in(url)
        for method in ("open", "is_open", "close"):
            monkeypatch.setattr(engine.logins, method, fail)
        during = log_in(url)
        assert opens(url, before) and opens(url, during)
        refused = log_out(url, before)
        assert (refused.status_code, "still logged in" in refused.text) == (503, True)
        assert log_out(url, during).is_redirect and not opens(url, during)


def test_the_first_releases_cookie_names_the_same_visitor(engine, targets, script):
    token = "A" * 43
    with serving(Site(engine, targets, public=True)) as url:
        PageClient(url, Cookie=f"tokenpace-id={token}").ask("Hi")
    assert [run.owner for run in engine.history.list()] == [hashlib.sha256(f"cookie\0{token}".encode()).hexdigest()]


def test_a_page_says_when_its_login_or_its_server_has_gone_and_keeps_the_text(server, browser, script):
    def enter():
        page.get_by_label("Name").fill("ann")
        page.get_by_label("Password").fill("a")
        page.get_by_role("button", name="Log in").click()

    with browser.new_context() as context:
        page = context.new_page()
        banner, message = page.locator("#tp-connection"), page.get_by_placeholder("Type a message")
        with server() as url:
            page.goto(url)
            enter()
            message.fill("Typed before the login ended")
            context.request.post(f"{url}/logout")  # as in another tab
            message.press("Enter")
            expect(banner).to_contain_text("no longer logged in")
            banner.get_by_role("button", name="Log in").click()
            enter()
            expect(message).to_have_value("Typed before the login ended")
        message.fill("Typed while it was down")
        message.press("Enter")
        expect(banner).to_contain_text("does not answer")
        expect(message).to_have_value("Typed while it was down")
        with server(port=httpx.URL(url).port):
            expect(banner).to_be_hidden()
            expect(message).to_have_value("Typed while it was down")
            message.press("Enter")
            expect(page.locator(".tp-assistant")).to_contain_text("Hello world.")
