"""Checks visitors' requests against the limits. Each check returns the request that will run, or refuses it.

A field of a request is closed to visitors until it is listed in `OPEN_FIELDS`.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pydantic import BaseModel

from tokenpace.engine.core.attachments import Attachment
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Message, PromptSize, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.schemas import depth_of
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS, Settings
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.tools import Tool, ToolCall
from tokenpace.engine.datasets.cases import BUILT_IN_TOKENS, CaseReader
from tokenpace.engine.datasets.cells import as_text
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.datasets.messages import Pictures
from tokenpace.engine.datasets.reader import read_items
from tokenpace.engine.datasets.templates import only_names_columns
from tokenpace.engine.engine import Engine
from tokenpace.engine.hosting.limits import Admission, Limits
from tokenpace.engine.hosting.retention import Retention
from tokenpace.engine.hosting.served import ServedTargets
from tokenpace.engine.studies.batch.records import DEFAULT_BATCH_TOKENS, Batch
from tokenpace.engine.studies.bench.records import Benchmark
from tokenpace.engine.studies.bench.workloads import resolve_workloads
from tokenpace.engine.studies.compare.records import ComparisonRequest
from tokenpace.engine.studies.evaluate.records import EvalRequest
from tokenpace.engine.studies.quality import QualityRequest
from tokenpace.engine.tasks.encoders import EmbeddingRequest

CHARACTERS_PER_TOKEN = PromptSize.CHARACTERS_PER_TOKEN
MIN_TURN_CHARACTERS = 16  # an empty turn still costs its template's tokens
MIN_STEP_TOKENS = 100  # even a short benchmark step costs a pause and a stored run
_REGEX_ASSERTION = re.compile(r"regex(?:\([\d.]+\))?:")

_PROMPTING = {"system", "raw", "template"}
_PROMPT_SET = {"prompts", "file", "column"}
OPEN_FIELDS: dict[type[BaseModel], set[str]] = {
    Message: {"role", "content", "reasoning", "tool_calls", "tool_call_id", "images", "files"},
    Attachment: {"name", "text", "pages_without_text"},
    Tool: {"name", "description", "parameters"},
    ToolCall: {"name", "arguments", "id"},
    Settings: {"max_tokens", "temperature", "top_k", "top_p", "min_p", "seed"}
    | {"repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"}
    | {"stop", "stop_tokens", "eos_token", "ignore_eos", "json_schema", "draft", "speculate"}
    | {"think", "reasoning_effort", "thinking_tokens"},
    Request: {"target", "prompt", "messages", "settings", "reuse_key", "logprobs", *_PROMPTING}
    | {"tools", "tool_choice", "forced_tool", "parallel_tool_calls"}
    | {"continue_final_message", "template_arguments", "prompt_ids", "score_prompt", "images", "files"},
    ComparisonRequest: {"requests", "together", "mark_partings", "blind", "turn", "only", "variants", "pause_s"},
    Batch: {"target", "output", "resume", "batch_size", "samples", "chat", "settings", "brief", "prompt_template"}
    | {*_PROMPT_SET, *_PROMPTING},
    QualityRequest: {"target", "reference", "conversation", "max_tokens", *_PROMPT_SET, *_PROMPTING},
    Benchmark: {"targets", "workloads", "repeats", "settings", "pause_s"},
    EvalRequest: {"targets", "cases", "expected", "check", "choices", "settings", *_PROMPT_SET, *_PROMPTING}
    | {"tools", "min_accuracy", "max_p95_s", "max_memory", "fresh"},
}
_WHY = {"kv_cache": "On this server the KV cache stays on, since a reply without it holds up the others."}


class VisitorPolicy:
    """Holds the rules and the counters that all visitors of one public server share."""

    def __init__(self, engine: Engine, served: ServedTargets, limits: Limits) -> None:
        self.served, self.limits, self.admission = served, limits, Admission(limits)
        self._method_of = engine.router.tasks.method
        self._presets, self.retention = engine.presets, Retention(engine, limits)

    def request(self, request: Request) -> Request:
        _refuse_closed_fields(request)
        self._template(request.template)
        settings = self._settings(request.settings, DEFAULT_MAX_TOKENS)
        self._turn_tokens(request.model_copy(update={"settings": settings}))
        target = self.served.resolve(request.target)
        is_unset = request.settings.max_tokens is None and settings.thinking_tokens is None
        if is_unset and not (request.raw or target.remote or target.task):  # a thinking model must still answer
            settings = settings.model_copy(update={"thinking_tokens": (settings.max_tokens or 0) // 2})
        return request.model_copy(update={"target": str(target), "settings": settings})

    def requests(self, requests: Sequence[Request]) -> list[Request]:
        self.limits.check("batch_replies", len(requests))
        allowed = [self.request(request) for request in requests]
        self._check_total([tokens for request in allowed for tokens in self._turn_tokens(request)])
        return allowed

    def embeddings(self, request: EmbeddingRequest) -> EmbeddingRequest:
        sizes = [max(len(text), MIN_TURN_CHARACTERS) for text in request.texts]
        self.limits.check("prompt_characters", max(sizes))
        tokens = sum(size // CHARACTERS_PER_TOKEN for size in sizes)
        self.limits.check("bench_tokens", tokens, work="These texts", way_out="Send fewer.")
        return request.model_copy(update={"target": self._target(request.target)})

    def run(self, run: Run) -> Run:
        """Checks a run that is to be replayed, since the operator may have withdrawn its target or lowered a limit."""
        target = self._target(self.served.public_name(run.target))
        settings = self.served.names.redact(run.settings)  # a draft is stored by its real name
        _refuse_closed_fields(settings)
        return run.model_copy(update={"target": target, "settings": self._settings(settings, DEFAULT_MAX_TOKENS)})

    def study(self, request: BaseModel) -> BaseModel:
        """Checks a study's request. A kind of study that is not named here is closed to visitors."""
        checks: dict[type, Callable[[Any], BaseModel]] = {
            ComparisonRequest: self._comparison,
            Batch: self._batch,
            QualityRequest: self._quality,
            Benchmark: self._benchmark,
            EvalRequest: self._evaluation,
        }
        if type(request) not in checks:
            raise InputError("This server does not do that for visitors. Run Tokenpace on your own machine.")
        _refuse_closed_fields(request)
        return checks[type(request)](request)

    def _comparison(self, comparison: ComparisonRequest) -> ComparisonRequest:
        return comparison.model_copy(update={"requests": tuple(map(self.request, comparison.requests))})

    def _batch(self, batch: Batch) -> Batch:
        self._template(batch.template)
        self._prompt_templates([batch.prompt_template] if batch.prompt_template else [])
        target, settings = self.served.resolve(batch.target), self._settings(batch.settings, DEFAULT_BATCH_TOKENS)
        as_sent = batch.with_prompt_of(self._method_of(target))
        items = [Item(None, prompt="")] if batch.unconditional else self._items(as_sent)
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
        steps = []
        for workload in resolve_workloads(spec, self._presets.load()):
            for request in workload.requests:
                text = sum(message.characters for message in request.conversation()) // CHARACTERS_PER_TOKEN
                read = workload.prompt_tokens or text
                self.limits.check("prompt_characters", read * CHARACTERS_PER_TOKEN)
                written = self._length(request.settings.max_tokens, DEFAULT_MAX_TOKENS)
                steps.append(max(MIN_STEP_TOKENS, read + written) * len(targets) * (spec.repeats + 1))
        way_out = "Choose fewer repeats, targets or workloads."
        self.limits.check("bench_tokens", sum(steps), work="This benchmark", way_out=way_out)
        return spec

    def _evaluation(self, request: EvalRequest) -> EvalRequest:
        if callable(request.check) or request.check_name.strip().lower().startswith("regex"):
            raise InputError("This server runs no check of your own, such as a regular expression. Choose another.")
        self._template(request.template)
        self._prompt_templates(request.prompts)
        length = BUILT_IN_TOKENS if request.built_in else DEFAULT_BATCH_TOKENS
        settings = request.settings if request.ranks else self._settings(request.settings, length)
        targets = tuple(dict.fromkeys(map(self._target, request.targets)))
        if request.ranks and any(Target.parse(target).task for target in targets):  # its reply would have no limit
            raise InputError("A saved task writes its answer, and ranks none. Choose another check.", field="check")
        request = request.model_copy(update={"targets": targets, "settings": settings})
        pictures = Pictures(limits=self.limits.for_a_picture)  # no folder, so a cell names no file of the server's
        as_sent = request.with_prompts_of(map(self._method_of, targets))
        reader, tokens = CaseReader(as_sent, self.limits.unpacked_bytes, pictures), list[int]()
        for variant in reader.variants:
            cases = list(itertools.islice(reader.under(variant), self.limits.evaluation_replies + 1))
            answers = request.choices or {as_text(case.expected) for case in cases}
            for case in cases:
                try:
                    if _REGEX_ASSERTION.search(as_text(case.expected)):  # any column can be read as assertions
                        raise InputError("This server runs no regular expression of your own. Use another assertion.")
                    asked = reader.request(case.item)
                    if request.ranks:  # the model reads each answer, and writes no reply
                        tokens += [self._prompt_tokens(asked, case.choices or answers)] * len(targets)
                    else:
                        tokens += self._row(case.item, asked) * len(targets)
                except InputError as error:
                    raise reader.at(case.item.line, case.number, error) from error
                self.limits.check("evaluation_replies", len(tokens))
        self._check_total(tokens)
        return request

    def _target(self, name: str) -> str:
        return str(self.served.resolve(name))

    def _reference_for(self, name: str) -> str:
        """Returns the model's highest served precision. A lower reference would blame its own loss on the target."""
        target = self.served.find(name).target
        fidelity = {
            other.name: other.target.fidelity
            for other in self.served.named
            if other.ready and other.target.model == target.model and other.target != target and not other.target.remote
        }
        best = max(fidelity, key=lambda other: fidelity[other], default=None)
        if best is None or fidelity[best] < target.fidelity:
            raise InputError(
                f"This server has no higher precision of that model than {target.precision}, to measure it against. "
                "Choose a lower precision to measure, or name a reference yourself."
            )
        return best

    def _prompt_templates(self, templates: Sequence[str]) -> None:
        self.limits.check("prompt_characters", sum(map(len, templates)))
        if not all(map(only_names_columns, templates)):
            raise InputError("On this server a prompt can only name columns, as {{text}}. Leave out the rest.")

    def _template(self, name: str | None) -> None:
        if name is not None and name not in (templates := self._presets.load().templates):
            raise InputError(f"This server runs only its own templates: {', '.join(templates)}.")

    def _settings(self, settings: Settings, default_length: int | None) -> Settings:
        self.limits.check("schema_depth", depth_of(settings.json_schema))
        length = settings.max_tokens or default_length
        changes = {
            "max_tokens": length and self._length(settings.max_tokens, length),
            "draft": settings.draft and self._target(settings.draft),
        }
        return settings.model_copy(update=changes)

    def _items(self, asked: Batch | QualityRequest) -> list[Item]:
        """Reads one row more than the limit allows, which is enough to refuse a longer file."""
        unpacked, pictures = self.limits.unpacked_bytes, Pictures(limits=self.limits.for_a_picture)
        template = asked.prompt_template if isinstance(asked, Batch) else None
        items = read_items(asked.prompts, asked.file, asked.column, unpacked, template=template, pictures=pictures)
        return list(itertools.islice(items, self.limits.batch_replies + 1))

    def _prompt_set(self, items: Sequence[Item], system: str | None, settings: Settings, times: int = 1) -> None:
        """Checks rows that are each answered this many `times`. The `settings` have been checked already."""
        self.limits.check("batch_replies", sum(item.replies for item in items) * times)
        tokens = []
        for number, item in enumerate(items, 1):
            try:
                if item.problem:  # a row with a problem is written to the output, and never sent to the model
                    self.limits.check("prompt_characters", len(item.context))
                else:
                    tokens += self._row(item, item.request(settings, raw=item.prompt == "", system=system))
            except InputError as error:
                raise InputError(f"{item.place(number).capitalize()}: {error}") from error
        self._check_total(tokens * times)

    def _row(self, item: Item, request: Request) -> list[int]:
        """Checks a row with its own settings and system prompt, and returns the tokens of each of its turns."""
        if item.settings.get("draft"):
            raise InputError("On this server, a row cannot name a draft. Choose one for all rows.")
        _refuse_closed_fields(request)
        return self._turn_tokens(request, item.follow_ups)

    def _length(self, asked: int | None, default: int) -> int:
        """Returns the length limit of a reply: the one that was asked for, or the default within the server's limit."""
        self.limits.check("reply_tokens", asked or 0, field="settings.max_tokens")
        return asked or min(default, self.limits.reply_tokens)

    def _prompt_tokens(self, request: Request, more: Iterable[str] = ()) -> int:
        """Checks a prompt, with `more` texts added to it, and returns about how many tokens it has."""
        settings, tools = request.settings, [tool.model_dump() for tool in request.tools]
        schemas = (settings.json_schema, *(tool.parameters for tool in request.tools))
        self.limits.check("schema_depth", max(map(depth_of, schemas)))
        if any(isinstance(value, dict | list | tuple) for value in request.template_arguments.values()):
            raise InputError("On this server, a template's argument is a text, a number, true or false.")
        turns = [*(m.characters + len(m.tool_call_id or "") for m in request.conversation()), *map(len, more)]
        extras = (settings.json_schema, settings.stop, settings.stop_tokens, settings.logit_bias, tools)
        size = sum(max(turn, MIN_TURN_CHARACTERS) for turn in turns) + len(request.prompt_ids) * CHARACTERS_PER_TOKEN
        size += sum(len(json.dumps(each, ensure_ascii=False)) for each in extras if each)
        # A template may write an argument in every turn.
        size += sum(len(name) + len(str(value)) * len(turns) for name, value in request.template_arguments.items())
        self.limits.check("prompt_characters", size)
        picture_limits, images = self.limits.for_a_picture, request.all_images
        picture_limits.check_count(len(images))
        for image in images:
            picture_limits.check_bytes(len(image.data))
            picture_limits.check_pixels(image.width, image.height)
        return size // CHARACTERS_PER_TOKEN + len(images) * PromptSize.PICTURE_TOKENS

    def _turn_tokens(self, request: Request, follow_ups: Sequence[str] = ()) -> list[int]:
        """Returns about how many tokens each turn reads and writes. A scored prompt counts once per alternative."""
        length = self._length(request.settings.max_tokens or DEFAULT_MAX_TOKENS, DEFAULT_MAX_TOKENS)
        turns = range(len(follow_ups) + 1)
        tokens = [self._prompt_tokens(request, follow_ups[:turn]) + (turn + 1) * length for turn in turns]
        if request.score_prompt:
            tokens[0] += (tokens[0] - length) * (request.logprobs or 0)
            way_out = "Ask for fewer alternatives, or shorten it."
            self.limits.check("bench_tokens", sum(tokens), work="Scoring this prompt", way_out=way_out)
        return tokens

    def _check_total(self, tokens: Sequence[int]) -> None:
        """Checks the tokens of several replies together. A single reply is bounded by its prompt and its length."""
        if len(tokens) > 1:
            way_out = "Ask for fewer, or shorter ones."
            self.limits.check("bench_tokens", sum(tokens), work="These replies", way_out=way_out)


def _refuse_closed_fields(asked: BaseModel) -> None:
    """Raises an InputError if a field that is not listed, at any depth, differs from its default."""
    if closed := sorted(set(_closed(asked))):
        general = f"On this server, visitors cannot set {', '.join(closed)}. Leave that out."
        raise InputError(_WHY.get(closed[0], general), "closed_field", field=closed[0])


def _closed(value: object) -> Iterator[str]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _closed(each)
    elif isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            if name in OPEN_FIELDS.get(type(value), ()):
                yield from _closed(getattr(value, name))
            elif getattr(value, name) != field.get_default(call_default_factory=True):
                yield name
