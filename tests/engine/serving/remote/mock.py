"""A loopback server that answers as a test tells it to, byte for byte."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"
HANG, BREAK = object(), object()
"""Steps: stay silent until the client leaves; drop the connection."""


def event(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def delta(content=None, finish=None, **more):
    return event({"choices": [{"index": 0, "delta": {"content": content, **more}, "finish_reason": finish}]})


def usage(prompt, completion, **more):
    return event({"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion, **more}})


def saying(*pieces):
    return [*map(delta, pieces), delta(finish="stop"), usage(7, len(pieces)), DONE]


@dataclass
class Status:
    code: int
    body: object = ""
    headers: dict = field(default_factory=dict)
    reason: str | None = None


class Mock(ThreadingHTTPServer):
    """`answers` are used in turn, and the last again and again: a Status, HANG, steps, or a function of the body."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answers = [saying("Hello", " world")]
        self.owner = "someone"
        self.bodies, self.paths, self.keys = [], [], []
        self.hanging, self.left = threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self._answer(Status(200, {"data": [{"id": name, "owned_by": self.server.owner} for name in ("m", "<b>")]}))

    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        mock.bodies.append(body)
        mock.paths.append(self.path)
        mock.keys.append(self.headers["Authorization"])
        answer = mock.answers.pop(0) if len(mock.answers) > 1 else mock.answers[0]
        self._answer(answer(body) if callable(answer) else answer)

    def _answer(self, answer):
        if answer is HANG:
            return self._hang()
        if isinstance(answer, Status):
            data = (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
            headers = {"Content-Type": "application/json", "Content-Length": len(data), **answer.headers}
            self._begin(answer.code, headers, answer.reason)
            return self.wfile.write(data)
        self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for step in answer:
            if step is HANG or step is BREAK:
                self.close_connection = True
                return self._hang() if step is HANG else None
            if callable(step):
                step()
            else:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(step), step))
        self.wfile.write(b"0\r\n\r\n")

    def _begin(self, code, headers, reason=None):
        self.send_response(code, reason)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _hang(self):
        self.server.hanging.set()
        with contextlib.suppress(ConnectionError):
            self.rfile.read(1)
        self.server.left.set()
