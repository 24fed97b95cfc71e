"""Exports a model to OpenVINO's format with optimum-intel, in a child process.

optimum-intel needs older versions of transformers. Each version is installed, with its dependencies, in a folder that
goes first on the child's `sys.path`. torch, OpenVINO and the rest come from Tokenpace's own environment.
"""

import hashlib
import json
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.disk import workspace
from tokenpace.engine.backends.failures import LoadFailed, explain_load_failure
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.pip import PipFailed, install_into
from tokenpace.engine.core.stream import Job

USUAL_TRANSFORMERS = "5.5.4"
EXPORTER_TRANSFORMERS = {USUAL_TRANSFORMERS: "1.21.0", "5.2.0": "1.21.0", "5.0.0": "1.21.0", "4.57.6": "0.36.2"}
"""Maps each version of transformers that the exporter uses to the version of huggingface-hub that goes with it."""
_SHARED = (
    *("optimum-intel==2.2.0", "optimum==2.3.0", "tokenizers==0.22.2"),
    *("requests==2.34.2", "urllib3==2.8.1", "charset-normalizer==3.5.3"),
)
Weights = dict[str, Any]
_INDEX = "model.safetensors.index.json"
_NEWER_SIGLIP_NAME = re.compile(r"(?<=vision_tower\.)(?=embeddings|encoder|post_layernorm|head)")


def requirements(transformers: str) -> list[str]:
    return [*_SHARED, f"transformers=={transformers}", f"huggingface-hub=={EXPORTER_TRANSFORMERS[transformers]}"]


def libraries_folder(transformers: str) -> Path:
    key = repr((requirements(transformers), sys.implementation.cache_tag, sysconfig.get_platform()))
    return environment().parts_folder / "exporter" / f"{transformers}-{hashlib.sha256(key.encode()).hexdigest()[:10]}"


def install_libraries(job: Job, transformers: str = USUAL_TRANSFORMERS) -> Path:
    """Returns the folder of the exporter's libraries, after installing them atomically if they are missing."""
    folder = libraries_folder(transformers)
    if folder.is_dir():
        return folder
    with workspace(job, folder.parent, "installation of the exporter", "TOKENPACE_PARTS") as scratch:
        if folder.is_dir():  # another process installed them while this one waited for the lock
            return folder
        job.report("install", f"Installing the OpenVINO exporter with transformers {transformers}, once")
        try:
            install_into(job, scratch / "libraries", requirements(transformers), scratch)
        except PipFailed as error:
            raise PipFailed(
                f"The OpenVINO exporter could not be installed ({error}). It needs a package index, once: check "
                "the network and pip's or uv's settings, and run `tokenpace install openvino`. "
                "PyTorch (@cpu) runs without it."
            ) from error
        return (scratch / "libraries").rename(folder)


def use_libraries(folder: str | Path) -> None:
    """Makes this process import the exporter's libraries. It must not have imported Tokenpace's versions of them."""
    if imported := {"transformers", "tokenizers", "huggingface_hub"} & set(sys.modules):
        raise RuntimeError(f"{min(imported)} was imported before the exporter's own")
    sys.path.insert(0, str(folder))
    # With the `kernels` package, these versions of transformers would fetch and run code that a model's config names.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    os.environ["HF_HUB_OFFLINE"] = "1"


def export(
    report: Callable[[str], None],
    libraries: str,
    source: str,
    output: str,
    dtype: str,
    multi_part: bool,
    trust_remote_code: bool,
    encoder: bool = False,
) -> None:
    """Traces a model into OpenVINO's format. It runs only in a child process."""
    report("starting the exporter")
    use_libraries(libraries)
    import transformers
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    source = str(restated(Path(source), Path(output).with_name("restated")))
    trust = {"trust_remote_code": trust_remote_code, "local_files_only": True}
    loader = transformers.AutoModelForImageTextToText if multi_part else transformers.AutoModelForCausalLM
    task = "image-text-to-text" if multi_part else "text-generation-with-past"
    if encoder:
        loader, task = transformers.AutoModel, "feature-extraction"
    try:
        config = transformers.AutoConfig.from_pretrained(source, **trust)
        loading: dict[str, Any] = {"weights_only": True}
        if transformers.__version__.startswith("4.") and _restate_rope(config):
            loading["config"] = config
        # The exporter would fill missing weights with random numbers.
        found = loader.from_pretrained(source, dtype="auto", output_loading_info=True, **loading, **trust)[1]
        if missing := sorted(key for key in found["missing_keys"] if not key.startswith("pooler.")):
            raise ValueError(f"its files lack {len(missing)} of its weights, such as {missing[0]}")
    except Exception as error:
        if isinstance(explained := explain_load_failure(source, error), LoadFailed):
            raise  # reported as a failed export, since Tokenpace's newer transformers may load the model
        raise explained from error
    report("tracing the model")
    main_export(
        source,
        output,
        task=task,
        library_name="transformers",
        ov_config=OVConfig(dtype=dtype),  # without this, a large model is quantised unasked
        model_loading_kwargs=loading,
        **trust,
    )


def _restate_rope(config: Any) -> bool:
    """Rewrites RoPE settings from transformers 5's format, which 4 ignores, to 4's. Returns whether there were any."""
    text = config.get_text_config()
    if not (rope := dict(getattr(text, "rope_parameters", None) or {})):
        return False
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in rope:
            setattr(text, name, rope.pop(name))
    text.rope_scaling = None if rope.get("rope_type", "default") == "default" else rope
    return True


def restated(source: Path, scratch: Path) -> Path:
    """Returns the source, or a copy in `scratch` with the names of settings and tensors that the exporter knows."""
    config, shards = read_json(source / "config.json"), sorted(source.glob("model*.safetensors"))
    change: Callable[[Weights], Weights] | None = None
    rope = (config.get("vision_config") or {}).get("rope_parameters") or {}
    if rope.get("rope_type") == "axial":
        rope["rope_type"] = "default"  # the older name of the same RoPE, in a vision encoder
        _name_global_heads(config.get("text_config", {}))
    elif shards and _is_dense_granite(config):  # the exporter fails on a hybrid that has no recurrent layer
        config |= {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
        del config["layer_types"]
        config["intermediate_size"], change = config["shared_intermediate_size"], _split_granites_mlp
    elif config.get("model_type") == "gemma3" and any(map(_has_newer_siglip_names, shards)):
        change = _with_older_siglip_names
    else:
        return source
    shutil.copytree(source, scratch, ignore=shutil.ignore_patterns(".*", *(["*.safetensors"] if change else [])))
    (scratch / "config.json").unlink()  # a copy from the Hub's cache may be read-only
    (scratch / "config.json").write_text(json.dumps(config))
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
