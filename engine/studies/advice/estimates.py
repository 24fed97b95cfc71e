"""The time and disk that the advisor's work will take. The rates are rough, from a machine with two cores."""

from collections.abc import Sequence

from tokenpace.engine.backends.files import precision_of
from tokenpace.engine.backends.memory import weight_bytes
from tokenpace.engine.backends.provider import Effort
from tokenpace.engine.backends.registry import provider_of
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.precision import FP16
from tokenpace.engine.core.target import Target
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.models.hub import folder_of
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.studies.advice.options import Prospect, characters, timed_prompts
from tokenpace.engine.studies.advice.spec import PROMPT_TOKENS, AdviceRequest
from tokenpace.engine.studies.bench.bandwidth import usable_cores
from tokenpace.engine.studies.footprint import STANDARD_TOKENS
from tokenpace.engine.studies.quality.measurement import ROUND_BYTES
from tokenpace.engine.studies.quality.passages import PROMPTS_TOGETHER
from tokenpace.engine.studies.quality.spec import DEFAULT_REPLY_TOKENS

_CHARACTERS_PER_TOKEN = 3
_START_S, _LOAD_S, _EXPORT_S, _COMPARE_TOKEN_S = 3.0, 3.0, 15.0, 0.001


def seconds_needed(prospects: Sequence[Prospect], items: Sequence[Item], request: AdviceRequest) -> float | None:
    """Without downloads. None if a model's size is not known."""
    prospects = [prospect for prospect in prospects if prospect.todo]
    if any(prospect.source.parameters is None for prospect in prospects):
        return None
    timed = [characters(item) / _CHARACTERS_PER_TOKEN for item in timed_prompts(items)] or [
        request.prompt_tokens or PROMPT_TOKENS
    ]
    text = sum(map(characters, items)) or sum(map(len, built_in_texts("quality").values()))
    written = len(items) * DEFAULT_REPLY_TOKENS
    scored = text / _CHARACTERS_PER_TOKEN + written
    total, references = 0.0, {}
    for prospect in prospects:
        source, target = prospect.source, prospect.target
        if "convert" in prospect.todo:
            total += _EXPORT_S + _effort(source, target).convert_s * (source.parameters or 0) / 1e9
        if "speed" in prospect.todo:
            step_s = _work_s(source, target, sum(timed) * request.users, len(timed) * request.reply_tokens)
            total += _LOAD_S + (request.repeats + 1) * step_s
        if prospect.footprint is None:
            total += _START_S + _LOAD_S + _work_s(source, target, STANDARD_TOKENS * request.users, 0)
        if "threads" in prospect.todo and prospect.speed:
            total += len(prospect.threads_to_try) * (_LOAD_S + (request.repeats + 1) * prospect.speed.mean_s)
        if "quality" in prospect.todo and prospect.reference:
            total += _work_s(source, target, scored, 0) + scored * _COMPARE_TOKEN_S
            references[prospect.reference] = _work_s(source, prospect.reference, scored, written / PROMPTS_TOGETHER)
    return total + sum(references.values())


def download_needed(prospects: Sequence[Prospect]) -> int | None:
    missing: dict[tuple[str, str], int | None] = {}
    for prospect in prospects:
        source, target = prospect.source, prospect.target
        if prospect.todo and source.on_hub:
            files = provider_of(target.device).preparation(source, precision_of(target)).downloads
            guess = weight_bytes(source, FP16 if files == source.weight_files else precision_of(target))
            for name in dict.fromkeys([*files, *source.weight_files]):  # the reference needs the weights too
                if not (folder_of(source) / name).is_file():
                    missing[source.name, name] = source.files.get(name) or (guess and guess // len(files))
    return None if None in missing.values() else sum(size or 0 for size in missing.values())


def disk_needed(prospects: Sequence[Prospect]) -> int | None:
    """At its most: downloads, conversions, their compile caches, and the largest temporary file."""
    kept, temporary = download_needed(prospects), [0]
    for prospect in (prospect for prospect in prospects if prospect.todo):
        weights = weight_bytes(prospect.source, precision_of(prospect.target))
        if weights is None or kept is None:
            return None
        if "convert" in prospect.todo:
            effort = _effort(prospect.source, prospect.target)
            kept += effort.kept_bytes or weights
            temporary.append(effort.temporary_bytes)
        if "quality" in prospect.todo:
            temporary.append(ROUND_BYTES)
    return None if kept is None else kept + max(temporary)


def _effort(source: Source, target: Target) -> Effort:
    return provider_of(target.device).effort(source, target.device, precision_of(target))


def _work_s(source: Source, target: Target, read: float, written: float) -> float:
    effort = _effort(source, target)
    prefill = effort.prefill_token_s * 2 / min(usable_cores(), 16)
    return (read * prefill + written * effort.decode_token_s) * (source.parameters or 0) / 1e9
