"""The time and disk that the advisor's work will take. The rates are rough, from a machine with two cores."""

from collections.abc import Sequence

from tokenpace.engine.backends.provider import precision_of
from tokenpace.engine.backends.registry import provider_of
from tokenpace.engine.core.precision import FP16
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.grid.gateway import ResolvedTarget
from tokenpace.engine.measures.bandwidth import usable_cores
from tokenpace.engine.measures.kl import ROUND_BYTES
from tokenpace.engine.measures.memory import STANDARD_TOKENS
from tokenpace.engine.models.hub import folder_of
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.studies.advice.candidates import CandidateState
from tokenpace.engine.studies.advice.records import PROMPT_TOKENS, AdviceRequest
from tokenpace.engine.studies.quality import DEFAULT_REPLY_TOKENS, PROMPTS_TOGETHER

_CHARACTERS_PER_TOKEN = 3
_START_S, _LOAD_S, _EXPORT_S, _COMPARE_TOKEN_S = 3.0, 3.0, 15.0, 0.001


def seconds_needed(
    waiting: Sequence[CandidateState], items: Sequence[Item], timed_items: Sequence[Item], request: AdviceRequest
) -> float | None:
    """Returns the time that these candidates still take, without downloads, or None if a model's size is not known."""
    if any(candidate.source.parameters is None for candidate in waiting):
        return None
    read = sum(item.characters for item in timed_items) / _CHARACTERS_PER_TOKEN
    read = (read or request.prompt_tokens or PROMPT_TOKENS) * request.users
    characters = sum(item.characters for item in items) or sum(map(len, built_in_texts("quality").values()))
    written = len(items) * DEFAULT_REPLY_TOKENS
    scored = characters / _CHARACTERS_PER_TOKEN + written
    total, references = 0.0, {}
    for candidate in waiting:
        target, todo = candidate.resolved, candidate.todo
        if "convert" in todo:
            total += _EXPORT_S + target.effort.convert_s * target.billions
        if "speed" in todo:
            repeat_s = _work_s(target, read, max(len(timed_items), 1) * request.reply_tokens)
            total += _LOAD_S + (request.repeats + 1) * repeat_s
        if candidate.footprint is None:
            total += _START_S + _LOAD_S + _work_s(target, STANDARD_TOKENS * request.users, 0)
        if "threads" in todo and candidate.speed:
            total += len(candidate.threads_to_try) * (_LOAD_S + (request.repeats + 1) * candidate.speed.mean_s)
        if "quality" in todo and (reference := candidate.reference):
            total += _work_s(target, scored, 0) + scored * _COMPARE_TOKEN_S
            references[reference.target] = _work_s(reference, scored, written / PROMPTS_TOGETHER)
    return total + sum(references.values())


def download_needed(waiting: Sequence[CandidateState]) -> int | None:
    missing: dict[tuple[str, str], int | None] = {}
    for candidate in (candidate for candidate in waiting if candidate.source.on_hub):
        source, target = candidate.source, candidate.target
        files = provider_of(target.device).preparation(source, precision_of(target)).downloads
        guess = source.weight_bytes(FP16 if files == source.weight_files else precision_of(target))
        for name in dict.fromkeys([*files, *source.weight_files]):  # the reference needs the weights too
            if not (folder_of(source) / name).is_file():
                missing[source.name, name] = source.files.get(name) or (guess and guess // len(files))
    return None if None in missing.values() else sum(size or 0 for size in missing.values())


def disk_needed(waiting: Sequence[CandidateState]) -> int | None:
    """Returns the most disk in use: downloads, conversions, their compile caches, and the largest temporary file."""
    kept, temporary = download_needed(waiting), [0]
    for candidate in waiting:
        weights = candidate.source.weight_bytes(precision_of(candidate.target))
        if weights is None or kept is None:
            return None
        if "convert" in candidate.todo:
            kept += candidate.resolved.effort.kept_bytes or weights
            temporary.append(candidate.resolved.effort.temporary_bytes)
        if "quality" in candidate.todo:
            temporary.append(ROUND_BYTES)
    return None if kept is None else kept + max(temporary)


def _work_s(target: ResolvedTarget, read: float, written: float) -> float:
    prefill_token_s = target.effort.prefill_token_s * 2 / min(usable_cores(), 16)
    return (read * prefill_token_s + written * target.effort.decode_token_s) * target.billions
