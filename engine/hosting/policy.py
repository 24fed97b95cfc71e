"""What visitors may ask for. Each check gives back the request that will really run, or refuses it."""

import itertools
import json
import logging
from collections.abc import Iterable, Sequence

from pydantic import BaseModel

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.schemas import depth_of
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS, Settings
from tokenpace.engine.core.target import HIGHEST_FIRST, Target
from tokenpace.engine.engine import Engine
from tokenpace.engine.hosting.limits import Admission, Limits
from tokenpace.engine.hosting.menu import Menu
from tokenpace.engine.studies.batch.spec import DEFAULT_BATCH_TOKENS, Batch
from tokenpace.engine.studies.bench.spec import Benchmark
from tokenpace.engine.studies.bench.workloads import resolve_workloads
from tokenpace.engine.studies.prompts.items import to_item
from tokenpace.engine.studies.prompts.reader import PromptFile
from tokenpace.engine.studies.quality.spec import QualityRequest

log = logging.getLogger(__name__)
CHARACTERS_PER_TOKEN = 4
MIN_STEP_TOKENS = 100  # however short, a timed step has its pause and its stored run
# A field that is not named here is refused unless it has its default, so a new one is closed until it is opened.
_OPEN_FIELDS: dict[type, set[str]] = {
    Request: {"target", "prompt", "messages", "system", "raw", "template", "settings", "reuse_key", "logprobs"},
    Batch: {"target", "prompts", "file", "column", "output", "resume", "batch_size", "samples", "chat"}
    | {"system", "template", "settings"},
    QualityRequest: {"target", "reference", "prompts", "file", "conversation", "raw", "system", "template"}
    | {"max_tokens"},
    Benchmark: {"targets", "workloads", "repeats", "settings", "pause_s"},
}


