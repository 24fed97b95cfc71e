"""Treats a PEFT LoRA adapter as a model: finds the base that it names, and merges the two."""

import hashlib
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.failures import explain_load_failure
from tokenpace.engine.backends.source import ADAPTER_CONFIG, Source
from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.core.files import write_atomically
from tokenpace.engine.models.store import Conversion, ModelStore
from tokenpace.engine.text.tokenizer import TEMPLATE, TOKENIZER_FILES, read_chat_template

MERGED = "merged"
MERGED_WEIGHTS = "model.safetensors"
# Merging in 16 bits rounds an adapter's small changes away, but a large model in fp32 takes too much memory and disk.
MAX_PARAMETERS_IN_FP32 = 2 * 10**9
_IN_A_CACHE = re.compile(r"models--([^/\\]+)[/\\]snapshots[/\\]([0-9a-f]{40})?")
_UNMERGEABLE = {
    "alora_invocation_tokens": "acts only after certain tokens (aLoRA)",
    "layer_replication": "repeats its base's layers",
    "megatron_config": "was made for Megatron's layers",
}
_WHOLE_TABLE = re.compile(r"\.(embed_tokens|wte|embed_in|word_embeddings|lm_head)\.(base_layer\.)?weight$")
_ONE_FILE = 2**60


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
    """Returns the key under which the store keeps a merged model."""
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
    """Returns the small files that the merged model takes from `part`, the base or the adapter. The adapter's win."""
    left_out = {ADAPTER_CONFIG, "trainer_state.json", "tokenpace.json"}
    if part is adapter:
        left_out.add("config.json")
    elif set(TOKENIZER_FILES) & set(adapter.files):  # two tokenizers' files must not mix
        left_out |= {*TOKENIZER_FILES, "merges.txt", "added_tokens.json", "special_tokens_map.json"}
    names = part.small_files(with_code=part is not adapter)
    return [name for name in names if name not in left_out and not name.endswith(".index.json")]


def base_revision(adapter: Source) -> str | None:
    """Returns the base revision that an adapter was trained on, if its config names it or a path in the Hub's cache."""
    if (named := adapter.config.get("revision")) not in (None, "", "main"):
        return str(named)
    cached = _IN_A_CACHE.search(str(adapter.config.get("base_model_name_or_path")))
    return cached[2] if cached else None


def merge(
    report: Callable[[str], None],
    name: str,
    base: str,
    adapter: str,
    files: dict[str, str],
    output: str,
    dtype: str,
    trust_remote_code: bool,
) -> None:
    """Writes the merged model to `output`, in a child process. `files` maps each small file to its folder."""
    report("loading the base model")
    from peft import PeftModel, load_peft_weights

    model = _load_base(Path(base), dtype, trust_remote_code)
    try:
        _fit_vocabulary(model, load_peft_weights(adapter, device="cpu"))
        tuned = PeftModel.from_pretrained(model, adapter, torch_device="cpu", strict_adapter_check="error")
        report("merging the weights")
        was_tied = _untie(model)
        model = tuned.merge_and_unload(safe_merge=True)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        if "weights_only" in str(error):
            raise explain_load_failure(name, error) from error
        raise InputError(
            f"{name} is damaged, or does not fit its base model ({brief(error)}). "
            "Check base_model_name_or_path in its adapter_config.json."
        ) from error
    _tie_if_equal(model, was_tied)
    report("writing the weights")
    # transformers refuses to save some published generation configs, and the original is copied below.
    model.generation_config = type(model.generation_config).from_model_config(model.config)
    model.save_pretrained(output, max_shard_size=_ONE_FILE)
    for file, folder in files.items():
        if file != "config.json":
            shutil.copyfile(Path(folder, file), Path(output, file))
    if template := read_chat_template(Path(adapter)) or read_chat_template(Path(base)):
        write_atomically(Path(output, TEMPLATE), template)


def _load_base(folder: Path, dtype: str, trust_remote_code: bool) -> Any:
    import torch

    from tokenpace.engine.backends.pytorch.weights import load_weights

    try:
        model = load_weights(folder, trust_remote_code, dtype=getattr(torch, dtype), device_map="cpu")
    except Exception as error:
        raise explain_load_failure(str(folder), error) from error
    # An adapter that was trained on a bitsandbytes checkpoint has learnt from the rounded weights.
    return model.dequantize(getattr(torch, dtype)) if getattr(model, "is_quantized", False) else model


def _fit_vocabulary(model: Any, weights: dict[str, Any]) -> None:
    """Resizes the base's embeddings to fit an adapter that adds tokens, and so holds whole embedding matrices."""
    rows = max((tensor.shape[0] for key, tensor in weights.items() if _WHOLE_TABLE.search(key)), default=None)
    if rows and rows != model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(rows, mean_resizing=False)


def _untie(model: Any) -> bool:
    """Unties the output layer from the embeddings, as an adapter may change only one. Says whether they were tied."""
    import torch

    head, tied = model.get_output_embeddings(), getattr(model.config, "tie_word_embeddings", False)
    head = head.get_base_layer() if hasattr(head, "get_base_layer") else head
    if type(head) is torch.nn.Linear and tied:
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    return tied


def _tie_if_equal(model: Any, was_tied: bool) -> None:
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = was_tied and embeddings.weight.equal(head.weight)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
    if tied:
        head.weight = embeddings.weight
