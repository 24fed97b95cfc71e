"""The targets that a server serves. The model name in a request is only compared with these, and is never opened.

The targets that the operator named are prepared at start-up, so that no request starts a download. A public server
has no others. A private server also serves every model that is already on disk.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tokenpace.engine.core.errors import Cancelled, InputError, ModelError, StorageError, TokenpaceError, brief
from tokenpace.engine.core.events import Event, Progress
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import AUTO, DEFAULT_MODEL, Target, covers_placement
from tokenpace.engine.engine import Engine
from tokenpace.engine.hosting.redaction import PathRedactor
from tokenpace.engine.models.placement import choose

log = logging.getLogger(__name__)
LOOKUP_WAIT_S = 20
RETRY_S = 300


class NotOffered(InputError):
    """The request names a target that this server does not serve."""

    code = "model_not_found"


class NotReady(ModelError):
    """The target is still being downloaded or converted."""

    code = "model_not_ready"
    retry_s = 30


@dataclass(eq=False)
class NamedTarget:
    """A target that the operator named at start-up, and how far it has been prepared."""

    name: str
    """The name that visitors use, which has no path in it."""
    typed: Target
    """The target as the operator typed it."""
    target: Target
    """The target with the model's full name. Once it is ready, it has a device and a precision in place of `auto`."""
    preset: str | None
    """The preset that the operator named. Two presets can share a model and differ in their templates."""
    ready: bool
    failed: bool = False
    progress: Progress | None = None
    looked_up: threading.Event = field(default_factory=threading.Event)
    """This is set once the target is ready, or is known to need a download or a conversion."""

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


