"""The one way in which studies reach models: resolve a name, prepare its files, and then run it."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

from tokenpace.engine.backends.provider import Effort, precision_of
from tokenpace.engine.backends.registry import provider_of
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.decoding.model import Lease
from tokenpace.engine.decoding.preparation import ResolvedRequest, resolve_requests
from tokenpace.engine.models.loading import import_backend, read_tokenizer
from tokenpace.engine.models.placement import Option, choose, matches_device
from tokenpace.engine.models.placer import Placed, Placer
from tokenpace.engine.presets import Presets
from tokenpace.engine.serving.local import Prepared
from tokenpace.engine.serving.manager import ModelManager
from tokenpace.engine.serving.router import Router
from tokenpace.engine.serving.scheduler import Scheduler
from tokenpace.engine.tasks.encoders import Encoders
from tokenpace.engine.tasks.method import BARE_PROMPT, Method
from tokenpace.engine.tasks.server import TaskServer
from tokenpace.engine.tasks.task import Tasks
from tokenpace.engine.text.tokenizer import Tokenizer

Result = TypeVar("Result")


@dataclass(frozen=True)
class ResolvedTarget:
    """A target whose device and precision are settled. Its files may still have to be downloaded or converted."""

    target: Target
    name: str
    """The name to put in requests. It keeps a preset's name, for its template, and `auto`, for its fallback."""
    source: Source | None = None
    option: Option | None = None
    """`source` and `option` are None for a target that is not a model on this machine."""
    method: Method = BARE_PROMPT
    """How a saved task answers."""
    is_unsaved_task: bool = False
    """Whether the target is a candidate task in a study's own folder, which has not been saved."""

    @property
    def remote(self) -> bool:
        """Whether any of its replies come from an endpoint."""
        return self.target.remote or any(each.is_remote for each in (self.method, self.method.fallback) if each)

    @property
    def exact_name(self) -> str:
        """The name with the chosen device and precision in place of `auto`."""
        return str(replace(self.target, model=Target.parse(self.name).model)) if self.source else self.name

    @property
    def problem(self) -> str | None:
        """Why the target cannot run on this machine, or None if it can."""
        return self.option.problem if self.option else None

    @property
    def converts(self) -> bool:
        """Whether the model's own files must be converted for this target."""
        return bool(self.option and self.option.converts)

    @property
    def billions(self) -> float:
        """The model's number of parameters in billions, or 0 if that is not known."""
        return ((self.source and self.source.parameters) or 0) / 1e9

    @property
    def effort(self) -> Effort:
        """The backend's estimates of the time and disk that this local model takes."""
        assert self.source
        return provider_of(self.target.device).effort(self.source, self.target.device, precision_of(self.target))


