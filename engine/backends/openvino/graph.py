"""Reads an exported graph, edits it in memory, and compiles it for a device."""

import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from filelock import FileLock

from tokenpace.engine.backends.openvino import private
from tokenpace.engine.backends.openvino.exports import (
    EXACT_CONFIG,
    PRECISION_OF,
    describe_weights,
    device_of,
    main_graph,
)
from tokenpace.engine.backends.openvino.inputs import TOKEN_INPUTS
from tokenpace.engine.backends.openvino.kernel.rewrite import KernelGraph
from tokenpace.engine.backends.paged import NotPageable
from tokenpace.engine.backends.provider import RECIPE_FILE, ModelFiles
from tokenpace.engine.core.files import flush_to_disk, read_json
from tokenpace.engine.core.run import Runtime

log = logging.getLogger(__name__)

# Loaded from the compile cache, 16-bit weights decode about a third more slowly and take more memory.
_BITS_SLOWER_FROM_CACHE = 16
# Rename this marker whenever the edits to the graph change: that clears cached blobs which would never be read again.
_CACHE_MARKER = "complete-2"
KEPT = "kept_positions"
_NARROW = 1024  # A MatMul with fewer outputs than this runs slowly in OpenVINO.


class Graph:
    """Holds a model's main graph, to edit and then compile. It must be kept for as long as the compiled model runs."""

    def __init__(self, files: ModelFiles) -> None:
        self.files, self._xml = files, main_graph(files.folder)
        self.device = device_of(files.target)
        # An export's config may be kept once, above the precisions' folders.
        self.config = read_json(files.folder / "config.json") or read_json(files.folder.parent / "config.json")
        self._for_kernel = KernelGraph(self._xml, files.kernel) if files.kernel else None
        self.model = self._for_kernel.model if self._for_kernel else ov.Core().read_model(self._xml)

    def compile(self, state: str, int8_cache: bool = False) -> tuple[Any, Runtime]:
        """Returns the compiled model. `state` says how the graph keeps its KV cache: paged, stateful or stateless."""
        files, model, device, core, options = self.files, self.model, self.device, ov.Core(), self._options()
        if int8_cache:
            options |= {"KV_CACHE_PRECISION": "u8", **private.KEYS_SCALED_BY_TOKEN}
        elif state == "paged" and not files.precision.exact:
            uses_bf16 = core.get_property(device, "INFERENCE_PRECISION_HINT") == ov.Type.bf16
            options["KV_CACHE_PRECISION"] = "bf16" if uses_bf16 else "f16"
        kernel = files.kernel if self._for_kernel and self._for_kernel.rewrite() else None
        if state == "paged":
            join_narrow_projections(model)
        if kernel:  # A graph with the kernel holds this process's pointers, so it cannot be cached. It compiles fast.
            shutil.rmtree(files.compile_cache, ignore_errors=True)
        if kernel or (device == "CPU" and files.precision.bits == _BITS_SLOWER_FROM_CACHE):
            compiled = core.compile_model(model, device, options)
        else:
            compiled = _compile_cached(core, model, device, options, files.compile_cache)
        self.model = None  # The compiled model keeps the parts of the graph that it needs.
        return compiled, self._describe(compiled, core.get_property(device, "FULL_DEVICE_NAME"), state, kernel)

    def compile_part(self, xml: str) -> Any:
        """Compiles one of a multimodal model's smaller graphs, such as its table of embeddings."""
        return ov.Core().compile_model(self.files.folder / xml, self.device, self._options())

    def _options(self) -> dict[str, str]:
        options = {"PERFORMANCE_HINT": "LATENCY"} | ({} if self.device.startswith("NPU") else {"NUM_STREAMS": "1"})
        if self.device == "CPU":
            options["ENABLE_CPU_PINNING"] = "NO"  # A pinned thread cannot leave a core that another program has taken.
            options |= private.BOUNDED_RUNTIME_CACHE
            if self.files.threads:
                options["INFERENCE_NUM_THREADS"] = str(self.files.threads)
        return options | EXACT_CONFIG if self.files.precision.exact else options

    def _describe(self, compiled: Any, device_name: str, state: str, kernel: str | None) -> Runtime:
        supported, weights = compiled.get_property("SUPPORTED_PROPERTIES"), describe_weights(self._xml)

        def reported(name: str) -> Any:
            return compiled.get_property(name) if name in supported else None

        def type_name(name: str) -> str | None:
            value = reported(name)
            return None if value is None else PRECISION_OF.get(value.get_type_name(), value.get_type_name())

        return Runtime(
            backend="openvino",
            device_name=device_name.strip(),
            weights=weights.precision,
            compute=type_name("INFERENCE_PRECISION_HINT"),
            kv_cache=type_name("INFERENCE_PRECISION_HINT" if state == "stateless" else "KV_CACHE_PRECISION"),
            threads=reported("INFERENCE_NUM_THREADS"),
            kernel=(kernel or "openvino") if self.device == "CPU" and self.files.precision.quantised else None,
            details={
                "stateful": state != "stateless",
                "paged": state == "paged",
                "weight_shares": weights.shares,
                "activation_group_size": reported("DYNAMIC_QUANTIZATION_GROUP_SIZE"),
                "recipe": read_json(self.files.folder / RECIPE_FILE),
            },
        )


