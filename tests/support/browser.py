"""What a person does on the page."""

import base64
import contextlib
import mimetypes

from playwright.sync_api import Error, expect

WIDE, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 720}


class Visitor:
    def __init__(self, browser, url, **options):
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        self.page = page = context.new_page()
        self.faults = []
        self._own = url.partition("#")[0]
        page.on("request", self._check)
        page.on("pageerror", lambda error: self.faults.append(error.stack))
        page.on(
            "dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else self.faults.append(dialog.message)
        )
        page.goto(url)
        page.wait_for_function("window.tokenpace && location.hash")
        if "#" not in url:
            expect(page.locator(".tp-face .tp-note").first).to_be_visible()
        self.replies = page.locator("#tp-transcript .tp-assistant")
        self.live = page.locator("#tp-live")
        self.message = page.get_by_placeholder("Type a message")

    def _check(self, request):
        if not request.url.startswith((self._own, "blob:", "data:")):
            self.faults.append(f"fetched {request.url}")

    def record_server_messages(self):
        """Returns a function that gives all that the server has sent since, streams included."""
        session, chunks = self.page.context.new_cdp_session(self.page), []
        session.send("Network.enable")

        def follow(event):
            with contextlib.suppress(Error):  # it has ended already
                chunks.append(
                    session.send("Network.streamResourceContent", {"requestId": event["requestId"]})["bufferedData"]
                )

        session.on("Network.requestWillBeSent", follow)
        session.on("Network.dataReceived", lambda event: chunks.append(event.get("data", "")))
        return lambda: b"".join(map(base64.b64decode, chunks)).decode(errors="replace")

    def send(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def ask(self, text):
        count = self.replies.count()
        self.send(text)
        expect(self.replies).to_have_count(count + 1, timeout=300_000)
        return self.replies.last

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def answer_to(self, button):
        """A block that ends once the server has answered that button, for when nothing on the page need change."""
        find = "name => gradio_config.components.filter(each => each.props.value === name).map(each => each.id)"
        ids = self.page.evaluate(find, button)
        return self.page.expect_response(
            lambda answer: "/run/predict" in answer.url and answer.request.post_data_json.get("trigger_id") in ids
        )

    def upload(self, path):
        """Gives a file to the study's form, and waits until it has arrived."""
        self.page.locator(".tp-upload:visible input[type=file]").set_input_files(path)
        expect(self.page.locator(".tp-upload:visible .file-preview")).to_contain_text(path.stem)

    def field(self, label):
        """Once it can be typed in: a frame after Gradio first draws a field, it sets its value again."""
        field = self.page.get_by_label(label).locator("visible=true").first
        field.evaluate("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return field

    def unfold(self, title):
        accordions = self.page.locator("button.label-wrap:visible", has=self.page.get_by_text(title, exact=True))
        fold = accordions.or_(self.page.locator("summary:visible").get_by_text(title, exact=True))
        if not fold.evaluate("fold => fold.matches('.open, [open] > summary')"):
            fold.click()

    def inspect(self, reply, what="Inspect tokens"):
        """Returns the dialog. `what` can also be "Exact prompt"."""
        if not reply.locator(".tp-details").is_visible():
            reply.get_by_role("button", name="Details").click()
        reply.get_by_role("button", name=what).click()
        return self.page.locator(".tp-inspector[open]")

    def reload(self):
        self.page.reload()
        self.page.wait_for_function("document.querySelector('.tp-face .tp-note') || !location.hash.startsWith('#chat')")

    def choose(self, label, option):
        box = self.page.get_by_label(label, exact=True).locator("visible=true")
        if box.evaluate("box => box.tagName") == "SELECT":
            box.select_option(option)
        else:
            box.click()
            self.page.get_by_role("option", name=option, exact=True).click()

    def picker(self, label="Model"):
        return self.page.locator(".tp-pick:visible", has=self.page.get_by_text(f"{label}:", exact=True))

    def pick(self, label, target):
        """Types a model or a whole target into a picker; in public, chooses the offer of that name."""
        self.picker(label).click()
        menu = self.page.locator(".tp-menu:popover-open")
        if menu.get_by_label("Find a model").count():
            menu.get_by_label("Find a model").fill(str(target))
            self.page.keyboard.press("Enter")
            if menu.count():
                self.page.keyboard.press("Escape")
        else:
            menu.get_by_text(str(target), exact=True).first.click()

    def attach(self, **files):
        """Attaches files by name, with _ for the dot, and returns the chips of all that wait."""
        names = {name.replace("_", "."): data for name, data in files.items()}
        chosen = [{"name": n, "mimeType": mimetypes.guess_type(n)[0] or "", "buffer": d} for n, d in names.items()]
        self.page.locator(".tp-composer:visible input[type=file]").set_input_files(chosen)
        return self.page.locator(".tp-composer:visible .tp-chip")

    def new_chat(self):
        """Starts a chat with an empty box and the settings that a first visit has."""
        with self.answer_to("New chat"):
            self.button("New chat").click()
        expect(self.page.locator("#tp-transcript .tp-message")).to_have_count(0)
        self.message.fill("")
        self.field("System prompt").fill("")
        self.field("Raw mode").uncheck()
        for tools in self.page.get_by_label("Tools").locator("visible=true").all():
            tools.fill("")
        self.field("Sampling preset").select_option(index=0)

    def open_tab(self, name):
        self.page.get_by_role("tab", name=name).click()

    def text(self, text):
        return self.page.get_by_text(text).locator("visible=true").first


class Stage:
    """A server on scripted models, and a page that stays loaded from test to test. Its forms keep what was typed."""

    def __init__(self, browser, engine, scripts, url):
        self.engine, self.scripts, self.script, self.url = engine, scripts, scripts["fp32"], url
        self._browser, self._visitor = browser, None

    def open(self, address="#chat"):
        if self._visitor is None:
            self._visitor = Visitor(self._browser, f"{self.url}/{address}", viewport=WIDE, timezone_id="Asia/Tokyo")
        else:
            self._visitor.page.evaluate("address => { location.hash = address }", address)
        return self._visitor

    def reset(self):
        engine = self.engine
        for script in self.scripts.values():
            script.reply, script.before_step = "Hello world.", lambda position: None
        for status in engine.studies.list():
            engine.studies.delete(status.id)
        for chat in engine.conversations.list():
            engine.conversations.delete(chat.id)
        engine.history.delete(engine.history.ids())
        if self._visitor:
            self._visitor.page.set_viewport_size(WIDE)
            faults, self._visitor.faults[:] = list(self._visitor.faults), []
            assert faults == [], "the page raised an error, or fetched from elsewhere"

    def close(self):
        if self._visitor:
            self._visitor.page.context.close()
