"""Converts a model's weights to a GGUF file, which is written in f16 and then quantised by llama.cpp."""

import ctypes
import json
import math
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.llamacpp.header import read_header
from tokenpace.engine.backends.llamacpp.library import import_part, library, take_error
from tokenpace.engine.backends.llamacpp.precisions import F16
from tokenpace.engine.backends.llamacpp.sources import CONVERTED_FILE
from tokenpace.engine.backends.provider import RECIPE_FILE, ConversionJob
from tokenpace.engine.core.files import read_json
from tokenpace.engine.text.tokenizer import CONFIG, PIPELINE, Tokenizer, has_tokenizer, load_tokenizer, save_tokenizer

Report = Callable[..., None]
ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gpt2": "gpt2"}
"""Maps transformers' model type to llama.cpp's architecture."""
_ROPE_TYPES = ("default", "linear", "llama3")
_LENGTH = "max_position_embeddings"
_ADVICE = "Name a GGUF repository of this model, or a .gguf file"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# A substring of tokenizer.json's pre-tokenizer, and llama.cpp's name for that pre-tokenizer. The first match wins.
_SPLITTERS = (("Digits", "smollm"), (r"\\p{Lu}", "tekken"), (r"\\p{N}{1,3}", "llama-bpe"), (r"\\p{N}|", "qwen2"))


def why_not_writable(config: dict[str, Any]) -> str | None:
    """Returns why a model cannot be converted, or None. A setting that GGUF would lose gives wrong replies silently."""
    kind = config.get("model_type")
    if kind not in ARCHITECTURES:
        return f"Tokenpace writes GGUF only for {', '.join(ARCHITECTURES)} models, not {kind}. {_ADVICE}"
    window = config.get("sliding_window", 4096) if kind == "mistral" else None
    rope = _rope(config)
    unusual = {
        "quantised weights": config.get("quantization_config"),
        f"{rope['type']} RoPE scaling": rope["type"] not in _ROPE_TYPES
        or (rope["type"] == "llama3" and ARCHITECTURES[kind] != "llama"),
        "a sliding window": config.get("use_sliding_window") or 0 < (window or 0) < config.get(_LENGTH, math.inf),
        "another activation": config.get("hidden_act", "silu") != "silu"
        or config.get("activation_function", "gelu_new") not in ("gelu_new", "gelu_pytorch_tanh"),
        "another scale of attention": config.get("scale_attn_by_inverse_layer_idx")
        or config.get("scale_attn_weights") is False,
        "biases in attention": kind == "qwen3" and config.get("attention_bias"),
    }
    found = next((what for what, present in unusual.items() if present), None)
    return found and f"Tokenpace cannot write GGUF for a {kind} model with {found}. {_ADVICE}"


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10000.0
    return {**rope, "type": rope.get("rope_type") or rope.get("type") or "default", "theta": float(theta)}


