"""Measures a target's memory, as the peak memory of a process that runs only that target.

A process that holds several models cannot tell what each takes, so a child process measures it. The result is cached.
"""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt

from tokenpace.engine.core.child import run_in_child
from tokenpace.engine.core.environment import PREFIX, environment
from tokenpace.engine.core.errors import Cancelled, TokenpaceError
from tokenpace.engine.core.notices import Notice, as_notice
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import format_size
from tokenpace.engine.grid.cache import Cache
from tokenpace.engine.grid.gateway import Gateway, PreparedTarget, ResolvedTarget
from tokenpace.engine.measures.latency import exact_prompt

log = logging.getLogger(__name__)

MEMORY_MEANING = "the peak of a process that runs only this target"
STANDARD_TOKENS = 512
"""Memory is measured at this sequence length, or at a multiple for longer work, so that few measurements are needed."""
_REPLY_TOKENS = 8
_REMOTE = Notice("It runs on another machine.", "remote")


@dataclass(frozen=True)
class Footprint:
    """How much memory a target needs. On a device with its own memory, such as a GPU, this is device memory."""

    bytes: int | None
    measured: bool = False
    """False if the figure is an estimate."""
    problem: str | None = None
    """Why there is no figure."""

    def __str__(self) -> str:
        return ("about " if self.bytes and not self.measured else "") + format_size(self.bytes)

    @property
    def notices(self) -> list[Notice]:
        unexpected = self.problem is not None and as_notice(self.problem).code != _REMOTE.code
        return [Notice(f"Its memory could not be measured. {self.problem}", "memory_unknown")] if unexpected else []


class Peak(BaseModel):
    """The stored record of a memory measurement."""

    bytes: PositiveInt


def known_footprint(gateway: Gateway, name: str) -> Footprint:
    """Returns the memory at STANDARD_TOKENS if it has been measured, or else an estimate. Nothing is loaded."""
    try:
        resolved = gateway.resolve(name)
    except TokenpaceError as error:
        log.info("There is no memory figure for %s", name, exc_info=True)
        return Footprint(None, problem=str(error))
    if resolved.target.remote:
        return Footprint(None, problem=_REMOTE)
    estimate = resolved.option.process_bytes if resolved.option else None
    return cached_footprint(gateway, Cache(gateway.home), resolved) or Footprint(estimate)


def cached_footprint(
    gateway: Gateway, cache: Cache, resolved: ResolvedTarget, tokens: int = 0, users: int = 1
) -> Footprint | None:
    peak = cache.find(Peak, _key(gateway, resolved, tokens, users))
    return Footprint(peak.bytes, measured=True) if peak else None


def measure_footprint(
    job: Job, target: PreparedTarget, cache: Cache, tokens: int = 0, users: int = 1, samples: Sequence[Request] = ()
) -> Footprint:
    """Measures peak memory with `users` sequences at once, each `tokens` long. A failure is returned, not raised.

    A saved task takes no filler text, so it answers the `samples` instead.
    """
    if target.target.remote:
        return Footprint(None, problem=_REMOTE)
    if environment().zero_gpu:
        return Footprint(None, problem="ZeroGPU lends its device to no other process.")
    gateway, key = target.gateway, _key(target.gateway, target, tokens, users)
    if target.draft:
        key["draft"] = _key(gateway, target.draft, tokens, users)

    def measure() -> int:
        name = target.method.label if target.is_unsaved_task else target.target
        job.report("memory", f"Measuring the memory of {name}, in a process of its own")
        requests = [_filler(target, key["tokens"])] * users if target.placed else samples
        asked = [request.model_dump(mode="json") | {"target": str(target.target)} for request in requests]
        own_memory = target.target.traits.own_memory
        return run_child(job, gateway.home, {"requests": asked, "own_memory": own_memory, **gateway.engine_options})

    try:
        if not (peak := cache.find(Peak, key)):
            cache.save(peak := Peak(bytes=target.beside_replies(job, measure)), key)
    except Cancelled:
        raise
    except TokenpaceError as error:
        log.info("The memory of %s could not be measured", target.target, exc_info=True)
        return Footprint(None, problem=str(error))
    return Footprint(peak.bytes, measured=True)


def run_child(job: Job, home: Path, arguments: dict[str, Any]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        # The child shares our models, but writes its history to this temporary folder.
        variables = {f"{PREFIX}HOME": str(home), f"{PREFIX}BUCKET": folder, f"{PREFIX}DATABASE_URL": ""}
        return run_in_child(job, "memory", "tokenpace.engine.footprint_child:peak", arguments, variables=variables)


def _key(gateway: Gateway, resolved: ResolvedTarget, tokens: int, users: int) -> dict[str, Any]:
    length = STANDARD_TOKENS
    while length < tokens:
        length += max(length // 4 // STANDARD_TOKENS, 1) * STANDARD_TOKENS  # at most a quarter more, once it is long
    context = resolved.source.context_length if resolved.source else None
    return gateway.cache_key(resolved) | {"tokens": min(length, context or length), "users": users}


def _filler(target: PreparedTarget, tokens: int) -> Request:
    draft = target.draft and str(target.draft.target)
    return Request(
        prompt=exact_prompt(tokens - _REPLY_TOKENS, target.tokenizer),
        raw=True,
        tokenizer=target.tokenizer_name or target.gateway.presets.model(Target.parse(target.name).model).tokenizer,
        settings=Settings(temperature=0, max_tokens=_REPLY_TOKENS, ignore_eos=True, draft=draft),
        reuse_key=None,
    )