class ServedTargets:
    def __init__(
        self,
        engine: Engine,
        targets: Sequence[Target] = (),
        *,
        public: bool = False,
        prepare: bool = True,
        announce: Callable[[str], None] = lambda message: None,
    ) -> None:
        """Nothing happens until `start`. Without `prepare`, a private server prepares a target at its first use."""
        self._engine, self._public, self._announce = engine, public, announce
        self._prepares = prepare or public
        self._job, self._starting = Job(), threading.Lock()
        self._thread: threading.Thread | None = None
        typed = dict.fromkeys(targets or ([Target(DEFAULT_MODEL)] if public else []))
        full = {t: t if t.remote else replace(t, model=engine.models.full_name(t.model)) for t in typed}
        for task in (engine.tasks.get(target.model) for target in typed if target.task is not None):
            if public and task.name != task.folder.name.removesuffix(".old"):
                raise InputError(f"Visitors would see the path of {task.target}. Import it, and serve it by name.")
        self.names = PathRedactor(engine.home)
        self.names.add(target.model for target in full.values())
        if public:
            self._name_earlier_folders()
        presets = engine.presets.load().models
        self.named: list[NamedTarget] = []
        for named, target in full.items():
            preset = named.model if named.model in presets and not named.remote else None
            ready = target.remote or not self._prepares
            name = self.public_name(str(named if preset else target))
            self.named.append(NamedTarget(name, named, target, preset, ready))

    def start(self) -> None:
        """Prepares the named targets in the background, once, and loads the first of them or the default model."""
        if self._thread is None and self._prepares:
            with self._starting:
                if self._thread is None and not self._job.cancelled.is_set():
                    work = self._prepare_all if self.named else lambda: self.preload(Target(DEFAULT_MODEL))
                    self._thread = threading.Thread(target=work, name="tokenpace-served")
                    self._thread.start()

    def close(self) -> None:
        with self._starting:
            self._job.cancelled.set()
        if self._thread:
            self._thread.join()

    def public_name(self, full_target: str) -> str:
        """Returns a target's name with no path in it, and with nothing that is `auto`."""
        model, at, placement = full_target.rpartition("@")
        self.names.add([model])
        return f"{self.names.of(model)}{at}{placement}".removesuffix(f"/{AUTO}").removesuffix(f"@{AUTO}")

    def folders(self) -> dict[str, str]:
        return self.names.replacements()

    def ids(self) -> list[str]:
        """Returns the names of the served targets, with those that the operator named first."""
        if self._public:
            self.start()
            return [served.name for served in self.named if served.ready]
        named = [replace(served.typed, model=served.target.model) for served in self.named]
        options = (self._engine.models.ready(model) for model in self._stored_models())
        stored = [option.target for each in options for option, ready in each.items() if ready]
        tasks = [Target(task.target) for task in self._engine.tasks.list()]
        return list(dict.fromkeys(self.public_name(str(target)) for target in named + tasks + stored))

    def find(self, name: str) -> NamedTarget:
        """Returns the target of this name among those that the operator named, or raises NotOffered."""
        wanted = self._parse(name)
        if exact := next((served for served in self.named if Target.parse(served.name) == wanted), None):
            return exact
        is_preset = wanted.model in self._engine.presets.load().models
        models = {wanted.model, *([self.names.of(self._engine.models.full_name(wanted.model))] if is_preset else [])}
        for served in self.named:
            if self.names.of(served.target.model) in models and covers_placement(wanted, served.target):
                return served
        raise self._not_offered()

    def resolve(self, name: str) -> Target:
        """Returns the real target for a request's name. Raises NotOffered or NotReady."""
        return self._when_ready(self.find(name)) if self._public else self._named_or_stored(self._parse(name))

    def spelling(self, name: str) -> Target:
        """Returns the target as the caller's Front accepts it: on a public server by its public name, with no path."""
        target = self.resolve(name)
        return Target.parse(self.find(name).name) if self._public else target

    def preload(self, target: Target) -> None:
        """Loads the target if it is on disk. Any error is left for the target's first use to report."""
        try:
            if target.task is not None:
                task = self._engine.tasks.get(target.model)
                if not task.method.is_classifier:  # an encoder is loaded as it is prepared
                    self.preload(Target.parse(self._engine.tasks.model_of(task, task.method)))
                return
            options = {} if target.remote else self._engine.models.ready(target.model)
            if options and options[choose(target, list(options))]:
                list(self._engine.models.load(str(target)))
        except TokenpaceError:
            log.info("%s could not be loaded ahead", target, exc_info=True)

    def _parse(self, name: str) -> Target:
        try:
            return Target.parse(name)
        except InputError as error:
            raise self._not_offered() from error

    def _not_offered(self) -> NotOffered:
        listed = f" It has {', '.join(served.name for served in self.named)}." if self._public else ""
        return NotOffered(f"This server does not offer that model.{listed}")

    def _when_ready(self, served: NamedTarget) -> Target:
        if not served.ready:
            self.start()
            served.looked_up.wait(LOOKUP_WAIT_S)
        if not served.ready:
            raise ModelError(served.state) if served.failed else NotReady(f"{served.state} Try again in a few minutes.")
        return served.spelled

    def _named_or_stored(self, wanted: Target) -> Target:
        presets = self._engine.presets.load()
        preset, is_preset = presets.model(wanted.model), wanted.model in presets.models

        def is_wanted(model: str) -> bool:
            return (is_preset and preset.model == model) or wanted.model == self.names.of(model)

        # What the operator typed works too, even if it is a path.
        named = [each for each in self.named if each.typed.model == preset.model or is_wanted(each.target.model)]
        for served in named:
            if covers_placement(wanted, served.typed):
                self._when_ready(served)
                keeps_preset = is_preset and not served.typed.remote
                return replace(served.typed, model=wanted.model) if keeps_preset else served.typed
        if wanted.task is not None and any(task.name == wanted.task for task in self._engine.tasks.list()):
            return wanted
        local = [served.target.model for served in named if not served.typed.remote]
        for model in local or filter(is_wanted, self._stored_models()):
            if target := self._stored(wanted, wanted.model if is_preset and preset.model == model else model):
                return target
        raise self._not_offered()

    def _stored(self, wanted: Target, model: str) -> Target | None:
        options = self._engine.models.ready(model)
        if not any(ready and covers_placement(wanted, option.target) for option, ready in options.items()):
            return None
        usable = [option if ready else replace(option, unavailable="not stored") for option, ready in options.items()]
        try:
            return replace(choose(wanted, usable).target, model=model)
        except TokenpaceError:
            log.info("No stored form of a model can be chosen", exc_info=True)
            return None

    def _stored_models(self) -> list[str]:
        self.names.add(models := self._engine.models.known())
        return models

    def _name_earlier_folders(self) -> None:
        """Gives public names to the model folders in the history, which visitors' older runs may mention."""
        try:
            self.names.add(target.rpartition("@")[0] for target in self._engine.history.targets())
        except StorageError:
            log.info("The history's targets cannot be read", exc_info=True)

    def _prepare_all(self) -> None:
        while waiting := [served for served in self.named if not served.ready]:
            for served in waiting:
                if self._job.cancelled.is_set():
                    break
                self._prepare(served)
            if any(not served.ready for served in waiting) and self._job.cancelled.wait(RETRY_S):
                break
        for served in self.named:
            served.looked_up.set()

    def _prepare(self, served: NamedTarget) -> None:
        def note(event: Event) -> None:
            if isinstance(event, Progress) and event.stage != "resolve":
                if served.progress is None:
                    self._announce(f"Preparing {served.target}")
                served.progress = event
                for other in self.named:  # the targets queued behind this one will be slow too
                    other.looked_up.set()

        served.failed = False
        try:
            router, job = self._engine.router, self._job.part(note)
            if served.target.task is None:
                served.target = router.local.placer.place(job, str(served.spelled), wait_for_kernel=False).option.target
            else:
                router.tasks.prepare(job, served.target)
            served.ready = True
        except Cancelled:
            pass
        except Exception as error:
            log.info("%s could not be prepared", served.target, exc_info=True)
            served.failed = True
            self._announce(f"Warning: {served.target} could not be prepared, and is tried again later. {brief(error)}")
        served.looked_up.set()
        if served.ready and served is self.named[0]:
            self.preload(served.spelled)