def _compile_cached(core: Any, model: Any, device: str, options: dict[str, str], cache: Path) -> Any:
    """Compiles through a cache that is trusted only if the last compilation ran to its end."""
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{cache}.lock"):
            marker = cache / _CACHE_MARKER
            if not marker.exists():
                shutil.rmtree(cache, ignore_errors=True)
            marker.unlink(missing_ok=True)
            compiled = core.compile_model(model, device, options | {"CACHE_DIR": str(cache)})
            if shutil.disk_usage(cache.parent).free > 2**20:  # else the blob may have been cut short
                cache.mkdir(exist_ok=True)
                for blob in cache.iterdir():
                    flush_to_disk(blob)
                marker.touch()
            return compiled
    except OSError:  # a cache that cannot be written only costs time
        log.info("The compile cache %s cannot be used", cache, exc_info=True)
        return core.compile_model(model, device, options)


def input_names(model: Any) -> set[str]:
    return {name for port in model.inputs for name in port.get_names()}


def has_plain_attention(model: Any) -> bool:
    """Says whether the model's state is only a KV cache, so that a prompt can be read in chunks."""
    variables = (variable.get_info().variable_id for variable in model.get_variables())
    return "position_ids" in input_names(model) and all("key_values" in name for name in variables)


def page_attention(model: Any, windows: list[int | None]) -> None:
    """Rewrites the model for paged attention. If that fails, the model is half changed and must be read again."""
    layers = private.to_paged_attention(model)
    fed = private.PAGED_INPUTS | TOKEN_INPUTS
    known = (port.get_names() & fed or private.is_cache(port.get_any_name()) for port in model.inputs)
    if not all(known) or model.get_sinks() or len(layers) != len(windows):
        raise NotPageable("OpenVINO does not recognise the attention of all its layers")
    for node in layers:  # the transformation drops the mask, which is where most models have their sliding window
        private.set_window(node, windows[private.layer_of(node)])


def project_kept_positions_only(model: Any, axis: int) -> bool:
    """Makes the graph compute logits only at the positions in the input KEPT. Logits for all would take gigabytes."""
    node = model.output("logits").get_node().input_value(0).get_node()
    # Between the projection and the output there can be a bias, a scale or a soft cap.
    while node.get_type_name() in ("Add", "Multiply", "Divide", "Tanh", "Convert"):
        node = node.input_value(0).get_node()
    if node.get_type_name() != "MatMul" or len(node.input_value(0).get_partial_shape()) != 3:
        return False
    kept = ops.parameter([-1], np.int64)
    kept.output(0).set_names({KEPT})
    node.input(0).replace_source_output(ops.gather(node.input_value(0), kept, np.int64(axis)).output(0))
    model.add_parameters([kept])
    model.validate_nodes_and_infer_types()
    return True


def join_narrow_projections(model: Any) -> None:
    """Fuses the query, key and value projections into one MatMul, which OpenVINO runs faster with the same result."""
    readers: dict[Any, list[Any]] = {}
    for node in model.get_ordered_ops():
        if node.get_type_name() == "MatMul" and node.get_attributes() == {"transpose_a": False, "transpose_b": True}:
            shape = node.get_input_partial_shape(1)
            if shape.is_static and len(shape) == 2:
                readers.setdefault(node.input_value(0), []).append(node)
    for hidden, nodes in readers.items():
        widths = [node.get_input_shape(1)[0] for node in nodes]
        if len(nodes) == 3 and min(widths) < _NARROW and (weights := _stack(_inputs(nodes, 1), widths)):
            parts = ops.variadic_split(ops.matmul(hidden, weights, False, True), np.int64(-1), np.array(widths))
            for node, part in zip(nodes, parts.outputs(), strict=True):
                node.output(0).replace(part)


def _inputs(nodes: list[Any], port: int) -> list[Any]:
    return [node.input_value(port).get_node() for node in nodes]


def _stack(nodes: list[Any], widths: list[int]) -> Any:
    """Concatenates weight matrices and their dequantisation nodes. Returns None unless all are stored alike."""
    first, kind = nodes[0], nodes[0].get_type_name()
    layouts = {(n.get_type_name(), n.get_output_element_type(0), tuple(n.get_output_shape(0))[1:]) for n in nodes}
    if len(layouts) > 1 or [next(iter(node.get_output_shape(0)), None) for node in nodes] != widths:
        return None
    shape = [sum(widths), *list(first.get_output_shape(0))[1:]]
    if kind == "Constant":
        tensor = ov.Tensor(first.get_element_type(), shape)
        parts = [node.data.reshape(-1).view(np.uint8) for node in nodes]
        if sum(map(len, parts)) != tensor.byte_size:  # a 4-bit matrix ends in half a byte
            return None
        np.concatenate(parts, out=tensor.data.reshape(-1).view(np.uint8))
        return ops.constant(tensor, shared_memory=True)
    if kind in ("Convert", "Reshape") and (inner := _stack(_inputs(nodes, 0), widths)):
        return ops.convert(inner, first.get_element_type()) if kind == "Convert" else ops.reshape(inner, shape, False)
    if kind in ("Subtract", "Multiply") and all(pair := [_stack(_inputs(nodes, port), widths) for port in (0, 1)]):
        return (ops.subtract if kind == "Subtract" else ops.multiply)(*pair)
    return None
