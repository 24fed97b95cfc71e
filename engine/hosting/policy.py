"""What visitors may ask for. Each check gives back the request that will really run, or refuses it."""

import itertools
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.schemas import depth_of
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS, Settings
from tokenpace.engine.core.target import Target
from tokenpace.engine.engine import Engine
from tokenpace.engine.hosting.limits import Admission, Limits
from tokenpace.engine.hosting.open_fields import refuse_closed_fields
from tokenpace.engine.hosting.served import ServedTargets
from tokenpace.engine.studies.batch.spec import DEFAULT_BATCH_TOKENS, Batch
from tokenpace.engine.studies.bench.spec import Benchmark
from tokenpace.engine.studies.bench.workloads import resolve_workloads
from tokenpace.engine.studies.compare.records import ComparisonRequest
from tokenpace.engine.studies.evaluate.cases import BUILT_IN_TOKENS, Case, CaseReader
from tokenpace.engine.studies.evaluate.checks import as_text
from tokenpace.engine.studies.evaluate.spec import EvalRequest
from tokenpace.engine.studies.evaluate.variants import only_names_columns
from tokenpace.engine.studies.prompts.items import Item
from tokenpace.engine.studies.prompts.reader import read_items
from tokenpace.engine.studies.quality.spec import QualityRequest

log = logging.getLogger(__name__)
CHARACTERS_PER_TOKEN = 4
MIN_STEP_TOKENS = 100  # however short, a timed step has its pause and its stored run
MIN_TURN_CHARACTERS = 16  # an empty turn still costs its template's tokens
UNPACKED_TIMES = 8  # a packed upload may unpack to this many times the limit on uploads


class _Cost(NamedTuple):
    """Of one reply, in tokens."""

    read: int
    written: int


