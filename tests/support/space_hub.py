"""The loopback Hub, with the routes that publishing a Space uses."""

import base64
import hashlib
import json
from urllib.parse import unquote, urlparse

from tests.support.hub import Hub, _Handler

TOKEN = "hf_only_for_the_mock"


class SpaceHub(Hub):
    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = _SpaceHandler
        self.spaces, self.buckets, self.large, self.writes = {}, {}, {}, []
        self.refuse = None

    def environment(self, folder):
        cache = {"HF_HOME": str(folder), "HF_HUB_CACHE": str(folder / "hub")}
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", **cache}


class _SpaceHandler(_Handler):
    def do_GET(self):
        hub, steps = self.server, unquote(urlparse(self.path).path).strip("/").split("/")
        match steps:
            case ["api", "whoami-v2"]:
                known = self.headers["Authorization"] == f"Bearer {TOKEN}"
                self._json({"name": "me"} if known else {"error": "Invalid user token"}, 200 if known else 401)
            case ["api", "buckets", _, name]:
                self._json(
                    {"id": name, "createdAt": "2026-01-01T00:00:00Z", "size": 0, "totalFiles": 0} | hub.buckets[name]
                )
            case ["api", "spaces", _, name, *_] if name not in hub.spaces:
                self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            case ["api", "spaces", _, name, "runtime"]:
                self._runtime(hub.spaces[name])
            case ["api", "spaces", _, name]:
                space = hub.spaces[name]
                siblings = [{"rfilename": path} for path in space["files"]]
                self._json({"id": name, "private": space["visibility"] == "private", "siblings": siblings})
            case ["spaces", _, name, "resolve", _, file]:
                body = hub.spaces[name]["files"][file]
                self._send(200, body, {"X-Repo-Commit": hub.revision, "ETag": hashlib.sha256(body).hexdigest()})
            case _:
                super().do_GET()

    def do_POST(self):
        hub, steps = self.server, urlparse(self.path).path.strip("/").split("/")
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        hub.writes.append(steps)
        if hub.refuse in steps:
            return self._json({"error": "Repository storage limit reached"}, 403)
        match steps:
            case ["api", "validate-yaml"]:
                self._json({})
            case ["api", "repos", "create"]:
                asked = json.loads(body)
                hub.spaces[asked["name"]] = asked | {"files": {}, "volumes": []}
                self._json({"url": f"{hub.url}/spaces/me/{asked['name']}"})
            case ["api", "buckets", _, name]:
                status = 409 if name in hub.buckets else 200
                hub.buckets.setdefault(name, {"private": json.loads(body).get("visibility") == "private"})
                self._json({"url": f"{hub.url}/buckets/me/{name}"}, status)
            case ["api", "spaces", _, _, "preupload", _]:
                self._json({"files": [_upload_mode(file["path"]) for file in json.loads(body)["files"]]})
            case [*_, "objects", "batch"]:
                self._json(
                    {
                        "objects": [
                            item | {"actions": {"upload": {"href": f"{hub.url}/large/{item['oid']}"}}}
                            for item in json.loads(body)["objects"]
                        ]
                    }
                )
            case ["large", oid]:
                hub.large[oid] = body
                self._json({})
            case ["api", "spaces", _, name, "commit", _]:
                self._commit(hub.spaces[name]["files"], map(json.loads, body.splitlines()))
                self._json(
                    {"commitUrl": f"{hub.url}/spaces/me/{name}/commit/{hub.revision}", "commitOid": hub.revision}
                )
            case ["api", "spaces", _, name, "pause" | "restart"]:
                self._runtime(hub.spaces[name])
            case ["api", "spaces", _, name, "hardware" | "volumes" | "settings" | "sleeptime"]:
                renamed = {"flavor": "hardware", "seconds": "sleepTimeSeconds"}
                hub.spaces[name] |= {renamed.get(key, key): value for key, value in json.loads(body).items()}
                self._runtime(hub.spaces[name])

    do_HEAD, do_PUT = do_GET, do_POST

    def _commit(self, files, lines):
        for line in lines:
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.large[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]

    def _runtime(self, space):
        self._json({"stage": "BUILDING", "hardware": {"requested": space["hardware"]}, "volumes": space["volumes"]})

    def _json(self, value, status=200):
        self._send(status, body := json.dumps(value).encode(), {"Content-Type": "application/json"})
        if self.command in ("POST", "PUT"):
            self.wfile.write(body)


def _upload_mode(path):
    return {"path": path, "uploadMode": "lfs" if path.endswith(".bin") else "regular", "shouldIgnore": False}
