"""OpenVINO, driving one infer request directly. Takes optimum-intel's exports, stateful or not."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from filelock import FileLock

from tokenpace.engine.backends.base import ModelFiles
from tokenpace.engine.files import flush_to_disk, read_json
from tokenpace.engine.models.exports import MODEL_XML, describe_weights
from tokenpace.engine.run import Runtime
from tokenpace.engine.sampler import Ids, Logits

_TYPE_NAMES = {"f32": "fp32", "f16": "fp16", "u8": "int8", "i8": "int8", "u4": "int4"}
_FIRST_KEPT = "first_kept_position"
_TOKEN_INPUTS = {"input_ids", "attention_mask", "position_ids", "beam_idx"}
# By default OpenVINO may compute in bf16 and quantise activations and the KV cache.
_EXACT = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
}
# Read back from the compile cache, these decode more slowly and take more memory (docs/performance.md).
_SLOWER_FROM_CACHE = ("fp16", "bf16")


class OpenVINOBackend:
    def __init__(self, files: ModelFiles) -> None:
        core = ov.Core()
        device = files.target.device.partition(":")[2] or "CPU"
        model = core.read_model(files.folder / MODEL_XML)
        self._inputs = {name for port in model.inputs for name in port.get_names()}
        self._empty_past = {
            name: (port.get_partial_shape(), port.get_element_type())
            for port in model.inputs
            for name in port.get_names()
            if name.startswith("past_key_values")
        }
        if unknown := [p.get_any_name() for p in model.inputs if not p.get_names() & self._known_inputs()]:
            raise ValueError(f"it needs an input that is not a token or a KV cache: {unknown[0]}")
        self._stateful = bool(model.get_sinks())
        self.has_cache = self._stateful or bool(self._empty_past)
        variables = [variable.get_info().variable_id for variable in model.get_variables()]
        self.rope_switch = files.rope_switch
        self.plain_attention = (
            not self.rope_switch
            and self.has_cache
            and "position_ids" in self._inputs
            and all("key_values" in name for name in variables)
        )
        logits_width = model.output("logits").get_partial_shape()[-1]
        self.vocab_size: int | None = logits_width.get_length() if logits_width.is_static else None
        self.device_memory_bytes: int | None = None
        if _project_kept_positions_only(model):
            self._inputs.add(_FIRST_KEPT)
        config = {"PERFORMANCE_HINT": "LATENCY"} | ({} if device.startswith("NPU") else {"NUM_STREAMS": "1"})
        if files.threads and device == "CPU":
            config["INFERENCE_NUM_THREADS"] = str(files.threads)
        if files.target.precision == "fp32":
            config |= _EXACT
        if device == "CPU" and files.target.precision in _SLOWER_FROM_CACHE:
            compiled = core.compile_model(model, device, config)
        else:
            compiled = _compile_cached(core, model, device, config, files.compile_cache)
        self._compiled = compiled
        self._request = compiled.create_infer_request()
        self._past: dict[str, Any] = {}
        self._rows: Ids | None = None
        self.runtime = _describe(compiled, core.get_property(device, "FULL_DEVICE_NAME"), files, self._stateful)

    def reset(self) -> None:
        self._request.reset_state()
        self._past, self._rows = {}, None

    def forward(self, ids: Ids, mask: Ids, positions: Ids, keep: int = 1) -> Logits:
        rows, self._rows = self._rows, None
        offered = {
            "input_ids": ids,
            "attention_mask": mask,
            "position_ids": positions,
            _FIRST_KEPT: np.array([-keep], dtype=np.int64),
            "beam_idx": (np.arange(len(ids)) if rows is None else rows).astype(np.int32),
        }
        request = self._request
        for name, array in offered.items():
            if name in self._inputs:
                request.set_tensor(name, ov.Tensor(np.ascontiguousarray(array)))
        for name, (shape, element_type) in self._empty_past.items():
            if name in self._past:
                # The tensor shares the array's memory, so the array must outlive the step.
                past = self._past[name] = self._past[name] if rows is None else self._past[name][rows]
                request.set_tensor(name, ov.Tensor(past, list(past.shape), element_type))
            else:
                sizes = [size.get_length() if size.is_static else 0 for size in list(shape)[1:]]
                request.set_tensor(name, ov.Tensor(element_type, [len(ids), *sizes]))
        request.infer(share_outputs=True)
        self._past = {
            name: request.get_tensor(name.replace("past_key_values", "present")).data.copy()
            for name in self._empty_past
        }
        return request.get_tensor("logits").data[:, -keep:].astype(np.float32, copy=False)

    def keep_rows(self, rows: Ids) -> None:
        self._rows = rows

    def peak_device_memory(self) -> int | None:
        return None

    def close(self) -> None:
        # OpenVINO's kernel cache outlives the model, and would keep its working buffers alive too.
        self._request, self._past = None, {}
        self._compiled.release_memory()
        self._compiled = None

    def _known_inputs(self) -> set[str]:
        return _TOKEN_INPUTS | set(self._empty_past)


def _project_kept_positions_only(model: Any) -> bool:
    """An export computes logits for every prompt token, which costs time and gigabytes. Few are needed."""
    node = model.output("logits").get_node().input_value(0).get_node()
    # Between the projection and the output there can be a bias, a scale or a soft cap.
    while node.get_type_name() in ("Add", "Multiply", "Divide", "Tanh", "Convert"):
        node = node.input_value(0).get_node()
    if node.get_type_name() != "MatMul" or len(node.input_value(0).get_partial_shape()) != 3:
        return False
    start = ops.parameter([1], np.int64)
    start.output(0).set_names({_FIRST_KEPT})
    stop, step, axis = (np.array([n], dtype=np.int64) for n in (np.iinfo(np.int64).max, 1, 1))
    node.input(0).replace_source_output(ops.slice(node.input_value(0), start, stop, step, axis).output(0))
    model.add_parameters([start])
    model.validate_nodes_and_infer_types()
    return True


def _compile_cached(core: Any, model: Any, device: str, config: dict[str, str], cache: Path) -> Any:
    """Compile through a cache that is trusted only if the last compilation ran to its end."""
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{cache}.lock"):
            marker = cache / "complete"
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
        return core.compile_model(model, device, config)


def _describe(compiled: Any, device_name: str, files: ModelFiles, stateful: bool) -> Runtime:
    supported = compiled.get_property("SUPPORTED_PROPERTIES")

    def reported(name: str) -> Any:
        return compiled.get_property(name) if name in supported else None

    def type_name(name: str) -> str | None:
        value = reported(name)
        return None if value is None else _TYPE_NAMES.get(value.get_type_name(), value.get_type_name())

    weights = describe_weights(files.folder / MODEL_XML)
    compute = type_name("INFERENCE_PRECISION_HINT")
    details = {
        "stateful": stateful,
        "weight_shares": weights.shares,
        "activation_group_size": reported("DYNAMIC_QUANTIZATION_GROUP_SIZE"),
        "recipe": read_json(files.folder / "recipe.json"),
    }
    return Runtime(
        backend="openvino",
        device_name=device_name.strip(),
        weights=weights.precision,
        compute=compute,
        kv_cache=type_name("KV_CACHE_PRECISION") if stateful else compute,
        threads=reported("INFERENCE_NUM_THREADS"),
        details=details,
    )