@dataclass(frozen=True)
class Architecture:
    """Translates a transformers model's settings and tensors into llama.cpp's terms."""

    config: Any
    """transformers' config object, which fills in the defaults that config.json leaves out."""

    @property
    def name(self) -> str:
        return ARCHITECTURES[self.config.model_type]

    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    def describe(self, writer: Any) -> None:
        config = self.config
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_vocab_size(config.vocab_size)
        if self.name == "gpt2":
            writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
            writer.add_layer_norm_eps(config.layer_norm_epsilon)
            return
        rope = _rope(config.to_dict())
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(rope["theta"])
        if rope["type"] == "linear":
            writer.add_string(f"{self.name}.rope.scaling.type", "linear")
            writer.add_rope_scaling_factor(rope["factor"])

    def is_needed(self, name: str) -> bool:
        """Says whether a tensor belongs in the file. Old checkpoints also hold masks, frequencies and tied copies."""
        if name.endswith((".attn.bias", ".attn.masked_bias", ".inv_freq")):
            return False
        return not (name == "lm_head.weight" and self.config.tie_word_embeddings)

    def arrange(self, name: str, tensor: Any) -> Any:
        """Returns a tensor in the order of elements that llama.cpp reads."""
        if self.name == "gpt2" and name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
            return tensor.T
        if self.name == "llama" and (".q_proj." in name or ".k_proj." in name):
            # transformers rotates a head's two halves against each other; llama.cpp rotates neighbours.
            halves = tensor.reshape(-1, 2, self.head_size // 2, *tensor.shape[1:])
            return halves.transpose(1, 2).reshape(tensor.shape)
        return tensor

    def extra_tensors(self) -> Iterator[tuple[str, Any]]:
        """Yields Llama 3's RoPE scaling, which GGUF stores as the number that each frequency is divided by."""
        rope = _rope(self.config.to_dict())
        if rope["type"] == "llama3":
            import torch
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](self.config, "cpu")
            yield "rope_freqs.weight", rope["theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size) / scaled


def convert(job: ConversionJob) -> Path:
    full = job.stored(F16)
    written = {job.precision} if full else {job.precision, F16}
    job.check_disk(sum(job.source.weight_bytes(precision) or 0 for precision in written))
    if full is None:
        full = job.workspace / "full"
        names, trusted = job.source.weight_files, job.trust_remote_code
        job.run(write_f16, source=str(job.weights), weights=names, output=str(full), trust_remote_code=trusted)
    built = full
    if job.precision != F16:
        built = job.workspace / "quantised"
        job.run(quantise, source=str(full), output=str(built), file_type=job.recipe["file_type"])
    recipe = {"type": job.precision.name, "tensor_types": read_header(built / CONVERTED_FILE).type_shares()}
    (built / RECIPE_FILE).write_text(json.dumps(recipe))
    return built


def write_f16(report: Report, source: str, weights: list[str], output: str, trust_remote_code: bool) -> None:
    report("starting the writer")
    import numpy as np
    from transformers import AutoConfig

    gguf, folder, built = import_part("gguf"), Path(source), Path(output)
    built.mkdir()
    architecture = Architecture(AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False))
    tokenizer = load_tokenizer(folder, trust_remote_code) if has_tokenizer(folder) else None
    _keep_small_files(folder, built, tokenizer)
    writer = gguf.GGUFWriter(built / CONVERTED_FILE, architecture.name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    architecture.describe(writer)
    ends: Any = (read_json(folder / "generation_config.json") or read_json(folder / "config.json")).get("eos_token_id")
    add_tokenizer(writer, tokenizer, architecture.config.vocab_size, ends if isinstance(ends, list) else [ends])

    def tensors() -> Iterator[tuple[str, Any, np.dtype]]:
        for name, tensor in _renamed(gguf, architecture, [folder / name for name in weights]):
            is_matrix = tensor.ndim == 2 and not name.startswith("position_embd")
            yield name, tensor, np.dtype(np.float16 if is_matrix else np.float32)

    # The header must list every tensor first. Reading them twice keeps only one tensor in memory at a time.
    count = 0
    for name, tensor, dtype in tensors():
        writer.add_tensor_info(name, tensor.shape, dtype, tensor.numel() * dtype.itemsize)
        count += 1
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for done, (_, tensor, dtype) in enumerate(tensors()):
        report("writing the weights", done / count)
        writer.write_tensor_data(tensor.float().contiguous().numpy().astype(dtype, copy=False))
    writer.close()


def _renamed(gguf: Any, architecture: Architecture, files: list[Path]) -> Iterator[tuple[str, Any]]:
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names = gguf.get_tensor_name_map(kind, architecture.config.num_hidden_layers)
    needed = {"token_embd.weight", *([] if architecture.config.tie_word_embeddings else ["output.weight"])}
    for name, tensor in (pair for file in files for pair in _read_tensors(file)):
        if architecture.is_needed(name):
            if not (renamed := names.get_name(name, try_suffixes=(".weight", ".bias"))):
                raise ValueError(f"llama.cpp has no place for its tensor {name}")
            needed.discard(renamed)
            yield renamed, architecture.arrange(name, tensor)
    if needed:  # llama.cpp would take the embeddings for a missing output layer
        raise ValueError(f"its weights lack {min(needed)}")
    yield from architecture.extra_tensors()


def _read_tensors(file: Path) -> Iterator[tuple[str, Any]]:
    import torch
    from safetensors import safe_open

    if file.suffix == ".bin":
        yield from torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file)).items()
        return
    with safe_open(file, "pt") as tensors:
        yield from ((name, tensors.get_tensor(name)) for name in tensors.offset_keys())


