"""Says which architectures can be exported, and reads what an export holds, without importing OpenVINO."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

from tokenpace.engine.backends.architectures import family_of
from tokenpace.engine.backends.openvino.exporter import USUAL_TRANSFORMERS
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.target import Target

MODEL_XML = "openvino_model.xml"
MODEL_BIN = "openvino_model.bin"
# A multimodal model is exported in parts.
LANGUAGE_XML = "openvino_language_model.xml"
EMBEDDINGS_XML = "openvino_text_embeddings_model.xml"
LAYER_EMBEDDINGS_XML = "openvino_text_embeddings_per_layer_model.xml"
_PART_XML = "openvino_{}_model.xml"
PER_CHANNEL = -1
"""This group size means one scale for each output channel."""
# By default OpenVINO may compute in bf16 and quantise activations and the KV cache.
EXACT_CONFIG = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
}

PRECISION_OF = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "u8": "int8", "i8": "int8"}
PRECISION_OF |= dict.fromkeys(("u4", "i4", "nf4", "f4e2m1"), "int4")
_PRECISION_FOLDER = re.compile(r"(fp32|fp16|bf16|int8|int4)([-_].*)?", re.IGNORECASE)
_TEXT = {
    USUAL_TRANSFORMERS: """
        afmoe arcee biogpt bloom codegen cohere cohere2 falcon glm4 gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese
        gpt_oss gptj granite granitemoe granitemoehybrid hunyuan_v1_dense llama mistral mixtral mpt olmo olmo2 opt
        persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe smollm3 stablelm starcoder2 xglm""",
    "5.2.0": "falcon_mamba lfm2 lfm2_moe mamba qwen3_5_moe_text qwen3_5_text",
    "5.0.0": "gemma gemma2 gemma3_text gemma3n_text glm",
    "4.57.6": """
        aquila baichuan dbrx deci exaone exaone4 internlm internlm2 jais llama4_text orion ouro qwen3_next xverse
        zamba2""",
}
_MULTI_PART = {
    USUAL_TRANSFORMERS: "gemma4 mistral3",
    "5.2.0": "qwen3_5 qwen3_5_moe",
    "5.0.0": "gemma3 qwen3_vl",
    "4.57.6": "idefics3 smolvlm",
}
MULTI_PART = {kind: version for version, kinds in _MULTI_PART.items() for kind in kinds.split()}
EXPORTED = {kind: version for version, kinds in _TEXT.items() for kind in kinds.split()} | MULTI_PART
"""Maps a config's `model_type` to the version of transformers that exports it."""
_VISION_PARTS = {
    "idefics3": ("vision_embeddings",),
    "gemma3": ("vision_embeddings",),
    "mistral3": ("vision_embeddings", "multi_modal_projector"),
    "qwen": ("vision_embeddings", "vision_embeddings_pos", "vision_embeddings_merger"),
}


@dataclass(frozen=True)
class Weights:
    precision: str
    shares: dict[str, float]
    parameters: int


def device_of(target: Target) -> str:
    """Returns OpenVINO's own name for a target's device, such as CPU or GPU.1."""
    return target.device.partition(":")[2] or "CPU"


def main_graph(folder: Path) -> Path:
    return folder / (LANGUAGE_XML if (folder / LANGUAGE_XML).is_file() else MODEL_XML)


def with_weights(graphs: Iterable[str]) -> list[str]:
    return [name for xml in graphs for name in (xml, xml.removesuffix(".xml") + ".bin")]


def graphs_in(files: Iterable[str], place: str) -> list[str]:
    """Returns the graphs of the export in a subfolder, or at the top for "", with the main one first."""
    names = {name for folder, _, name in (file.rpartition("/") for file in files) if folder == place}
    if LANGUAGE_XML not in names:
        return [MODEL_XML] if MODEL_XML in names else []
    return [LANGUAGE_XML, *sorted(name for name in names - {LANGUAGE_XML} if fnmatch(name, _PART_XML.format("*")))]


def describe_weights(xml: Path) -> Weights:
    """Returns the precision and the number of the weights that a graph holds, whatever its folder is called."""
    stat = xml.stat()
    return _read_weights(xml, stat.st_size, stat.st_mtime_ns)


@lru_cache(maxsize=32)
def _read_weights(xml: Path, size: int, modified_ns: int) -> Weights:
    elements: Counter[str] = Counter()
    seen = set()
    try:
        for _, node in ElementTree.iterparse(xml):
            data = node.attrib
            if node.tag == "data" and "offset" in data and data.get("element_type") in PRECISION_OF:
                if data["offset"] not in seen:  # tied weights are stored once
                    seen.add(data["offset"])
                    sizes = (int(size) for size in data["shape"].split(",") if size.strip())
                    elements[PRECISION_OF[data["element_type"]]] += math.prod(sizes)
            elif node.tag == "layer":
                node.clear()
    except (ElementTree.ParseError, ValueError, KeyError) as error:
        raise InputError(f"{xml} is damaged ({error}). Export or download the model again.") from error
    total = elements.total()
    if not total:
        raise InputError(f"{xml} holds no weights. Export or download the model again.")
    shares = {name: round(n / total, 3) for name, n in elements.most_common() if n >= total / 100}
    # A quantised model keeps some layers in more bits. It is named after the lowest precision with 10% of the weights.
    narrowest = next((name for name in ("int4", "int8") if shares.get(name, 0) >= 0.1), None)
    return Weights(narrowest or next(iter(shares)), shares, total)


def precision_folders(files: Iterable[str]) -> dict[str, str]:
    """Maps each precision to its subfolder, for repositories laid out as FP16, INT8, INT4 and INT4_stateless."""
    folders = [str(path.parent) for path in map(PurePosixPath, files) if path.name in (MODEL_XML, LANGUAGE_XML)]
    found: dict[str, str] = {}
    for folder in sorted(folders, key=lambda name: ("stateless" in name.lower(), len(name), name)):
        if "/" not in folder and (match := _PRECISION_FOLDER.fullmatch(folder)):
            found.setdefault(match[1].lower(), folder)
    return found


def vision_graphs(config: dict[str, Any]) -> list[str]:
    """Returns the file names of the graphs that encode a picture, in the order in which they run."""
    return [_PART_XML.format(part) for part in _VISION_PARTS.get(family_of(config) or "", ())]


def exported_graphs(source: Source) -> list[str]:
    """Returns the graphs that exporting a model gives. A multimodal one has separate graphs for its embeddings."""
    is_multi_part = source.model_type in MULTI_PART
    return [LANGUAGE_XML, EMBEDDINGS_XML, *vision_graphs(source.config)] if is_multi_part else [MODEL_XML]
