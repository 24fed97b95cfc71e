"""The page as a program sees it: Gradio's routes, with any values at all."""

import contextlib
import json
import re
import socket
import threading
import uuid

import httpx
import uvicorn

from tokenpace.ui.server.app import create_app
from tokenpace.ui.wording.problems import LABELS


@contextlib.contextmanager
def serving(site, port=0, **options):
    with site, socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms for an ACK
        app = create_app(site, **options)
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


class PageClient:
    def __init__(self, url, **headers):
        self.http = httpx.Client(base_url=url, timeout=60, headers=headers, verify=False)
        self.session = uuid.uuid4().hex
        self.http.get("/")
        config = self.http.get("/config").json()
        self.components = {component["id"]: component for component in config["components"]}
        self.listeners = [listener for listener in config["dependencies"] if listener["backend_fn"]]

    def name(self, number):
        props = self.components.get(number, {}).get("props", {})
        is_button = self.components.get(number, {}).get("type") == "button"
        return props["value"] if is_button else props.get("elem_id") or props.get("label")

    def fire(self, name, event="click", values=None, **event_data):
        """All that the server answers when the component of that name raises the event."""
        listeners = [
            listener
            for listener in self.listeners
            if any((self.name(number), kind) == (name, event) for number, kind in listener["targets"])
        ]
        assert listeners, f"nothing listens to {name}.{event}"
        return "".join(self.call(listener, values or {}, event_data, follow=True) for listener in listeners)

    def fill(self, listener, values):
        """`values` are by label, or by kind of component."""
        typed = {field: values[label] for field, label in LABELS.items() if label in values}
        values = {"Sampling settings": json.dumps(typed)} | values
        inputs = [self.components[number] for number in listener["inputs"]]
        return [values.get(self.name(c["id"]), values.get(c["type"], c["props"].get("value"))) for c in inputs]

    def call(self, listener, values, event_data, follow=False):
        data = self.fill(listener, values)
        body = {"data": data, "event_data": event_data, "fn_index": listener["id"], "session_hash": self.session}
        response = self.http.post(f"/gradio_api/{'queue/join' if listener['queue'] else 'run/predict'}", json=body)
        lines = [response.text]
        if listener["queue"] and response.is_success:
            events = self.http.get("/gradio_api/queue/data", params={"session_hash": self.session}).text
            lines = [line.removeprefix("data: ") for line in events.split("\n") if line]
        answer = "".join(json.dumps(json.loads(line), ensure_ascii=False) for line in lines)
        later = [other for other in self.listeners if follow and other["trigger_after"] == listener["id"]]
        return answer + "".join(self.call(other, values, {}, follow) for other in later)

    def watch(self, answer):
        """Follows the live area in an answer to its end."""
        key = answer.partition("tokenpace/live/")[2].partition("\\")[0]
        return self.http.get(f"/tokenpace/live/{key}").text if key else ""

    def watch_study(self, started, status):
        """Follows a study to its end, and returns all that was shown and the values of a page that has it open.

        A live area ends at each of the study's milestones, and the page then asks for another.
        """
        values = {"Study": re.search(r'"([0-9a-f]{32})"', started.partition('"data"')[2])[1]}
        seen = answer = started
        while True:
            seen += self.watch(answer) + (answer := self.fire(status, "ended", values))
            if "tokenpace/live/" not in answer:
                return seen, values

    def ask(self, message, **values):
        answer = self.fire("Send", values={"Message": message, **values})
        return answer + self.watch(answer) + self.fire("tp-live", "ended")

    def upload(self, name, content):
        (path,) = self.http.post("/gradio_api/upload", files={"files": (name, content)}).raise_for_status().json()
        return as_file(path)


def as_file(path):
    return {"path": str(path), "meta": {"_type": "gradio.FileData"}}
