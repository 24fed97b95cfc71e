"""The advisor's measurements of its candidates, each made by another study's recipe and kept in the cache."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import median

from tokenpace.engine.analysis.limits import Miss
from tokenpace.engine.backends.files import precision_of
from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import format_size
from tokenpace.engine.grid.cache import Cache, fingerprint
from tokenpace.engine.grid.gateway import Gateway
from tokenpace.engine.measures.bandwidth import usable_cores
from tokenpace.engine.measures.memory import cached_footprint, measure_footprint
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.studies.advice.candidates import (
    CandidateState,
    Loss,
    Speed,
    ThreadSweep,
    thread_counts,
)
from tokenpace.engine.studies.advice.spec import PROMPT_TOKENS, AdviceRequest
from tokenpace.engine.studies.bench.results import BenchResult
from tokenpace.engine.studies.bench.spec import Benchmark
from tokenpace.engine.studies.bench.study import Bench, longest_tokens
from tokenpace.engine.studies.bench.workloads import read_prompts
from tokenpace.engine.studies.quality.spec import QualityRequest
from tokenpace.engine.studies.quality.study import Quality, reference_notices

log = logging.getLogger(__name__)


class Measurements:
    """Measures candidates on a request's prompts. A candidate that fails is ruled out, and the others go on."""

    def __init__(self, gateway: Gateway, request: AdviceRequest) -> None:
        self._gateway, self._request, self._cache = gateway, request, Cache(gateway.home, fresh=request.fresh)
        own = request.prompts is not None or request.file is not None
        self.items, self.notices = read_prompts(request.prompts, request.file, request.column) if own else ([], [])
        by_length = sorted(self.items, key=lambda item: item.characters)
        self.timed = [by_length[place] for place in sorted({0, len(by_length) // 2, len(by_length) - 1}) if own]
        """The shortest, the middle and the longest of the user's prompts."""

    def recall(self, candidate: CandidateState) -> None:
        """Fills in what the cache knows of a candidate, and rules it out if its weights alone are too large."""
        gateway, cache, request, resolved = self._gateway, self._cache, self._request, candidate.resolved
        candidate.reference = reference = gateway.reference_for(resolved)
        preset = (presets := gateway.presets).model(Target.parse(resolved.name).model)
        template = preset.template and fingerprint(presets.template(preset.template).model_dump())
        common = gateway.cache_key(resolved) | {"tokenizer": preset.tokenizer, "template": template, "raw": request.raw}
        timed = [item.identity() for item in self.timed] or request.prompt_tokens or PROMPT_TOKENS
        scored = [item.identity() for item in self.items] or built_in_texts("quality")
        speed_key = common | {"prompts": fingerprint([timed, request.reply_tokens]), "cores": usable_cores()}
        speed_key |= {"users": request.users} if request.users > 1 else {}
        keys = candidate.keys
        keys |= {
            Speed: speed_key,
            ThreadSweep: speed_key | {"threads": thread_counts(request), "repeats": request.repeats},
            Loss: common | {"prompts": fingerprint(scored), "reference": gateway.identity(reference)},
        }
        candidate.speed, candidate.loss = cache.find(Speed, keys[Speed]), cache.find(Loss, keys[Loss])
        if speed := candidate.speed:
            candidate.rough = len(speed.decode_tps) < request.repeats
            candidate.sweep = cache.find(ThreadSweep, keys[ThreadSweep])
            candidate.footprint = cached_footprint(gateway, cache, resolved, speed.longest_tokens or 0, request.users)
        if candidate.target == reference.target:
            candidate.loss = Loss(kl_mean=0, top1_agreement=1, warnings=reference_notices(reference.target))
        candidate.reused = bool(candidate.speed and not candidate.rough and candidate.loss and candidate.footprint)
        least = int((candidate.source.parameters or 0) * precision_of(candidate.target).bits / 8)
        if not candidate.reused and (limit := request.max_memory) and least > limit:
            why = f"its weights alone, at least {format_size(least)}, are over the memory limit of {format_size(limit)}"
            candidate.ruled_out.append(Miss("memory", why, least / limit))

    def fetch(self, job: Job, candidate: CandidateState) -> None:
        with _ruling_out([candidate]):
            self._gateway.prepare(job, candidate.resolved)
            candidate.stored = True

    def time(self, job: Job, candidates: Sequence[CandidateState], repeats: int) -> None:
        """Times the candidates in one benchmark, so that they take turns."""
        with _ruling_out(candidates):
            for candidate, result in zip(candidates, self._bench(job, candidates, repeats, ()), strict=True):
                with _ruling_out([candidate]):
                    candidate.speed, candidate.rough = _speed(result), repeats < self._request.repeats
                    candidate.busy = _was_busy(result)
                    if not result.busy_repeats:
                        candidate.speed.warnings += self._cache.save(candidate.speed, candidate.keys[Speed])

    def try_threads(self, job: Job, candidate: CandidateState) -> None:
        candidate.sweep = ThreadSweep(speeds={})
        try:
            results = self._bench(job, [candidate], self._request.repeats, candidate.threads_to_try)
            speeds = {result.threads or 0: _speed(result) for result in results}
        except (InputError, ModelError) as error:  # it still runs with its own count
            self.notices.append(Notice(f"Thread counts were not tried on {candidate.target}. {error}", error.code))
            return
        candidate.busy = any(map(_was_busy, results))  # beside other work, fewer threads always win
        if not candidate.busy:
            candidate.sweep = ThreadSweep(speeds=speeds)
        if not any(result.busy_repeats for result in results):
            self._cache.save(candidate.sweep, candidate.keys[ThreadSweep])

    def measure_memory(self, job: Job, candidate: CandidateState) -> None:
        with _ruling_out([candidate]):
            target = self._gateway.prepare(job, candidate.resolved)
            tokens = candidate.speed and candidate.speed.longest_tokens
            candidate.footprint = measure_footprint(job, target, self._cache, tokens or 0, self._request.users)

    def measure_drift(self, job: Job, kin: Sequence[CandidateState]) -> None:
        """Measures the drift of one model's candidates against one reading by its reference."""
        names = {"target": kin[0].resolved.name, "reference": kin[0].reference and kin[0].reference.name}
        with _ruling_out(kin):
            request = QualityRequest(**names, prompts=self.items or None, raw=self._request.raw)
            quality = Quality(job, self._gateway, request)
            for candidate, drift in zip(kin, quality.measure([each.resolved for each in kin]), strict=True):
                with _ruling_out([candidate]):
                    figures = drift.figures()
                    candidate.loss = Loss(**figures, kl_ci95=figures["ci95"]["kl_mean"], warnings=quality.notices)
                    candidate.loss.warnings += self._cache.save(candidate.loss, candidate.keys[Loss])

    def _bench(
        self, job: Job, candidates: Sequence[CandidateState], repeats: int, threads: Sequence[int]
    ) -> list[BenchResult]:
        request, prompts = self._request, [replace(item, settings={}, follow_ups=()) for item in self.timed]
        spec = Benchmark(
            targets=[candidate.resolved.name for candidate in candidates],
            workloads=[] if prompts else [f"{request.prompt_tokens or PROMPT_TOKENS}x{request.reply_tokens}"],
            prompts=prompts or None,
            settings=Settings(max_tokens=request.reply_tokens, ignore_eos=True, speculate=False),
            repeats=repeats,
            threads=threads,
            concurrency=request.users,
            **request.model_dump(include={"raw", "pause_s"}),
        )
        return Bench(job, self._gateway, spec, lambda report: None).time()


@contextmanager
def _ruling_out(candidates: Sequence[CandidateState]) -> Iterator[None]:
    """Rules these candidates out if the block fails, so that the others go on."""
    try:
        yield
    except (InputError, ModelError) as error:
        log.info("Ruled out: %s", ", ".join(str(candidate.target) for candidate in candidates), exc_info=True)
        for candidate in candidates:
            candidate.ruled_out.append(Miss("error", str(error), 1))


def _was_busy(result: BenchResult) -> bool:
    return 2 * result.busy_repeats >= result.repeats


def _speed(result: BenchResult) -> Speed:
    if result.error or not any(result.samples["decode_tps"]):
        raise ModelError(result.error or "It wrote too little to be timed.")
    waits: dict[int, list[float]] = {}
    for run in result.runs:
        waits.setdefault(run.prompt_tokens, []).append((run.ttft_s or 0) + run.queue_s * (result.concurrency > 1))
    return Speed(
        decode_tps=list(filter(None, result.samples["decode_tps"])),
        reply_s=list(filter(None, result.samples["latency_s"])),
        ttft_s=max(map(median, waits.values())),
        disk_bytes=result.runs[0].model_disk_bytes or 0,
        warnings=result.warnings,
        longest_tokens=longest_tokens(result.runs),
        threads=result.runs[0].runtime.threads,
    )
