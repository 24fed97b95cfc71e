"""The state that all tabs share, and the helpers that keep one visitor's work apart from another's."""

import logging
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Generic, Self, TypeVar

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.attachments import FILE_LIMITS
from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.core.images import IMAGE_LIMITS
from tokenpace.engine.core.target import DEFAULT_MODEL, Target
from tokenpace.engine.engine import Engine
from tokenpace.engine.front import Front
from tokenpace.engine.history.storage import StorageStatus
from tokenpace.engine.hosting.configuration import Hosting
from tokenpace.engine.hosting.files import FileOwners
from tokenpace.engine.hosting.limits import Caller
from tokenpace.engine.hosting.policy import VisitorPolicy
from tokenpace.engine.hosting.served import ServedTargets
from tokenpace.engine.hosting.visitor import Visitor
from tokenpace.engine.presets import Presets
from tokenpace.ui.web.live import LiveAreas

log = logging.getLogger(__name__)
Shown = TypeVar("Shown")
Kept = TypeVar("Kept")
MAX_SESSIONS = 256


def _by_id(target: Target, presets: Presets) -> Target:
    """Replaces a preset's name with its model's id, unless that id would resolve to a different preset."""
    preset = presets.model(target.model)
    return replace(target, model=preset.model) if presets.model(preset.model) == preset else target


class Site:
    """The server's engine and targets as the page may use them: in full on a private server, else within limits."""

    def __init__(
        self,
        engine: Engine,
        targets: Sequence[Target] = (),
        *,
        public: bool = False,
        prepare: bool = False,
        hosting: Hosting | None = None,
        announce: Callable[[str], None] = lambda message: None,
    ) -> None:
        """With `prepare`, and always in public, the targets are downloaded and converted in the background."""
        self._engine, self.public, self.hosting = engine, public, hosting or Hosting()
        self.home = engine.home
        presets = engine.presets.load()
        self.targets = [engine.check_target(str(t)) if t.remote else _by_id(t, presets) for t in targets]
        self.served = ServedTargets(engine, self.targets, public=public, prepare=prepare, announce=announce)
        self.policy = VisitorPolicy(engine, self.served, self.hosting.limits) if public else None
        self.image_limits = self.hosting.limits.for_a_picture if public else IMAGE_LIMITS
        self.file_limits = self.hosting.limits.for_a_file if public else FILE_LIMITS
        if public:
            self.targets = [Target.parse(offer.name) for offer in self.served.named]
        self.default_target = self.targets[0] if self.targets else Target(DEFAULT_MODEL)
        self.palette = Palette()
        try:
            self.palette = Palette(self.redact(engine.history.targets()))
        except StorageError:  # the History tab reports it
            log.info("The history's targets could not be read", exc_info=True)
        self.live = LiveAreas()
        self._scratch = tempfile.TemporaryDirectory(prefix="tokenpace-")
        self.scratch = Path(self._scratch.name)
        self.cache = self.scratch / "gradio"
        self.file_owners = FileOwners()

    @property
    def engine(self) -> Engine:
        """The whole engine, for tabs that manage the machine. On a public server, this raises."""
        if self.public:
            raise RuntimeError("A public page reaches the engine through engine_for alone.")
        return self._engine

    @property
    def operator(self) -> Engine:
        """The whole engine, for the API and the server's own code. Tabs use `engine` and `engine_for`."""
        return self._engine

    @property
    def storage(self) -> StorageStatus:
        return self._engine.storage

    def engine_for(self, caller: Caller) -> Front:
        return Visitor(self._engine, self.policy, caller) if self.policy else self._engine

    def presets(self) -> Presets:
        presets = self._engine.presets.load()
        return replace(presets, problems=[]) if self.public else presets

    def redact(self, value: Shown) -> Shown:
        """Removes the server's paths from a value, if the page is public."""
        return self.served.names.redact(value) if self.public else value

    def may_open(self, path: str, owner: str) -> bool:
        """Says whether a file in Gradio's cache is this owner's. On a private server, every file is everyone's."""
        return not self.public or self.file_owners.has(Path(path), owner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.served.close()
        self._scratch.cleanup()


class SessionCache(Generic[Kept]):
    """A bounded cache that drops the least recently used values, but never a busy one."""

    def __init__(self, busy: Callable[[Kept], bool]) -> None:
        self._busy = busy
        self._kept: OrderedDict[str, Kept] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str) -> Kept | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def put(self, key: str, kept: Kept) -> Kept:
        with self._lock:
            self._kept[key] = kept
            self._kept.move_to_end(key)
            idle = [other for other, value in self._kept.items() if not self._busy(value)]
            for other in idle[:-MAX_SESSIONS]:
                del self._kept[other]
        return kept

    def pop(self, key: str) -> Kept | None:
        with self._lock:
            return self._kept.pop(key, None)

    def values(self) -> list[Kept]:
        with self._lock:
            return list(self._kept.values())
