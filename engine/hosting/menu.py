"""The targets that a server's operator named. They are prepared at start-up, so that no request starts a download."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tokenpace.engine.core.errors import Cancelled, InputError, ModelError, StorageError, TokenpaceError, brief
from tokenpace.engine.core.events import Event, Progress
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import AUTO, Target, covers_placement
from tokenpace.engine.engine import Engine
from tokenpace.engine.hosting.redaction import FolderNames

LOOKUP_WAIT_S = 20
RETRY_S = 300


class NotOffered(InputError):
    pass


class NotReady(ModelError):
    retry_s = 30


@dataclass(eq=False)
class Offer:
    name: str
    """What visitors call it."""
    target: Target
    """Once it is ready, with nothing left to `auto`."""
    preset: str | None = None
    """Presets can share a model and differ in template, so one that was named keeps its name."""
    ready: bool = False
    failed: bool = False
    progress: Progress | None = None
    looked_up: threading.Event = field(default_factory=threading.Event)
    """Set when it is ready, or known to take long."""

    @property
    def spelled(self) -> Target:
        return replace(self.target, model=self.preset or self.target.model)

    @property
    def state(self) -> str:
        if self.failed:
            return f"{self.name} could not be prepared. The server's log says why."
        fraction = self.progress and self.progress.fraction
        step = {"download": "downloading", "convert": "converting"}.get(self.progress.stage if self.progress else "")
        detail = f"{step or 'waiting for its turn'}{f', {fraction:.0%}' if fraction else ''}"
        return f"{self.name} is being prepared ({detail})."


class Menu:
    def __init__(self, engine: Engine, targets: Sequence[Target], announce: Callable[[str], None]) -> None:
        self._engine, self._announce = engine, announce
        self._job = Job()
        self.names = FolderNames(engine.home)
        full = [t if t.remote else replace(t, model=engine.models.full_name(t.model)) for t in targets]
        self.names.add(target.model for target in full)
        presets = engine.presets.load().models
        with contextlib.suppress(StorageError):
            self.names.add(target.rpartition("@")[0] for target in engine.history.targets())
        self.offers: list[Offer] = []
        for named, target in dict(zip(targets, full, strict=True)).items():
            preset = named.model if named.model in presets and not named.remote else None
            self.offers.append(Offer(self.name_of(named if preset else target), target, preset, target.remote))
        self._thread = threading.Thread(target=self._prepare_all, name="tokenpace-menu")
        self._thread.start()

    def close(self) -> None:
        self._job.cancelled.set()
        self._thread.join()

    def name_of(self, target: Target) -> str:
        name = str(replace(target, model=self.names.of(target.model)))
        return name.removesuffix(f"/{AUTO}").removesuffix(f"@{AUTO}")

    def find(self, name: str) -> Offer:
        """The name is only compared with the offers, never opened or looked up."""
        with contextlib.suppress(InputError):
            wanted = Target.parse(name)
            if exact := next((offer for offer in self.offers if Target.parse(offer.name) == wanted), None):
                return exact
            preset = self._engine.presets.load().models.get(wanted.model)
            models = {wanted.model, *([self.names.of(self._engine.models.full_name(wanted.model))] if preset else [])}
            for offer in self.offers:
                if self.names.of(offer.target.model) in models and covers_placement(wanted, offer.target):
                    return offer
        raise NotOffered(f"This server does not offer that model. It has {', '.join(o.name for o in self.offers)}.")

    def resolve(self, name: str) -> Target:
        offer = self.find(name)
        if not offer.ready:
            offer.looked_up.wait(LOOKUP_WAIT_S)
        if not offer.ready:
            raise ModelError(offer.state) if offer.failed else NotReady(f"{offer.state} Try again in a few minutes.")
        return offer.spelled

    def _prepare_all(self) -> None:
        while waiting := [offer for offer in self.offers if not offer.ready]:
            for offer in waiting:
                if self._job.cancelled.is_set():
                    break
                self._prepare(offer)
            if any(not offer.ready for offer in waiting) and self._job.cancelled.wait(RETRY_S):
                break
        for offer in self.offers:
            offer.looked_up.set()

    def _prepare(self, offer: Offer) -> None:
        def note(event: Event) -> None:
            if isinstance(event, Progress) and event.stage != "resolve":
                if offer.progress is None:
                    self._announce(f"Preparing {offer.target}")
                offer.progress = event
                for other in self.offers:  # those behind it will take long too
                    other.looked_up.set()

        offer.failed = False
        try:
            placed = self._engine.router.local.placer.place(self._job.part(note), str(offer.spelled), None)
            offer.target, offer.ready = placed.option.target, True
        except Cancelled:
            pass
        except Exception as error:
            offer.failed = True
            self._announce(f"Warning: {offer.target} could not be prepared, and is tried again later. {brief(error)}")
        offer.looked_up.set()
        if offer.ready and offer is self.offers[0]:
            with contextlib.suppress(TokenpaceError):  # whatever is wrong is reported when it is first used
                list(self._engine.models.load(str(offer.spelled)))
