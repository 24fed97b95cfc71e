"""A Llama-style model with a byte-level BPE tokenizer, as a file for llama.cpp."""

import json
import subprocess
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from tokenpace.engine.core.files import read_json


def quantized(source: Path, destination: Path, kind: str, quantizer: str) -> Path:
    """Written once, in fp16, and quantised by llama.cpp's own tool, as published files are."""
    if not destination.exists():
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
            full, small = Path(scratch, "full.gguf"), Path(scratch, "small.gguf")
            write_fp16(source, full)
            done = subprocess.run([quantizer, full, small, kind], capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise RuntimeError(f"llama-quantize failed: {done.stderr[-300:]}")
            small.replace(destination)
    return destination


def write_fp16(source: Path, destination: Path) -> None:
    from safetensors import safe_open

    gguf = import_module("gguf")
    config = read_json(source / "config.json")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if config["model_type"] != "llama" or rope.get("rope_type", rope.get("type", "default")) != "default":
        raise ValueError("the GGUF writer knows only Llama's design, without RoPE scaling")
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads", heads)
    writer = gguf.GGUFWriter(destination, "llama", use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope.get("rope_theta") or config.get("rope_theta", 10000))
    _add_tokenizer(gguf, writer, source, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for path in sorted(source.glob("model*.safetensors")):
        with safe_open(path, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 (not a dict)
                tensor = tensors.get_tensor(name)
                if name.endswith(("q_proj.weight", "k_proj.weight")):
                    # transformers rotates a head's two halves against each other; llama.cpp rotates neighbours.
                    halves = tensor.reshape(heads if "q_proj" in name else kv_heads, 2, -1, tensor.shape[1])
                    tensor = halves.transpose(1, 2).reshape(tensor.shape)
                array = (tensor.half() if tensor.ndim == 2 else tensor.float()).numpy()
                writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(gguf: Any, writer: Any, source: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    if (tokenizer.get("decoder") or {}).get("type") != "ByteLevel":
        raise ValueError("the GGUF writer knows only byte-level BPE tokenizers")
    added = tokenizer["added_tokens"]
    texts = {id_: text for text, id_ in tokenizer["model"]["vocab"].items()} | {t["id"]: t["content"] for t in added}
    special, ids = {token["id"] for token in added if token["special"]}, range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")  # only splits text, and the benchmark sends token ids
    writer.add_token_list([texts.get(id_, f"[PAD{id_}]") for id_ in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if id_ in special else gguf.TokenType.NORMAL for id_ in ids])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.add_add_bos_token(False)
