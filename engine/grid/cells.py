"""Gets one target's reply to each case, by a request or from the cache. Each reply is a cell of the target's row."""

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.machine import CpuWatch
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.policy import EVALUATE, WARM_UP
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.datasets.cases import Case, CaseReader
from tokenpace.engine.datasets.messages import plain_calls
from tokenpace.engine.decoding.choice import rank_answers
from tokenpace.engine.decoding.model import Lease
from tokenpace.engine.decoding.preparation import open_reply
from tokenpace.engine.grid.cache import Cache, fingerprint
from tokenpace.engine.grid.gateway import PreparedTarget
from tokenpace.engine.grid.sending import Dialogue, send, with_own_defaults
from tokenpace.engine.serving.remote.failures import EndpointFault
from tokenpace.engine.tasks.training_set import input_text

_CELL_FORMAT = 3
_LOOKED_UP_TOGETHER = 100
_BUSY_WINDOW_S = 0.5


class Cell(BaseModel):
    """A reply with its times. It does not depend on the check, so another check can score it again."""

    key: str = ""
    """The cache key: a hash of everything that the reply depends on."""
    reused: bool = False
    reply: str = ""
    tool_calls: list[dict[str, Any]] = []
    confidence: float | None = None
    log_likelihoods: dict[str, float] | None = None
    ttft_s: float | None = None
    total_s: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    cut: bool = False
    cold: bool = False
    busy: bool = False
    run: str | None = None
    warnings: list[Notice] = []
    judgement: dict[str, str] = {}
    """The judge's answer, keyed by a hash of the judge and of what it was asked."""


