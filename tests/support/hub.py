"""A Hub on loopback, serving folders, with each way in which the real one says no."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.gated, self.cards, self.requests = {}, set(), {}, []
        self.listings = {}  # what a search says of a model
        self.revision = "a" * 40
        self.older = {}  # a model's name and an earlier commit → its folder at that commit
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        hub.requests.append(path)
        if path == "/api/models":
            words = parse_qs(urlparse(self.path).query)["search"][0].lower()
            hits = [{"id": n, "tags": ["safetensors"], **hub.listings.get(n, {})} for n in hub.models if words in n]
            task = parse_qs(urlparse(self.path).query).get("pipeline_tag")
            hits = [hit for hit in hits if not task or [hit.get("pipeline_tag")] == task]
            return self._send(200, json.dumps(hits).encode(), {})
        name, _, file = path.removeprefix("/api/models").lstrip("/").partition("/resolve/")
        name, _, asked = name.partition("/revision/")
        asked = asked or file.partition("/")[0]
        if name not in hub.models:
            return self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if asked not in ("", "main", hub.revision) and (name, asked) not in hub.older and not file:
            return self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        folder, revision = (
            hub.older.get((name, asked), hub.models[name]),
            asked if (name, asked) in hub.older else hub.revision,
        )
        if not file:
            files = [p for p in folder.rglob("*") if p.is_file()]
            siblings = [{"rfilename": p.relative_to(folder).as_posix(), "size": p.stat().st_size} for p in files]
            info = {"id": name, "sha": revision, "siblings": siblings, "cardData": hub.cards.get(name)}
            return self._send(200, json.dumps(info).encode(), {})
        if name in hub.gated:
            return self._send(401, b"{}", {"X-Error-Code": "GatedRepo"})
        body = (folder / file.partition("/")[2]).read_bytes()
        self._send(200, body, {"X-Repo-Commit": revision, "ETag": hashlib.sha256(body).hexdigest()})

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
