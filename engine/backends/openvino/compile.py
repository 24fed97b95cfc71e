"""Reads a model's graph, compiles it for a device, and describes what came out."""

import logging
import shutil
from pathlib import Path
from typing import Any

import openvino as ov
from filelock import FileLock

from tokenpace.engine.backends.files import RECIPE_FILE, ModelFiles
from tokenpace.engine.backends.openvino import private
from tokenpace.engine.backends.openvino.exports import EXACT_CONFIG, describe_weights, main_graph
from tokenpace.engine.backends.openvino.graph import join_narrow_projections
from tokenpace.engine.backends.openvino.kernel.rewrite import KernelGraph
from tokenpace.engine.core.files import flush_to_disk, read_json
from tokenpace.engine.core.run import Runtime

log = logging.getLogger(__name__)

_TYPE_NAMES = {"f32": "fp32", "f16": "fp16", "u8": "int8", "i8": "int8", "u4": "int4"}
# Read back from the compile cache, such weights decode about a third more slowly and take more memory.
_BITS_SLOWER_FROM_CACHE = 16
# This is renamed whenever the graph's edits change, which clears out blobs that would never be read again.
_CACHE_MARKER = "complete-2"


def device_of(files: ModelFiles) -> str:
    return files.target.device.partition(":")[2] or "CPU"


class Graph:
    """A model's main graph, to edit and then compile. It must be kept for as long as the compiled model runs."""

    def __init__(self, files: ModelFiles) -> None:
        self.files, xml = files, main_graph(files.folder)
        self._for_kernel = KernelGraph(xml, files.kernel) if files.kernel else None
        self.model = self._for_kernel.model if self._for_kernel else ov.Core().read_model(xml)

    def compile(self, state: str, int8_cache: bool = False) -> tuple[Any, Runtime]:
        """`state` says how the graph keeps its KV cache: paged, stateful or stateless."""
        files, model, core = self.files, self.model, ov.Core()
        device, config = device_of(files), _config(files)
        if int8_cache:
            config |= {"KV_CACHE_PRECISION": "u8", **private.KEYS_SCALED_BY_TOKEN}
        elif state == "paged" and not files.precision.exact:
            uses_bf16 = core.get_property(device, "INFERENCE_PRECISION_HINT") == ov.Type.bf16
            config["KV_CACHE_PRECISION"] = "bf16" if uses_bf16 else "f16"
        kernel = files.kernel if self._for_kernel and self._for_kernel.rewrite() else None
        if state == "paged":
            join_narrow_projections(model)
        if kernel:  # Such a graph holds addresses of this process, so it cannot be cached, and it compiles quickly.
            shutil.rmtree(files.compile_cache, ignore_errors=True)
        if kernel or (device == "CPU" and files.precision.bits == _BITS_SLOWER_FROM_CACHE):
            compiled = core.compile_model(model, device, config)
        else:
            compiled = _compile_cached(core, model, device, config, files.compile_cache)
        self.model = None  # The compiled model keeps what it needs of it.
        runtime = _describe(compiled, core.get_property(device, "FULL_DEVICE_NAME"), files, state)
        has_choice = device == "CPU" and files.precision.quantised
        return compiled, runtime.model_copy(update={"kernel": kernel or "openvino"} if has_choice else {})


def compile_part(files: ModelFiles, xml: str) -> Any:
    """Compiles one of a multimodal model's smaller graphs, such as its table of embeddings."""
    return ov.Core().compile_model(files.folder / xml, device_of(files), _config(files))


def _config(files: ModelFiles) -> dict[str, str]:
    device = device_of(files)
    config = {"PERFORMANCE_HINT": "LATENCY"} | ({} if device.startswith("NPU") else {"NUM_STREAMS": "1"})
    if device == "CPU":
        config["ENABLE_CPU_PINNING"] = "NO"  # A pinned thread cannot leave a core that another program has taken.
        config |= private.BOUNDED_RUNTIME_CACHE | (
            {"INFERENCE_NUM_THREADS": str(files.threads)} if files.threads else {}
        )
    return config | EXACT_CONFIG if files.precision.exact else config


def _compile_cached(core: Any, model: Any, device: str, config: dict[str, str], cache: Path) -> Any:
    """Compiles through a cache that is trusted only if the last compilation ran to its end."""
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{cache}.lock"):
            marker = cache / _CACHE_MARKER
            if not marker.exists():
                shutil.rmtree(cache, ignore_errors=True)
            marker.unlink(missing_ok=True)
            compiled = core.compile_model(model, device, config | {"CACHE_DIR": str(cache)})
            if shutil.disk_usage(cache.parent).free > 2**20:  # else the blob may have been cut short
                cache.mkdir(exist_ok=True)
                for blob in cache.iterdir():
                    flush_to_disk(blob)
                marker.touch()
            return compiled
    except OSError:  # a cache that cannot be written only costs time
        log.info("The compile cache %s cannot be used", cache, exc_info=True)
        return core.compile_model(model, device, config)


def _describe(compiled: Any, device_name: str, files: ModelFiles, state: str) -> Runtime:
    supported = compiled.get_property("SUPPORTED_PROPERTIES")

    def reported(name: str) -> Any:
        return compiled.get_property(name) if name in supported else None

    def type_name(name: str) -> str | None:
        value = reported(name)
        return None if value is None else _TYPE_NAMES.get(value.get_type_name(), value.get_type_name())

    weights = describe_weights(main_graph(files.folder))
    compute = type_name("INFERENCE_PRECISION_HINT")
    details = {
        "stateful": state != "stateless",
        "paged": state == "paged",
        "weight_shares": weights.shares,
        "activation_group_size": reported("DYNAMIC_QUANTIZATION_GROUP_SIZE"),
        "recipe": read_json(files.folder / RECIPE_FILE),
    }
    return Runtime(
        backend="openvino",
        device_name=device_name.strip(),
        weights=weights.precision,
        compute=compute,
        kv_cache=compute if state == "stateless" else type_name("KV_CACHE_PRECISION"),
        threads=reported("INFERENCE_NUM_THREADS"),
        details=details,
    )