@dataclass(frozen=True)
class Gateway:
    """The models of one engine, as one owner's study sees them."""

    home: Path
    router: Router
    _models: ModelManager
    owner: str | None = None
    may_evict: bool = True
    """Whether loading a model may evict one that others use. If False, such a load is refused."""

    @property
    def studies_folder(self) -> Path:
        return self.home / "studies"

    @property
    def presets(self) -> Presets:
        return self.router.local.presets.load()

    @property
    def tasks(self) -> Tasks:
        return cast(TaskServer, self.router.tasks).tasks

    @property
    def encoders(self) -> Encoders:
        return cast(TaskServer, self.router.tasks).encoders

    @property
    def clock(self) -> Callable[[], float]:
        return self.router.local.recorder.clock

    @property
    def provenance(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The description of this machine, and the versions of its libraries."""
        return self.router.local.recorder.provenance

    @property
    def engine_options(self) -> dict[str, Any]:
        """The arguments with which another process makes an Engine like this one."""
        placer = self._placer
        return {"memory_budget": placer.memory_budget, "trust_remote_code": placer.library.trust_remote_code}

    def is_local_model(self, name: str) -> bool:
        """Says whether a name is neither an endpoint's model nor a task. It refuses an unknown endpoint."""
        asked = self.router.check(name)
        return not asked.remote and asked.task is None

    def method_of(self, name: str) -> Method:
        """Returns how a target answers, without looking for its model."""
        return self.router.tasks.method(name)

    def resolve(self, name: str) -> ResolvedTarget:
        """Returns the one target that a name means here, or refuses it. No weights are downloaded."""
        asked = self.router.check(name)
        if asked.remote or asked.task is not None:
            is_unsaved = Path(asked.task or "").is_relative_to(self.studies_folder)
            return ResolvedTarget(asked, name, method=self.method_of(name), is_unsaved_task=is_unsaved)
        source = self._source(asked)
        option = choose(asked, self._placer.options(source))
        return ResolvedTarget(option.target, name, source, option)

    def expand(self, name: str, every: bool = False) -> list[ResolvedTarget]:
        """Returns every device and precision that a name can mean, even those that cannot run here (see `problem`).

        Unless `every` is set, a backend with many precisions offers only those that it advises or has stored.
        """
        asked = self.router.check(name)
        if asked.remote or asked.task is not None:
            return [self.resolve(name)]
        source = self._source(asked)
        options = self._placer.options(source)
        # This refuses a device or precision that is not here. Too little memory is reported later, not refused.
        choose(asked, [replace(option, memory_bytes=None) for option in options])
        found = [
            ResolvedTarget(option.target, str(replace(option.target, model=asked.model)), source, option)
            for option in options
            if (asked.device == AUTO or matches_device(asked.device, option.target.device))
            and asked.precision in (AUTO, option.target.precision)
        ]
        if every or asked.precision != AUTO:
            return found
        advised = [each.target for each in found if each.target.precision in (each.target.traits.advised or ())]
        narrowed = {target.device for target in advised}
        return [e for e in found if e.target in advised or e.target.device not in narrowed or self.is_stored(e)]

    def reference_for(self, resolved: ResolvedTarget) -> ResolvedTarget:
        """Returns the same model at the highest precision that can run here."""
        usable = [each for each in self.expand(Target.parse(resolved.name).model + "@auto", True) if not each.problem]
        # An accelerator that `auto` never picks may compute in fewer bits than it stores.
        trusted = [each for each in usable if each.target.traits.auto_rank is not None or each.target.traits.is_cpu]

        def merit(each: ResolvedTarget) -> tuple[object, ...]:
            return precision_of(each.target).fidelity, self.is_stored(each), not each.converts

        return max(trusted or usable, key=merit)

    def is_stored(self, resolved: ResolvedTarget) -> bool:
        """Says whether a target can load with no download or conversion."""
        if not (resolved.source and resolved.option):
            return True
        return not resolved.option.unavailable and self._placer.library.is_stored(resolved.source, resolved.target)

    def has_chat_template(self, resolved: ResolvedTarget) -> bool:
        return not resolved.source or self._models.check(Target.parse(resolved.name).model).has_chat_template

    def vocabulary(self, job: Job, resolved: ResolvedTarget, tokenizer: str | None) -> dict[str, int]:
        """Returns a model's vocabulary. If the model has its own tokenizer, the weights are not downloaded."""
        library = self._placer.library
        folder = resolved.source and library.own_tokenizer(job, resolved.source)
        folder = folder or self._placer.place(job, resolved.name, tokenizer).ready.tokenizer_folder
        return read_tokenizer(folder, library.trust_remote_code).vocabulary()

    def identity(self, resolved: ResolvedTarget) -> dict[str, Any]:
        """Returns what sets a target apart from the model's other options, for the key of a cached result."""
        target, source = resolved.target, resolved.source
        if target.task is not None:
            return {"task": resolved.method.digest}
        if source is None:
            return {"name": str(target), "url": self.router.endpoints[target.device].url}
        return {
            "name": str(target),
            "device": next(device.label for device in self._placer.devices() if device.name == target.device),
            "recipe": self._placer.library.preparation_of(source, target).recipe,
            **({"kernel": kernel} if (kernel := provider_of(target.device).kernel(Job(), target)) else {}),
        }

    def cache_key(self, resolved: ResolvedTarget) -> dict[str, Any]:
        """Returns all that any measurement of a target depends on."""
        machine, versions = self.provenance
        return {
            "machine": machine,
            "versions": {name: version for name, version in versions.items() if name != "gradio"},
            "revision": resolved.source and resolved.source.revision,
            "target": self.identity(resolved),
        }

    def prepare(
        self,
        job: Job,
        resolved: ResolvedTarget,
        tokenizer: str | None = None,
        draft: str | None = None,
        threads: int | None = None,
    ) -> "PreparedTarget":
        """Downloads and converts a target if need be, so that neither is counted in a timing."""
        if resolved.target.task is not None:
            self.router.tasks.prepare(job, resolved.target)
        if resolved.source is None:
            of_task = (resolved.method, resolved.is_unsaved_task)
            return PreparedTarget(resolved.target, resolved.name, None, None, *of_task, gateway=self)
        placed = self._placer.place(job, resolved.name, tokenizer, threads)
        placed = self._placer.with_draft(job, placed, draft) if draft else placed
        import_backend(placed.option.target)
        where = (placed.option.target, resolved.name, placed.ready.source, placed.option)
        return PreparedTarget(*where, gateway=self, placed=placed, tokenizer_name=tokenizer, draft_name=draft)

    def prepare_request(self, job: Job, request: Request) -> Prepared | Request:
        """Downloads and converts all that one request needs. A request for an endpoint or a task stays as it is."""
        if self.is_local_model(request.target):
            return self.router.local.prepare(job, [request])
        if Target.parse(request.target).task is not None:
            self.router.tasks.prepare(job, request.target)
        return request

    def generate(self, job: Job, request: Prepared | Request, policy: RunPolicy) -> None:
        """Runs what `prepare_request` returned, and emits its events. A cold local model is warmed up first."""
        if isinstance(request, Request):
            return self.router.generate(job, [request], policy)
        self.router.local.generate(job, request, policy, warm_up=True)

    def generate_together(self, job: Job, parts: Iterable[tuple[Job, Prepared]], policy: RunPolicy) -> None:
        """Decodes these requests at the same time. Those that do not fit on their device together are not run."""
        local, by_device = self.router.local, dict[Scheduler, list[tuple[Job, Prepared]]]()
        for part, prepared in parts:
            by_device.setdefault(local.scheduler(prepared.placed), []).append((part, prepared))
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda batch: local.generate_together(job, batch, policy), by_device.values()))

    def fit_together(self, targets: Iterable["PreparedTarget"]) -> bool:
        """Says whether these targets can all stay loaded at once."""
        return self.router.local.fit_together(each.placed for each in targets if each.placed)

    def unload(self, resolved: ResolvedTarget, even_if_in_use: bool = False) -> None:
        """Unloads a target that only studies have used. A visitor's study unloads nothing."""
        method, unload = resolved.method, self._models.unload if even_if_in_use else self._models.release
        of_task = None if method.is_classifier or method.is_remote else method.model
        if self.owner is None and (name := str(resolved.target) if resolved.source else of_task):
            unload(name)

    def use_again(self, job: Job, run: Run, work: Callable[[Lease], Result]) -> Result:
        """Calls `work` with the same model files, device and precision that produced a run."""
        return self.router.local.use(job, self._placer.place_again(job, run), work)

    def recommend(self, resolved: ResolvedTarget, threads: int | None, reason: str) -> None:
        """Makes `auto` take this target for its model."""
        assert resolved.source
        self._placer.recommend(resolved.source, resolved.target, threads, reason)

    @property
    def _placer(self) -> Placer:
        return self.router.local.placer

    def _source(self, asked: Target) -> Source:
        return self._placer.library.find(self.presets.model(asked.model).model)


