"""ZeroGPU with no GPU: the real `spaces` package, which forks and pickles, and a scheduler of ours on loopback."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlparse


class Scheduler(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.calls, self.has_quota, self.free = [], True, threading.Event()
        self.free.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def asked(self, route):
        return [query for path, query in self.calls if path == f"/{route}"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        address, status = urlparse(self.path), 200
        self.server.calls.append((address.path, dict(parse_qsl(address.query))))
        answer = {"idle": True, "nvidiaIndex": 0, "nvidiaUUID": "none", "allowToken": "granted"}
        if address.path == "/schedule":
            self.server.free.wait()
            if not self.server.has_quota:
                status, answer = 429, {"left": 1, "wait": 60}
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def pretend():
    """Makes this process a ZeroGPU Space that borrows the CPU. It cannot be undone."""
    scheduler = Scheduler()
    os.environ.update(SPACES_ZERO_GPU="true", SPACES_ZERO_DEVICE_API_URL=f"http://127.0.0.1:{scheduler.server_port}")
    import spaces

    from tokenpace.engine.serving import zerogpu

    spaces.zero.torch.init = spaces.zero.torch.move = lambda *arguments, **options: None  # these two need CUDA
    zerogpu.is_lent = lambda target: target.device == "cpu"
    return scheduler
