import hashlib

import httpx
import pytest
from playwright.sync_api import Error, expect

from tests.support.page import PageClient, serving
from tokenpace import Engine, StorageError
from tokenpace.engine.hosting.configuration import Hosting
from tokenpace.ui.web.site import Site

pytestmark = pytest.mark.slow

# Both happen in one task of the page. Otherwise any request under way could find the login gone before the click.
EXPIRE_AND_CLICK = """button => {
  const logout = new XMLHttpRequest();
  logout.open("POST", "logout", false);
  logout.send();
  button.click();
}"""


@pytest.fixture
def server(engine, targets):
    def server(password="a", engine=engine, **options):
        return serving(
            Site(engine, targets, public=True, hosting=Hosting(users={"ann": password, "bob": "b"})), **options
        )

    return server


def log_in(url):
    return httpx.post(f"{url}/login", data={"name": "ann", "password": "a"}).headers["set-cookie"].partition(";")[0]


def opens(url, cookie):
    return httpx.get(f"{url}/v1/models", headers={"Cookie": cookie}).status_code == 200


def log_out(url, cookie):
    return httpx.post(f"{url}/logout", headers={"Cookie": cookie})


def test_log_out_ends_that_cookie_for_good_and_no_other(server, monkeypatch):
    monkeypatch.setattr("tokenpace.ui.server.callers.RECHECK_S", 0)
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

    monkeypatch.setattr("tokenpace.ui.server.callers.RECHECK_S", 0)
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


def test_drafts_outlive_a_login_and_a_server_but_never_reach_the_next_user(server, browser, script):
    try:
        check_drafts_across_logins(server, browser)
    except Error as error:  # Chromium itself has crashed on the way to the login page. Any other failure stands.
        if "Page crashed" not in error.message:
            raise
        check_drafts_across_logins(server, browser)


def check_drafts_across_logins(server, browser):
    def enter(page, name):
        page.get_by_label("Name").fill(name)
        page.get_by_label("Password").fill(name[0])
        page.get_by_role("button", name="Log in").click()
        page.wait_for_function("window.tokenpace?.identified && location.hash")

    def stored(page):
        return page.evaluate("JSON.stringify(sessionStorage)")

    with browser.new_context() as context:
        page, other = context.new_page(), context.new_page()
        banner, message = page.locator("#tp-connection"), page.get_by_placeholder("Type a message")
        with server() as url:
            other.goto(f"{url}/#batch")
            enter(other, "ann")
            other.get_by_label("Prompts", exact=False).locator("visible=true").first.fill("Ann's batch")
            page.goto(url)
            expect(page.locator(".tp-face .tp-note").first).to_be_visible()
        message.fill("Ann's question")
        message.press("Enter")
        expect(banner).to_contain_text("does not answer")
        with server(port=httpx.URL(url).port):
            expect(banner).to_be_hidden()
            expect(page.locator(".tp-face .tp-note").first).to_be_visible()
            expect(message).to_have_value("Ann's question")
            page.get_by_role("button", name="Send", exact=True).evaluate(EXPIRE_AND_CLICK)
            enter(page, "ann")
            expect(message).to_have_value("Ann's question")
            message.press("Enter")
            expect(page.locator(".tp-assistant")).to_contain_text("Hello world.")
            message.fill("Ann's draft")
            assert "Ann's batch" in stored(other)

            other.goto(f"{url}/health")  # a tab that misses the Log out
            second = context.new_page()
            second.goto(url)
            second.get_by_role("button", name="Log out").click()
            expect(page.get_by_label("Password")).to_be_visible()
            assert "Ann" not in stored(page) + page.url
            enter(second, "bob")
            other.goto(f"{url}/#batch")
            other.wait_for_function(
                "sessionStorage['tokenpace-user'] === '\"bob\"' && 'tokenpace-item-batch' in sessionStorage"
            )
            assert "Ann" not in stored(other) + other.content()
