"""Renames a checkpoint's settings and tensors for the exporter's older transformers. The model stays the same."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenpace.engine.core.files import read_json

Weights = dict[str, Any]
_INDEX = "model.safetensors.index.json"
_NEWER_SIGLIP_NAME = re.compile(r"(?<=vision_tower\.)(?=embeddings|encoder|post_layernorm|head)")


def restated(source: Path, scratch: Path) -> Path:
    """Returns the source if the exporter can read it as it is, and otherwise a renamed copy in `scratch`."""
    config, shards = read_json(source / "config.json"), sorted(source.glob("model*.safetensors"))
    change: Callable[[Weights], Weights] | None = None
    if (rope := config.get("vision_config", {}).get("rope_parameters") or {}).get("rope_type") == "axial":
        rope["rope_type"] = "default"  # which for a vision encoder was the same
        _name_global_heads(config.get("text_config", {}))
    elif shards and _is_dense_granite(config):  # the exporter fails on a hybrid that has no recurrent layer
        config |= {"model_type": "granite", "architectures": ["GraniteForCausalLM"], "layer_types": None}
        config["intermediate_size"], change = config["shared_intermediate_size"], _split_granites_mlp
    elif config.get("model_type") == "gemma3" and any(map(_has_newer_siglip_names, shards)):
        change = _with_older_siglip_names
    else:
        return source
    shutil.copytree(source, scratch, ignore=shutil.ignore_patterns(".*", *(["*.safetensors"] if change else [])))
    (scratch / "config.json").unlink()  # a copy from the Hub's cache may be read-only
    (scratch / "config.json").write_text(
        json.dumps({name: v for name, v in config.items() if v or name != "layer_types"})
    )
    if change:
        _rewrite(shards, scratch, change)
    return scratch


def _rewrite(shards: list[Path], folder: Path, change: Callable[[Weights], Weights]) -> None:
    from safetensors.torch import load_file, save_file

    places: dict[str, str] = {}
    for shard in shards:
        save_file(weights := change(load_file(shard)), folder / shard.name, {"format": "pt"})
        places |= dict.fromkeys(weights, shard.name)
    (folder / _INDEX).unlink(missing_ok=True)
    (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def _name_global_heads(text: dict[str, Any]) -> None:
    """Moves the head sizes of Gemma 4's full-attention layers to the config keys that the exporter reads."""
    if own := next(iter((text.pop("per_layer_config", None) or {}).values()), None):
        text["global_head_dim"] = own.get("head_dim", text["head_dim"])
        text["num_global_key_value_heads"] = own.get("num_key_value_heads")


def _is_dense_granite(config: dict[str, Any]) -> bool:
    return (
        config.get("model_type") == "granitemoehybrid"
        and set(config.get("layer_types") or ["mamba"]) <= {"attention", "full_attention"}
        and not config.get("num_local_experts")
        and config.get("position_embedding_type") == "rope"
    )


def _split_granites_mlp(weights: Weights) -> Weights:
    for name in [name for name in weights if name.endswith("shared_mlp.input_linear.weight")]:
        for half, part in zip(weights.pop(name).chunk(2), ("gate_proj", "up_proj"), strict=True):
            weights[name.replace("shared_mlp.input_linear", f"mlp.{part}")] = half.clone()
    return {name.replace("shared_mlp.output_linear", "mlp.down_proj"): tensor for name, tensor in weights.items()}


def _has_newer_siglip_names(shard: Path) -> bool:
    from safetensors import safe_open

    with safe_open(shard, framework="numpy") as file:
        return any(map(_NEWER_SIGLIP_NAME.search, file.keys()))


def _with_older_siglip_names(weights: Weights) -> Weights:
    return {_NEWER_SIGLIP_NAME.sub("vision_model.", name): tensor for name, tensor in weights.items()}
