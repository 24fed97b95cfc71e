"""Merges an adapter into its base with peft. This runs in a child process."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.failures import explain_load_failure
from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.core.files import write_atomically
from tokenpace.engine.text.tokenizer import TEMPLATE, read_chat_template

_WHOLE_TABLE = re.compile(r"\.(embed_tokens|wte|embed_in|word_embeddings|lm_head)\.(base_layer\.)?weight$")
_ONE_FILE = 2**60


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
    """Writes the merged model to `output`. `files` maps each small file to the folder that it comes from."""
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

    from tokenpace.engine.backends.pytorch.model import load_weights

    try:
        model = load_weights(folder, trust_remote_code, dtype=getattr(torch, dtype), device_map="cpu")
    except Exception as error:
        raise explain_load_failure(str(folder), error) from error
    # An adapter that was trained on a bitsandbytes checkpoint has learnt from the rounded weights.
    return model.dequantize(getattr(torch, dtype)) if getattr(model, "is_quantized", False) else model


def _fit_vocabulary(model: Any, weights: dict[str, Any]) -> None:
    """Resizes the base's embeddings for an adapter that adds tokens, and so carries whole tables of them."""
    rows = max((tensor.shape[0] for key, tensor in weights.items() if _WHOLE_TABLE.search(key)), default=None)
    if rows and rows != model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(rows, mean_resizing=False)


def _untie(model: Any) -> bool:
    """Unties the output layer from the embeddings, which an adapter may change apart. Returns whether they were."""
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
