"""Sends each request to where its target runs: an endpoint, a saved task or this machine."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.policy import REPEAT, RunPolicy
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import EndpointNames, Target, unknown_device
from tokenpace.engine.models.placer import Placer
from tokenpace.engine.presets import PresetStore
from tokenpace.engine.serving.local import LocalServer
from tokenpace.engine.serving.recorder import Recorder
from tokenpace.engine.serving.remote.call import request_again
from tokenpace.engine.serving.remote.endpoints import (
    KNOWN_SERVERS,
    Endpoint,
    FoundServer,
    KeyRedactor,
    load_endpoints,
    make_endpoint,
)

if TYPE_CHECKING:
    from tokenpace.engine.serving.remote.client import Client

log = logging.getLogger(__name__)


class TaskAnswers(Protocol):
    """The methods of `tasks.server.TaskServer`, which the router cannot import because it is in a higher layer."""

    def method(self, target: str | Target) -> Any: ...
    def prepare(self, job: Job, target: str | Target) -> None: ...
    def generate(self, job: Job, requests: Sequence[Request], policy: RunPolicy) -> None: ...


class Router:
    def __init__(
        self, local: LocalServer, home: Path, endpoints: Mapping[str, str], tasks: Callable[["Router"], TaskAnswers]
    ) -> None:
        """`tasks` makes the server of saved tasks, which sends its own requests back through this router."""
        self.local, self.tasks = local, tasks(self)
        self.endpoints = load_endpoints(home, endpoints)
        self._endpoint_names = EndpointNames(self.endpoints)
        self._redactor = KeyRedactor(endpoint.key for endpoint in self.endpoints.values())
        self._redactor.guard_logs(True)
        self._clients: dict[str, Client] = {}
        self._lock = threading.Lock()

    def check(self, target: str) -> Target:
        """Parses a target, and refuses a device that is neither a backend's nor a named endpoint. It sends nothing."""
        parsed = Target.parse(target)
        if parsed.remote and parsed.device not in self.endpoints:
            named = f"The remote endpoints are {', '.join(self.endpoints)}. " if self.endpoints else ""
            raise unknown_device(parsed.device, named)
        return parsed

    def generate(self, job: Job, requests: Sequence[Request], policy: RunPolicy) -> None:
        """Runs requests that share a target: it emits their events, stores their runs, and waits for their end."""
        target = self.check(requests[0].target)
        if target.task is not None:
            return self.tasks.generate(job, requests, policy)
        if target.remote:
            return self._client(target.device).generate(job, requests, policy)
        must_repeat = not policy.live or any(request.settings.seed is not None for request in requests)
        self.local.generate(job, self.local.prepare(job, requests, wait_for_kernel=must_repeat), policy)

    def repeat(self, job: Job, run: Run) -> None:
        if (target := self.check(run.target)).task is not None:
            asked = {name: getattr(run, name) for name in ("target", "prompt", "images", "owner")}
            length = Settings(max_tokens=run.settings.max_tokens if run.owner else None)  # a visitor's limit holds
            self.generate(job, [Request(**asked, settings=length, reuse_key=None)], REPEAT)
        elif target.remote:
            self.generate(job, [request_again(run)], REPEAT)
        else:
            self.local.repeat(job, run)

    def models(self, endpoint: str) -> list[str]:
        """Returns an endpoint's models, from a recent answer if there is one."""
        return self._client(endpoint).models()

    def find_servers(self) -> list[FoundServer]:
        """Probes the known local servers, and adds each that answers as an endpoint, unless that name is taken."""
        found = []
        for name, (program, url) in KNOWN_SERVERS.items():
            endpoint = self.endpoints.get(name) or replace(make_endpoint(name, {"url": url}), key="")
            try:
                with closing(self._connect(endpoint)) as client:
                    models = client.models()
            except TokenpaceError:
                log.info("%s was not found", program, exc_info=True)
                continue
            self.endpoints = {**self.endpoints, name: endpoint}  # replaced whole, as other threads read it
            found.append(FoundServer(name, program, endpoint.url, [str(Target(model, name)) for model in models]))
        return found

    def close(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()
        self._redactor.guard_logs(False)
        self._endpoint_names.release()
        self.local.close()

    def _client(self, name: str) -> "Client":
        with self._lock:
            if name not in self._clients:
                self._clients[name] = self._connect(self.endpoints[name])
            return self._clients[name]

    def _connect(self, endpoint: Endpoint) -> "Client":
        from tokenpace.engine.serving.remote.client import Client  # so that local work never imports httpx

        return Client(endpoint, self._redactor, self.local.recorder)


def open_local_server(home: Path, placer: Placer, presets: PresetStore, recorder: Recorder) -> LocalServer:
    if environment().zero_gpu:
        from tokenpace.engine.serving.zerogpu import ZeroGpuServer

        return ZeroGpuServer(home, placer, presets, recorder)
    return LocalServer(placer, presets, recorder)