class RowRunner:
    """Gets the cells of one target under one prompt. A request that fails raises, so a failure is never a cell."""

    def __init__(
        self,
        job: Job,
        target: PreparedTarget,
        reader: CaseReader,
        variant: str,
        cache: Cache,
        *,
        choices: Sequence[str] | None = None,
        shared_start: str = "",
        longest: Case | None = None,
        prefix_cache: bool = True,
    ) -> None:
        """With `choices`, the model writes no reply: it ranks the case's own options, or else these choices."""
        self.target, self._job, self._reader, self._cache = target, job, reader, cache
        self._variant, self._longest = variant, longest
        self._choices, self._shared_start = choices if target.placed else None, shared_start
        # Each row has its own prefix cache key, so that an earlier row's prompts cannot make it look faster.
        self._reuse_key = f"evaluate:{uuid.uuid4().hex}" if prefix_cache else None
        self._is_warm = False
        self._watch, self._watched_since, self._was_busy = CpuWatch(), time.monotonic(), False
        gateway, presets = target.gateway, target.gateway.presets
        preset = presets.model(Target.parse(target.name).model) if target.source else None
        names = filter(None, [reader.spec.template, preset.template if preset else None])
        self._conditions = [
            _CELL_FORMAT,
            [gateway.cache_key(each) for each in (target, target.draft) if each],
            [presets.template(name).model_dump(mode="json") for name in names],
            preset and preset.tokenizer,
            prefix_cache,
        ]

    def request(self, case: Case) -> Request:
        own_prompt = self.target.method.prompt
        if self.target.is_unsaved_task or (own_prompt and own_prompt in self._reader.variants):
            # The task applies its prompt and its settings itself. A limit on the length holds beside its own.
            length = Settings(max_tokens=case.item.settings_over(self._reader.spec.settings).max_tokens)
            return Request(prompt=input_text(case), settings=length, reuse_key=self._reuse_key)
        return self._reader.request(case.item, reuse_key=self._reuse_key)

    def cells(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[Case, Cell]]:
        """Yields the cases in this range with their cells. It fails before any request if the longest is too long."""
        waiting = itertools.islice(self._reader.under(self._variant), start, stop)
        while chunk := list(itertools.islice(waiting, _LOOKED_UP_TOGETHER)):
            requests = list(map(self.request, chunk))
            keys = list(map(self._key, chunk, requests))
            known = self._cache.replies(keys, self.target.remote)
            for case, request, key in zip(chunk, requests, keys, strict=True):
                self._job.check_cancelled()
                if key in known:
                    yield case, Cell.model_validate(known[key] | {"key": key, "reused": True})
                    continue
                self._warm_up(request)
                with self._naming(case):
                    cell = self._write(case, request) if self._choices is None else self._rank(case, request)
                yield case, cell.model_copy(update={"key": key, "busy": self._machine_is_busy() or cell.busy})

    @contextmanager
    def _naming(self, case: Case) -> Iterator[None]:
        """Adds the case's line or number to an InputError, unless a setting or the endpoint is at fault."""
        try:
            yield
        except InputError as error:
            is_general = error.field is not None or isinstance(error, EndpointFault)
            raise error if is_general else self._reader.at(case.item.line, case.number, error) from None

    def _key(self, case: Case, request: Request) -> str:
        asked = request.model_dump(mode="json", exclude={"reuse_key"}, exclude_defaults=True)
        choices = None if self._choices is None else case.choices or self._choices
        return fingerprint([self._conditions, asked, case.item.follow_ups, choices])

    def _warm_up(self, request: Request) -> None:
        """Loads the model and caches the prompts' shared prefix, so that the timings are those of a warm server."""
        if self._is_warm or self.target.remote:
            return
        self._is_warm = True
        if self.target.placed and (longest := self._longest):
            with self._naming(longest):
                resolved = self.target.with_templates(self.request(longest))
                self.target.use(self._job, lambda lease: open_reply(lease.model, resolved, EVALUATE, 0, lambda _: None))
        first = request.conversation()[0]
        # The other fields stay: a template can depend on them, and a grammar's vocabulary is built at first use.
        start = {"system": first.content if first.role == "system" else None, "prompt": f"{self._shared_start}…"}
        short = request.settings.model_copy(update={"max_tokens": 2})
        warming = request.model_copy(update={**start, "messages": (), "settings": short})
        list(send(self._job, self.target, [Dialogue(warming)], WARM_UP))

    def _write(self, case: Case, request: Request) -> Cell:
        policy = with_own_defaults(EVALUATE, case.item.settings_over(self._reader.spec.settings))
        (dialogue,) = send(self._job, self.target, [Dialogue(request, case.item.follow_ups)], policy)
        run = dialogue.last_run()
        return Cell(
            **run.model_dump(include={"total_s", "prompt_tokens", "cached_tokens", "completion_tokens", "confidence"}),
            reply=run.text,
            tool_calls=plain_calls(run.tool_calls),
            ttft_s=run.total_s if run.answer_ttft_s is None else run.answer_ttft_s,
            cut=run.finish_reason == "length",
            cold=run.cold,
            busy=run.contended,
            run=run.id,
            warnings=run.warnings,
        )

    def _rank(self, case: Case, request: Request) -> Cell:
        resolved, choices = self.target.with_templates(request), case.choices or self._choices or ()

        def work(lease: Lease) -> Cell:
            ranking = rank_answers(lease.model, resolved, choices, self._job.cancelled, self.target.gateway.clock)
            return Cell(
                reply=ranking.winner,
                log_likelihoods=ranking.log_likelihoods,
                ttft_s=ranking.read_s,
                total_s=ranking.total_s,
                prompt_tokens=ranking.prompt_tokens,
                cached_tokens=ranking.cached_tokens,
                completion_tokens=ranking.longest_answer_tokens,
                cold=bool(lease.load_s or lease.model.backend.take_delays()),
                warnings=ranking.warnings,
            )

        return self.target.use(self._job, work)

    def _machine_is_busy(self) -> bool:
        """Whether other processes used the CPU lately. It watches over a window, as one reply can be too short."""
        if time.monotonic() - self._watched_since >= _BUSY_WINDOW_S:
            self._was_busy = self._watch.others_were_busy()
            self._watch, self._watched_since = CpuWatch(), time.monotonic()
        return self._was_busy and not (self.target.target.remote or self.target.target.traits.own_memory)
