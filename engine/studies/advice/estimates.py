"""The time and disk that the advisor's work will take. The rates are rough, from a machine with two cores."""

from collections.abc import Sequence

from tokenpace.engine.core.target import Target
from tokenpace.engine.models.conversion import conversion_of
from tokenpace.engine.models.hub import folder_of
from tokenpace.engine.models.memory import weight_bytes
from tokenpace.engine.models.source import Source
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.studies.advice.options import PROMPT_TOKENS, REPLY_TOKENS, Prospect, characters, timed_prompts
from tokenpace.engine.studies.bench.bandwidth import usable_cores
from tokenpace.engine.studies.prompts.items import Item
from tokenpace.engine.studies.quality.measurement import ROUND_BYTES
from tokenpace.engine.studies.quality.passages import PROMPTS_TOGETHER
from tokenpace.engine.studies.quality.spec import DEFAULT_REPLY_TOKENS

_CHARACTERS_PER_TOKEN = 3
_LOAD_S, _EXPORT_S, _COMPARE_TOKEN_S = 3.0, 15.0, 0.001
# Seconds for a billion parameters.
_EXPORT, _COMPRESS, _CALIBRATE = 40.0, 30.0, 200.0
_PREFILL_TOKEN, _HALF_PRECISION_PREFILL_TOKEN = 0.016, 0.1
_DECODE_TOKEN = {"cpu": 0.28, "fp32": 0.19, "fp16": 0.1, "int8": 0.075, "int4": 0.08}
_GPU_SPEED_UP = 10


def seconds_needed(prospects: Sequence[Prospect], items: Sequence[Item], repeats: int) -> float | None:
    """Without downloads. None if a model's size is not known."""
    prospects = [prospect for prospect in prospects if prospect.todo]
    if any(prospect.source.parameters is None for prospect in prospects):
        return None
    timed = [characters(item) / _CHARACTERS_PER_TOKEN for item in timed_prompts(items)] or [PROMPT_TOKENS]
    text = sum(map(characters, items)) or sum(map(len, built_in_texts("quality").values()))
    written = len(items) * DEFAULT_REPLY_TOKENS
    scored = text / _CHARACTERS_PER_TOKEN + written
    total, references = 0.0, {}
    for prospect in prospects:
        source, target = prospect.source, prospect.target
        if "convert" in prospect.todo:
            options = conversion_of(source, target.precision).options
            rate = _EXPORT + (_CALIBRATE if "calibration" in options else _COMPRESS if options else 0)
            total += _EXPORT_S + rate * (source.parameters or 0) / 1e9
        if "speed" in prospect.todo:
            total += _LOAD_S + (repeats + 1) * _work_s(source, target, sum(timed), len(timed) * REPLY_TOKENS)
        if "quality" in prospect.todo and prospect.reference:
            total += _work_s(source, target, scored, 0) + scored * _COMPARE_TOKEN_S
            references[prospect.reference] = _work_s(source, prospect.reference, scored, written / PROMPTS_TOGETHER)
    return total + sum(references.values())


def download_needed(prospects: Sequence[Prospect]) -> int | None:
    missing: dict[tuple[str, str], int | None] = {}
    for prospect in prospects:
        source, precision = prospect.source, prospect.target.precision
        if prospect.todo and source.on_hub:
            exported = prospect.target.device_kind == "openvino" and precision in source.exports
            for name in [*(source.export_files(precision) if exported else ()), *source.weight_files]:
                if not (folder_of(source) / name).is_file():
                    share = len(source.export_files(precision) if exported else source.weight_files)
                    guess = weight_bytes(source, precision if exported else "fp16")
                    missing[source.name, name] = source.files.get(name) or (guess and guess // share)
    return None if None in missing.values() else sum(size or 0 for size in missing.values())


def disk_needed(prospects: Sequence[Prospect]) -> int | None:
    """At its most: downloads, conversions, their compile caches, and the largest temporary file."""
    kept, temporary = download_needed(prospects), [0]
    for prospect in (prospect for prospect in prospects if prospect.todo):
        precision, weights = prospect.target.precision, weight_bytes(prospect.source, prospect.target.precision)
        if weights is None or kept is None:
            return None
        if "convert" in prospect.todo:
            kept += weights * (1 if precision == "fp16" else 2)
            temporary.append(weight_bytes(prospect.source, "fp16") or 0 if precision.startswith("int") else 0)
        if "quality" in prospect.todo:
            temporary.append(ROUND_BYTES)
    return None if kept is None else kept + max(temporary)


def _work_s(source: Source, target: Target, read: float, written: float) -> float:
    slow = target.device == "cpu" and target.precision != "fp32"
    prefill = (_HALF_PRECISION_PREFILL_TOKEN if slow else _PREFILL_TOKEN) * 2 / min(usable_cores(), 16)
    decode = _DECODE_TOKEN[target.precision if target.device_kind == "openvino" else "cpu"]
    seconds = (read * prefill + written * decode) * (source.parameters or 0) / 1e9
    return seconds / _GPU_SPEED_UP if target.device_kind == "cuda" else seconds
