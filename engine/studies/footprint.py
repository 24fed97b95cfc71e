"""The one memory figure of a target: the peak of a process that runs only it.

A process that holds several models cannot tell what one of them takes, so a child is started to find out, once.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt

from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.environment import PREFIX, environment
from tokenpace.engine.core.errors import Cancelled, ModelError, TokenpaceError
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.stream import POLL_S, Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import format_size
from tokenpace.engine.models.loading import read_tokenizer
from tokenpace.engine.models.placement import choose
from tokenpace.engine.models.placer import Placed
from tokenpace.engine.serving.local import LocalServer
from tokenpace.engine.serving.router import Router
from tokenpace.engine.studies.filler import exact_prompt
from tokenpace.engine.studies.measurements import KeptMeasurements, conditions, identity

log = logging.getLogger(__name__)

MEMORY_MEANING = "the peak of a process that runs only this target"
STANDARD_TOKENS = 512
"""All shorter work shares one figure. Longer work is rounded up to a multiple, so that a few figures serve it all."""
_REPLY_TOKENS = 8
_REMOTE = "it runs on another machine"


@dataclass(frozen=True)
class Footprint:
    bytes: int | None
    """On a device with memory of its own, of that memory."""
    measured: bool = False
    """Otherwise it is an estimate."""
    problem: str | None = None
    """Why it is unknown, in words that follow a colon."""

    def __str__(self) -> str:
        return ("about " if self.bytes and not self.measured else "") + format_size(self.bytes)


class Peak(BaseModel):
    bytes: PositiveInt


def known_footprint(router: Router, target: str) -> Footprint:
    """The standard figure if it has been measured, and else the estimate. Nothing is loaded."""
    local = router.local
    try:
        wanted = router.check(target)
        if wanted.remote:
            return Footprint(None, problem=_REMOTE)
        source = local.placer.library.find(local.presets.load().model(wanted.model).model)
        option = choose(wanted, local.placer.options(source))
    except TokenpaceError as error:
        log.info("There is no memory figure for %s", target, exc_info=True)
        return Footprint(None, problem=str(error))
    return kept_footprint(local, source, option.target) or Footprint(option.process_bytes)


def kept_footprint(
    local: LocalServer, source: Source, target: Target, tokens: int = 0, users: int = 1
) -> Footprint | None:
    peak = _kept(local).find(Peak, _key(local, source, target, tokens, users))
    return Footprint(peak.bytes, measured=True) if peak else None


def measure_footprint(
    router: Router,
    job: Job,
    target: str,
    *,
    tokens: int = 0,
    users: int = 1,
    tokenizer: str | None = None,
    draft: str | None = None,
    fresh: bool = False,
) -> Footprint:
    """For `users` sequences at once, each of up to `tokens` with its reply. Only a cancel raises."""
    if router.check(target).remote:
        return Footprint(None, problem=_REMOTE)
    return measure_local_footprint(router.local, job, target, tokens, users, tokenizer, draft, fresh)


def measure_local_footprint(
    local: LocalServer,
    job: Job,
    target: str,
    tokens: int = 0,
    users: int = 1,
    tokenizer: str | None = None,
    draft: str | None = None,
    fresh: bool = False,
) -> Footprint:
    if environment().zero_gpu:
        return Footprint(None, problem="ZeroGPU lends its device to no other process")
    try:
        placed = local.placer.place(job, target, tokenizer)
        placed = local.placer.with_draft(job, placed, draft) if draft else placed
        key = _key(local, placed.ready.source, placed.option.target, tokens, users)
        if placed.draft:
            key["draft"] = _key(local, placed.draft.ready.source, placed.draft.option.target, tokens, users)
        if fresh or not (peak := _kept(local).find(Peak, key)):
            tokenizer = tokenizer or local.presets.load().model(Target.parse(target).model).tokenizer
            requests = [_request(placed, key["tokens"], tokenizer)] * users
            peak = Peak(bytes=_with_the_device(local, job, placed, requests))
            _kept(local).save(peak, key)
    except Cancelled:
        raise
    except TokenpaceError as error:
        log.info("The memory of %s could not be measured", target, exc_info=True)
        return Footprint(None, problem=str(error))
    return Footprint(peak.bytes, measured=True)


def longest_tokens(runs: Iterable[Run]) -> int:
    return max((run.prompt_tokens + run.completion_tokens for run in runs), default=0)


def _home(local: LocalServer) -> Path:
    return local.placer.library.store.folder.parent


def _kept(local: LocalServer) -> KeptMeasurements:
    return KeptMeasurements(_home(local))


def _key(local: LocalServer, source: Source, target: Target, tokens: int, users: int) -> dict[str, Any]:
    length = STANDARD_TOKENS
    while length < tokens:
        length += max(length // 4 // STANDARD_TOKENS, 1) * STANDARD_TOKENS  # at most a quarter more, once it is long
    length = min(length, source.context_length or length)
    return conditions(local, source) | {"target": identity(local, source, target), "tokens": length, "users": users}


def _request(placed: Placed, tokens: int, tokenizer: str | None) -> Request:
    ready, draft = placed.ready, placed.draft and str(placed.draft.option.target)
    prompt = exact_prompt(tokens - _REPLY_TOKENS, read_tokenizer(ready.tokenizer_folder, ready.files.trust_remote_code))
    settings = Settings(temperature=0, max_tokens=_REPLY_TOKENS, ignore_eos=True, draft=draft)
    target = str(placed.option.target)
    return Request(target=target, prompt=prompt, raw=True, tokenizer=tokenizer, settings=settings, reuse_key=None)


def _with_the_device(local: LocalServer, job: Job, placed: Placed, requests: list[Request]) -> int:
    """Runs the child while no run is timed and no model is loaded."""

    def measure() -> int:
        job.report("memory", f"Measuring the memory of {placed.option.target}, in a process of its own")
        task = {
            "requests": [request.model_dump(mode="json") for request in requests],
            "memory_budget": local.placer.memory_budget,
            "trust_remote_code": local.placer.library.trust_remote_code,
            "own_memory": placed.option.target.traits.own_memory,
        }
        return run_child(job, _home(local), task)

    needed = sum(each.option.process_bytes or 0 for each in (placed, placed.draft) if each)
    return local.run_in_background(job, placed, measure, needed)


def run_child(job: Job, home: Path, task: dict[str, Any]) -> int:
    try:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
            task_file, result_file = Path(folder, "task.json"), Path(folder, "peak.txt")
            task_file.write_text(json.dumps(task))
            # The same models and the same packages, but a history of its own, which goes with the folder.
            variables = {f"{PREFIX}HOME": str(home), f"{PREFIX}BUCKET": folder, f"{PREFIX}DATABASE_URL": ""}
            package_parent = str(Path(sys.modules["tokenpace"].__path__[0]).parent)
            variables["PYTHONPATH"] = os.pathsep.join([package_parent, *filter(None, sys.path)])
            with subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenpace.engine.footprint_child", task_file, result_file],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=os.name == "posix",  # Ctrl-C reaches only the parent, which cancels in order
            ) as child:
                while child.poll() is None and not job.cancelled.wait(POLL_S):
                    pass
                child.kill()
            job.check_cancelled()
            if result_file.exists():
                return int(result_file.read_text())
            output.seek(0)
            said = output.read().decode(errors="replace").strip()
    except OSError as error:
        raise ModelError(f"its process could not start ({error.strerror}).") from error
    log.info("The memory measurement's process said: %s", said)
    last_words = said.rpartition("\n")[2][-300:]
    raise ModelError(f"its process ended with status {child.returncode}. {last_words}".strip())