class Policy:
    def __init__(self, engine: Engine, served: ServedTargets, limits: Limits) -> None:
        self.served, self.limits, self.admission = served, limits, Admission(limits)
        self.menu = served
        self._presets, self._studies = engine.presets, engine.studies

    def request(self, request: Request) -> Request:
        refuse_closed_fields(request)
        self._template(request.template)
        self._size(request.conversation(), request.settings)
        settings = self._settings(request.settings, DEFAULT_MAX_TOKENS)
        return request.model_copy(update={"target": self._target(request.target), "settings": settings})

    def requests(self, requests: Sequence[Request]) -> list[Request]:
        self._count(len(requests))
        allowed = [self.request(request) for request in requests]
        self._total([self._cost(request.conversation(), request.settings) for request in allowed])
        return allowed

    def run(self, run: Run) -> Run:
        """An earlier run, to be replayed: the operator may since have withdrawn its target or lowered a limit."""
        target = self._target(self.served.name_of(Target.recorded(run.target)))
        settings = self.served.names.hide(run.settings)  # a draft is stored by its real name
        refuse_closed_fields(settings)
        return run.model_copy(update={"target": target, "settings": self._settings(settings, DEFAULT_MAX_TOKENS)})

    def study(self, request: BaseModel) -> BaseModel:
        """A kind of study that is not named here is closed to visitors."""
        checks: dict[type, Callable[[Any], BaseModel]] = {
            ComparisonRequest: self._comparison,
            Batch: self._batch,
            QualityRequest: self._quality,
            Benchmark: self._benchmark,
            EvalRequest: self._evaluation,
        }
        if type(request) not in checks:
            raise InputError("This server does not do that for visitors. Run Tokenpace on your own machine.")
        refuse_closed_fields(request)
        return checks[type(request)](request)

    def delete_oldest_studies(self) -> None:
        try:
            self._studies.trim_visitors(self.limits.kept_studies)
        except TokenpaceError:
            log.info("Visitors' oldest studies could not be deleted", exc_info=True)

    def _comparison(self, comparison: ComparisonRequest) -> ComparisonRequest:
        return comparison.model_copy(update={"requests": tuple(map(self.request, comparison.requests))})

    def _batch(self, batch: Batch) -> Batch:
        self._template(batch.template)
        target, settings = self.served.resolve(batch.target), self._settings(batch.settings, DEFAULT_BATCH_TOKENS)
        items = [Item(None, prompt="")] if batch.unconditional else self._items(batch)
        self._prompt_set(items, batch.system, settings, batch.samples_per_prompt)
        size = min(batch.batch_size, self.limits.batch_replies)
        size = min(size, self.limits.requests_at_once) if target.remote else size
        return batch.model_copy(update={"target": str(target), "settings": settings, "batch_size": size})

    def _quality(self, request: QualityRequest) -> QualityRequest:
        self._template(request.template)
        given = request.max_tokens != QualityRequest.model_fields["max_tokens"].default
        length = self._length(request.max_tokens if given else None, request.max_tokens)
        turns = request.conversation or ()
        asked = [Item(None, messages=turns[: i + 1]) for i, turn in enumerate(turns) if turn.role == "user"]
        self._prompt_set(asked or self._items(request), request.system, Settings(max_tokens=length))
        target = Target.parse_local(self._target(request.target))
        reference = Target.parse_local(self._target(request.reference or self._reference_for(request.target)))
        return request.model_copy(update={"target": str(target), "reference": str(reference), "max_tokens": length})

    def _benchmark(self, spec: Benchmark) -> Benchmark:
        targets = tuple(dict.fromkeys(map(self._target, spec.targets)))
        spec = spec.model_copy(update={"targets": targets, "settings": self._settings(spec.settings, None)})
        tokens = 0
        for workload in resolve_workloads(spec, self._presets.load()):
            for request in workload.requests:
                text = sum(len(message.content) for message in request.conversation()) // CHARACTERS_PER_TOKEN
                read = workload.prompt_tokens or text
                self._characters(read * CHARACTERS_PER_TOKEN)
                tokens += max(MIN_STEP_TOKENS, read + self._length(request.settings.max_tokens, DEFAULT_MAX_TOKENS))
        if (tokens := tokens * len(targets) * (spec.repeats + 1)) > self.limits.bench_tokens:
            raise InputError(
                f"This benchmark would read and write about {tokens:,} tokens; this server's limit is "
                f"{self.limits.bench_tokens:,}. Choose fewer repeats, targets or workloads."
            )
        return spec

    def _evaluation(self, request: EvalRequest) -> EvalRequest:
        if callable(request.check) or request.check_name.strip().lower().startswith("regex"):
            raise InputError("This server runs no check of your own, such as a regular expression. Choose another.")
        self._template(request.template)
        self._characters(sum(map(len, request.prompts)))
        if not all(map(only_names_columns, request.prompts)):
            raise InputError("On this server a prompt can only name columns, as {{text}}. Leave out the rest.")
        length = BUILT_IN_TOKENS if request.built_in else DEFAULT_BATCH_TOKENS
        settings = request.settings if request.ranks else self._settings(request.settings, length)
        targets = tuple(dict.fromkeys(map(self._target, request.targets)))
        request = request.model_copy(update={"targets": targets, "settings": settings})
        reader, costs = CaseReader(request, UNPACKED_TIMES * self.limits.upload_bytes), list[_Cost]()
        for variant in reader.variants:
            cases = list(itertools.islice(reader.under(variant), self.limits.evaluation_replies + 1))
            answers = request.choices or {as_text(case.expected) for case in cases}
            for case in cases:
                try:
                    costs += self._case(request, case, answers) * len(targets)
                except InputError as error:
                    raise reader.at(case.item.line, case.number, error) from error
                if len(costs) > (limit := self.limits.evaluation_replies):
                    raise InputError(
                        f"An evaluation can have {limit:,} replies on this server: cases times targets times prompts. "
                        "Choose fewer."
                    )
        self._total(costs)
        return request

    def _case(self, request: EvalRequest, case: Case, answers: Iterable[str]) -> list[_Cost]:
        if not request.ranks:
            return self._row(case.item, request.system, request.settings)
        # It writes no reply, and reads each answer.
        listed = [Message(role="assistant", content=answer) for answer in case.choices or answers]
        system = [Message(role="system", content=request.system)] if request.system else []
        return [self._cost([*system, *case.item.conversation(), *listed], Settings())]

    def _target(self, name: str) -> str:
        return str(self.served.resolve(name))

    def _reference_for(self, name: str) -> str:
        """Against a lower precision, the reference's own loss would be laid at the target's door."""
        target = self.served.find(name).target
        fidelity = {
            offer.name: offer.target.precision_record.fidelity
            for offer in self.served.offers
            if offer.ready and offer.target.model == target.model and offer.target != target and not offer.target.remote
        }
        best = max(fidelity, key=lambda other: fidelity[other], default=None)
        if best is None or fidelity[best] < target.precision_record.fidelity:
            raise InputError(
                f"This server has no higher precision of that model than {target.precision}, to measure it against. "
                "Choose a lower precision to measure, or name a reference yourself."
            )
        return best

    def _template(self, name: str | None) -> None:
        if name is not None and name not in (templates := self._presets.load().templates):
            raise InputError(f"This server runs only its own templates: {', '.join(templates)}.")

    def _settings(self, settings: Settings, default_length: int | None) -> Settings:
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

    def _items(self, asked: Batch | QualityRequest) -> list[Item]:
        """As far as one beyond the limit."""
        items = read_items(asked.prompts, asked.file, asked.column, UNPACKED_TIMES * self.limits.upload_bytes)
        return list(itertools.islice(items, self.limits.batch_replies + 1))

    def _prompt_set(self, items: Sequence[Item], system: str | None, settings: Settings, times: int = 1) -> None:
        """`settings` have been allowed. Each row is answered this many `times`."""
        self._count(sum(item.replies for item in items) * times)
        costs = []
        for number, item in enumerate(items, 1):
            try:
                costs += self._row(item, system, settings)
            except InputError as error:
                raise InputError(f"{item.place(number).capitalize()}: {error}") from error
        self._total(costs * times)

    def _row(self, item: Item, system: str | None, settings: Settings) -> list[_Cost]:
        """The cost of each of its turns, under its own settings."""
        if item.problem:  # it is written out with its problem, and never sent
            return [self._cost([Message(role="user", content=item.context)], Settings())]
        if item.settings.get("draft"):
            raise InputError("On this server, a row cannot name a draft. Choose one for all rows.")
        settings = item.settings_over(settings)
        turns = [Message(role="system", content=system)] if system and not item.has_system else []
        turns += item.conversation()
        refuse_closed_fields(settings, *turns)
        length = settings.max_tokens or DEFAULT_MAX_TOKENS
        self._settings(settings.replace(draft=None, max_tokens=length), None)
        later = [Message(role="user", content=text) for text in item.follow_ups]
        sizes = (self._size([*turns, *later[:earlier]], settings) for earlier in range(item.replies))
        return [_Cost(size // CHARACTERS_PER_TOKEN + earlier * length, length) for earlier, size in enumerate(sizes)]

    def _cost(self, messages: Iterable[Message], settings: Settings) -> _Cost:
        return _Cost(self._size(messages, settings) // CHARACTERS_PER_TOKEN, settings.max_tokens or 0)

    def _size(self, messages: Iterable[Message], settings: Settings) -> int:
        lists = (settings.json_schema, settings.stop, settings.stop_tokens, settings.logit_bias)
        size = sum(len(json.dumps(each, ensure_ascii=False)) for each in lists if each)
        size += sum(max(len(message.content), MIN_TURN_CHARACTERS) for message in messages)
        self._characters(size)
        return size

    def _characters(self, characters: int) -> None:
        if characters > self.limits.prompt_characters:
            raise InputError(
                f"The prompt has {characters:,} characters, with any earlier turns, stops and schema; this server's "
                f"limit is {self.limits.prompt_characters:,}. Shorten it, or start a new chat."
            )

    def _count(self, replies: int) -> None:
        if replies > (limit := self.limits.batch_replies):
            raise InputError(f"This server writes at most {limit:,} replies to one request. Ask for fewer.")

    def _total(self, costs: Sequence[_Cost]) -> None:
        if len(costs) > 1 and (tokens := sum(map(sum, costs))) > self.limits.bench_tokens:
            raise InputError(
                f"These replies would read and write about {tokens:,} tokens; this server's limit is "
                f"{self.limits.bench_tokens:,}. Ask for fewer, or shorter ones."
            )