@dataclass(frozen=True, kw_only=True)
class PreparedTarget(ResolvedTarget):
    """A target that is ready to run. It is loaded at its first use."""

    gateway: Gateway
    placed: Placed | None = None
    tokenizer_name: str | None = None
    draft_name: str | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        ready = self.placed and self.placed.ready
        return read_tokenizer(ready.tokenizer_folder, ready.files.trust_remote_code) if ready else None

    @property
    def draft(self) -> ResolvedTarget | None:
        draft = self.placed and self.placed.draft
        return ResolvedTarget(draft.option.target, "", draft.ready.source, draft.option) if draft else None

    def generate(self, job: Job, requests: Sequence[Request], policy: RunPolicy) -> None:
        """Runs requests together as the study's owner, whatever target they name, and emits their events."""
        router, own = self.gateway.router, [self._own(request) for request in requests]
        drafts = {(request.settings.draft, request.settings.speculate is False) for request in requests}
        if self.placed is None or any(draft != self.draft_name or (draft and is_off) for draft, is_off in drafts):
            return router.generate(job, own, policy)
        prepared = Prepared(self._with_room(job), resolve_requests(own, self.gateway.presets))
        router.local.generate(job, prepared, policy)

    def use(self, job: Job, work: Callable[[Lease], Result]) -> Result:
        """Calls `work` with the loaded model, alone on its device."""
        return self.gateway.router.local.use(job, self._with_room(job), work)

    def with_templates(self, request: Request) -> ResolvedRequest:
        return resolve_requests([self._own(request)], self.gateway.presets)[0]

    def beside_replies(self, job: Job, function: Callable[[], Result]) -> Result:
        """Calls a function that runs this target in another process. No timing or loading happens meanwhile."""
        if self.placed is None:
            return function()
        needed = sum(each.option.process_bytes or 0 for each in (self.placed, self.placed.draft) if each)
        return self.gateway.router.local.run_in_background(job, self.placed, function, needed)

    def script(self) -> str | None:
        """Returns a program that runs this target without Tokenpace, if its backend can write one."""
        assert self.placed
        presets = self.gateway.presets
        template = presets.model(Target.parse(self.name).model).template
        fallback = presets.template(template).jinja if template else None
        return provider_of(self.target.device).write_script(self.placed.ready, fallback)

    def _own(self, request: Request) -> Request:
        return request.model_copy(update={"target": self.name, "owner": self.gateway.owner or request.owner})

    def _with_room(self, job: Job) -> Placed:
        assert self.placed
        if not self.gateway.may_evict:
            self.gateway.router.local.make_room(job, self.placed)
        return self.placed
