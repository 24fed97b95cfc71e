"""Treats a PEFT LoRA adapter as a model: finds the base that it names, and describes the two once merged."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tokenpace.engine.backends.source import ADAPTER_CONFIG, Source
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.models.store import Conversion, ModelStore
from tokenpace.engine.text.tokenizer import TOKENIZER_FILES

MERGED = "merged"
MERGED_WEIGHTS = "model.safetensors"
# 16 bits round a small change away, but a large model in 32 would take too much memory and disk.
MAX_PARAMETERS_IN_FP32 = 2 * 10**9
_IN_A_CACHE = re.compile(r"models--([^/\\]+)[/\\]snapshots[/\\]([0-9a-f]{40})?")
_UNMERGEABLE = {
    "alora_invocation_tokens": "acts only after certain tokens (aLoRA)",
    "layer_replication": "repeats its base's layers",
    "megatron_config": "was made for Megatron's layers",
}


def check_mergeable(adapter: Source) -> None:
    config = adapter.config
    way_out = "Run it with peft behind a remote endpoint, or name its base model."
    if (kind := str(config.get("peft_type"))).upper() != "LORA":
        raise InputError(f"{adapter.name} is a {kind[:40]} adapter, and Tokenpace merges only LoRA. {way_out}")
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
        raise InputError(f"{adapter.name} is an adapter for {task}, not for a causal language model. Choose another.")
    if habit := next((habit for key, habit in _UNMERGEABLE.items() if config.get(key)), None):
        raise InputError(f"{adapter.name} {habit}, so it cannot be merged. {way_out}")
    if not adapter.adapter_files:
        raise InputError(f"{adapter.name} has an {ADAPTER_CONFIG}, but no adapter_model.safetensors. Save it again.")


def base_names(adapter: Source) -> Iterator[str]:
    """Yields the names that may be an adapter's base, the likeliest first. Its config often has a stale path."""
    named = adapter.config.get("base_model_name_or_path")
    if named and isinstance(named, str):
        if not adapter.on_hub and (beside := Path(adapter.name, named)).joinpath("config.json").is_file():
            yield str(beside)
        yield cached[1].replace("--", "/") if (cached := _IN_A_CACHE.search(named)) else named
    if adapter.base_model and adapter.base_model != named:
        yield adapter.base_model


def merge_of(source: Source) -> Conversion:
    return Conversion(source.name, source.revision, MERGED, {"dtype": source.config["dtype"]}, "peft")


def merged_source(base: Source, adapter: Source, store: ModelStore) -> Source:
    """Describes the merged model, whose folder in the store exists once the merge has run."""
    if not base.weight_files:
        raise InputError(
            f"{adapter.name} is an adapter for {base.name}, which has no weights of its own to merge it into. "
            f"Put the original model in base_model_name_or_path, in its {ADAPTER_CONFIG}."
        )
    config = {key: value for key, value in base.config.items() if key != "quantization_config"}
    own_dtype = config.get("dtype") or config.get("torch_dtype")
    exact = (base.parameters or 0) <= MAX_PARAMETERS_IN_FP32 or own_dtype == "float32"
    config["dtype"] = "float32" if exact else "float16" if own_dtype == "float16" else "bfloat16"
    files = {name: part.files[name] for part in (base, adapter) for name in kept_files(part, adapter)}
    files[MERGED_WEIGHTS] = base.parameters and base.parameters * (4 if exact else 2)
    revision = hashlib.sha256(f"{base.name} {base.revision} {adapter.revision}".encode()).hexdigest()[:40]
    source = Source(adapter.name, revision, False, files, config, base.parameters, merged_from=(base, adapter))
    return replace(source, folder=str(store.find(merge_of(source)) or store.folder / merge_of(source).folder_name))


def kept_files(part: Source, adapter: Source) -> list[str]:
    """Returns the small files that the merged model takes from one part. The adapter's own replace the base's."""
    left_out = {ADAPTER_CONFIG, "trainer_state.json", "tokenpace.json"}
    if part is adapter:
        left_out.add("config.json")
    elif set(TOKENIZER_FILES) & set(adapter.files):  # two tokenizers' files must not mix
        left_out |= {*TOKENIZER_FILES, "merges.txt", "added_tokens.json", "special_tokens_map.json"}
    names = part.small_files(with_code=part is not adapter)
    return [name for name in names if name not in left_out and not name.endswith(".index.json")]


def base_revision(adapter: Source) -> str | None:
    """Returns the revision of its base that an adapter was trained on, if its config gives one or a path to one."""
    if (named := adapter.config.get("revision")) not in (None, "", "main"):
        return str(named)
    cached = _IN_A_CACHE.search(str(adapter.config.get("base_model_name_or_path")))
    return cached[2] if cached else None