class Policy:
    def __init__(self, engine: Engine, menu: Menu, limits: Limits) -> None:
        self.menu, self.limits, self.admission = menu, limits, Admission(limits)
        self._presets, self._studies = engine.presets, engine.studies

    def study(self, request: BaseModel) -> BaseModel:
        """A kind of study that is not named here is closed to visitors."""
        match request:
            case Batch():
                batch = self.batch(request)
                settings = self._settings(batch.settings, None)
                return batch.model_copy(update={"target": self._target(batch.target), "settings": settings})
            case QualityRequest():
                return self.quality(request)
            case Benchmark():
                return self.benchmark(request)
        raise InputError("This server does not do that for visitors. Run Tokenpace on your own machine for it.")

    def make_room_for_a_study(self) -> None:
        try:
            self._studies.trim_visitors(self.limits.kept_studies - 1)
        except TokenpaceError:
            log.info("Visitors' oldest studies could not be deleted", exc_info=True)

    def request(self, request: Request) -> Request:
        self._fields(request)
        self._prompt(request.conversation(), request.settings)
        settings = self._settings(request.settings, DEFAULT_MAX_TOKENS)
        return request.model_copy(update={"target": self._target(request.target), "settings": settings})

    def requests(self, requests: Sequence[Request]) -> list[Request]:
        self._replies(len(requests))
        allowed = [self.request(request) for request in requests]
        self._total([(self._prompt(r.conversation()), r.settings.max_tokens or 0) for r in allowed])
        return allowed

    def run(self, run: Run) -> Run:
        """An earlier run, to be replayed: the operator may since have withdrawn its target or lowered a limit."""
        target = self.menu.resolve(self.menu.name_of(Target.parse(run.target)))
        settings = self.menu.names.hide(run.settings)  # a draft is stored by its real name
        return run.model_copy(update={"target": str(target), "settings": self._settings(settings, DEFAULT_MAX_TOKENS)})

    def batch(self, batch: Batch) -> Batch:
        """Each of its requests is checked again as it is sent, and so stays in the visitor's own words."""
        self._fields(batch)
        sizes = self._prompts(batch, batch.column, batch.settings) or [0]
        self._replies(len(sizes) * batch.samples_per_prompt)
        settings = self._settings(batch.settings, DEFAULT_BATCH_TOKENS).replace(draft=batch.settings.draft)
        self._total([(each, settings.max_tokens or 0) for each in sizes * batch.samples_per_prompt])
        size = min(batch.batch_size, self.limits.batch_replies)
        if self.menu.resolve(batch.target).remote:
            size = min(size, self.limits.requests_at_once)
        return batch.model_copy(update={"settings": settings, "batch_size": size})

    def quality(self, request: QualityRequest) -> QualityRequest:
        self._fields(request)
        turns, system = request.conversation or (), Message(role="system", content=request.system or "")
        sizes = [self._prompt([system, *turns[: i + 1]]) for i, turn in enumerate(turns) if turn.role == "user"]
        self._replies(len(sizes := sizes + self._prompts(request)))
        given = request.max_tokens != QualityRequest.model_fields["max_tokens"].default
        length = self._length(request.max_tokens if given else None, request.max_tokens)
        self._total([(size, length) for size in sizes])
        target = Target.parse_local(self._target(request.target))
        reference = (
            Target.parse_local(self._target(request.reference))
            if request.reference
            else self._best(self.menu.find(request.target).target)
        )
        return request.model_copy(update={"target": str(target), "reference": str(reference), "max_tokens": length})

    def benchmark(self, spec: Benchmark) -> Benchmark:
        self._fields(spec)
        targets = tuple(dict.fromkeys(map(self._target, spec.targets)))
        spec = spec.model_copy(update={"targets": targets, "settings": self._settings(spec.settings, None)})
        tokens = 0
        for workload in resolve_workloads(spec, self._presets.load()):
            for request in workload.requests:
                text = sum(len(message.content) for message in request.conversation()) // CHARACTERS_PER_TOKEN
                read = workload.prompt_tokens or text
                self._size(read * CHARACTERS_PER_TOKEN)
                tokens += max(MIN_STEP_TOKENS, read + self._length(request.settings.max_tokens, DEFAULT_MAX_TOKENS))
        if (tokens := tokens * len(targets) * (spec.repeats + 1)) > self.limits.bench_tokens:
            raise InputError(
                f"This benchmark would read and write about {tokens:,} tokens; this server's limit is "
                f"{self.limits.bench_tokens:,}. Choose fewer repeats, targets or workloads."
            )
        return spec

    def _target(self, name: str) -> str:
        return str(self.menu.resolve(name))

    def _best(self, target: Target) -> Target:
        kin = [o.target for o in self.menu.offers if o.ready and o.target.model == target.model and not o.target.remote]
        if not (others := [other for other in kin if other != target]):
            raise InputError("This server has that model in one form only. Choose a reference yourself.")
        return min(others, key=lambda other: HIGHEST_FIRST.index(other.precision))

    def _fields(self, asked: Request | Batch | QualityRequest | Benchmark) -> None:
        if closed := sorted(asked.model_dump(exclude_defaults=True, exclude=_OPEN_FIELDS[type(asked)])):
            raise InputError(f"On this server, visitors cannot set {', '.join(closed)}. Leave that out.")
        if asked.template is not None and asked.template not in (templates := self._presets.load().templates):
            raise InputError(f"This server runs only its own templates: {', '.join(templates)}.")

    def _settings(self, settings: Settings, default_length: int | None) -> Settings:
        if not settings.kv_cache:
            raise InputError("On this server the KV cache stays on, since a reply without it holds up the others.")
        if (depth := depth_of(settings.json_schema)) > self.limits.schema_depth:
            raise InputError(f"The schema is nested {depth} deep; this server's limit is {self.limits.schema_depth}.")
        length = settings.max_tokens or default_length
        changes = {
            "max_tokens": length and self._length(settings.max_tokens, length),
            "draft": settings.draft and self._target(settings.draft),
        }
        return settings.model_copy(update=changes)

    def _length(self, asked: int | None, default: int) -> int:
        limit = self.limits.reply_tokens
        if asked and asked > limit:
            raise InputError(f"A reply can have {limit:,} tokens on this server, not {asked:,}. Ask for fewer.")
        return asked or min(default, limit)

    def _prompt(self, messages: Iterable[Message], settings: Settings | None = None) -> int:
        lists = (settings.json_schema, settings.stop, settings.stop_tokens, settings.logit_bias) if settings else ()
        size = sum(len(json.dumps(each, ensure_ascii=False)) for each in lists if each)
        size += sum(max(len(message.content), 16) for message in messages)  # an empty one costs its template's tokens
        self._size(size)
        return size

    def _total(self, replies: Sequence[tuple[int, int]]) -> None:
        """Each is a prompt's characters and a reply's tokens."""
        tokens = sum(characters // CHARACTERS_PER_TOKEN + length for characters, length in replies)
        if len(replies) > 1 and tokens > self.limits.bench_tokens:
            raise InputError(
                f"These replies would read and write about {tokens:,} tokens; this server's limit is "
                f"{self.limits.bench_tokens:,}. Ask for fewer, or shorter ones."
            )

    def _size(self, characters: int) -> None:
        if characters > self.limits.prompt_characters:
            raise InputError(
                f"The prompt has {characters:,} characters, with any earlier turns, stops and schema; this server's "
                f"limit is {self.limits.prompt_characters:,}. Shorten it, or start a new chat."
            )

    def _prompts(
        self, asked: Batch | QualityRequest, column: str | None = None, settings: Settings | None = None
    ) -> list[int]:
        """The size of each, as far as the limit."""
        typed = (to_item(prompt, None) for prompt in asked.prompts or ())
        source = PromptFile(asked.file, column=column) if asked.file else typed
        items = list(itertools.islice(source, self.limits.batch_replies + 1))
        system = [Message(role="system", content=asked.system)] if asked.system else []
        turns = (item.messages or [Message(role="user", content=item.context)] for item in items)
        return [self._prompt([*each, *system], settings) for each in turns]

    def _replies(self, count: int) -> None:
        if count > (limit := self.limits.batch_replies):
            raise InputError(f"This server writes at most {limit:,} replies to one request. Ask for fewer.")