def _keep_small_files(source: Path, built: Path, tokenizer: Tokenizer | None) -> None:
    """Copies the model's configs and its own tokenizer beside the file, so that every runtime gets the same ids."""
    for name in ("config.json", "generation_config.json"):
        if (source / name).is_file():
            shutil.copyfile(source / name, built / name)
    if (source / PIPELINE).is_file():
        save_tokenizer(source, built)
    elif tokenizer and (described := tokenizer.as_json()):  # transformers built it from older tokenizer files
        (built / PIPELINE).write_text(described, encoding="utf-8")
        (built / CONFIG).write_text(json.dumps({**tokenizer.named_tokens, "chat_template": tokenizer.chat_template}))
        save_tokenizer(built, built)


def quantise(report: Report, source: str, output: str, file_type: int) -> None:
    report("quantising the weights")
    llama = library()
    shutil.copytree(source, output, ignore=shutil.ignore_patterns(CONVERTED_FILE), copy_function=shutil.copyfile)
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype = file_type
    parameters.max_buf_size = 2**28
    full, small = (bytes(Path(folder, CONVERTED_FILE)) for folder in (source, output))
    if llama.llama_model_quantize(full, small, ctypes.byref(parameters)):
        raise RuntimeError(take_error())


def add_tokenizer(writer: Any, tokenizer: Tokenizer | None, size: int, ends: list[int]) -> None:
    """Writes the tokenizer into the file if it is a supported BPE. Tokenpace itself reads the copy beside the file."""
    described = json.loads(tokenizer.as_json() or "{}") if tokenizer else {}
    model = described.get("model", {})
    byte_level = tokenizer is not None and tokenizer.decoder_steps == ("ByteLevel",)
    if tokenizer is None or model.get("type") != "BPE" or not (byte_level or model.get("byte_fallback")):
        writer.add_tokenizer_model("none")
        return
    spellings = [tokenizer.token(token) for token in range(size)]
    added = {token["id"]: _CONTROL if token["special"] else _USER_DEFINED for token in described["added_tokens"]}
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if byte_level:
        splitter = json.dumps(described["pre_tokenizer"])
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(next((name for sign, name in _SPLITTERS if sign in splitter), "gpt-2"))
        writer.add_token_merges([" ".join(merge) for merge in merges])
    else:
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        added |= {n: _BYTE for n, spelling in enumerate(spellings) if _BYTE_TOKEN.fullmatch(spelling or "")}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(spelling or "", len(merges))) for spelling in spellings])
        writer.add_add_space_prefix(str(tokenizer.token(tokenizer.encode("a", False)[0])).startswith("▁"))
        if (unknown := tokenizer.named_id("unk_token")) is not None:
            added[unknown] = _UNKNOWN
            writer.add_unk_token_id(unknown)
    writer.add_token_list([spelling or f"[PAD{token}]" for token, spelling in enumerate(spellings)])
    writer.add_token_types([added.get(n, _NORMAL) if spelling else _UNUSED for n, spelling in enumerate(spellings)])
    _add_special_tokens(writer, tokenizer, ends)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _add_special_tokens(writer: Any, tokenizer: Tokenizer, configured_ends: list[int]) -> None:
    start, end = tokenizer.named_id("bos_token"), tokenizer.named_id("eos_token")
    ends = [token for token in dict.fromkeys([end, *configured_ends]) if token is not None]
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(adders, ends, strict=False):
        add(token)
    if start is not None:
        writer.add_bos_token_id(start)
    writer.add_add_bos_token(tokenizer.encode("a", add_special_tokens=True)[0] == start)
