"""The limit that memory sets on decoding: each token reads the weights and the KV cache once."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tokenpace.engine.core.machine import available_memory
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.target import Target
from tokenpace.engine.models.source import Source

BUFFER_BYTES = 2**30
BUFFER_BYTES_PER_CORE = 2**26
PASSES = 10
_VALUE_BYTES = {"fp32": 4.0, "fp16": 2.0, "bf16": 2.0, "int8": 1.0, "int4": 0.5}
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def measure_bandwidth() -> float | None:
    """Bytes a second that all cores read together, in their best pass. None if there is no room for the buffer."""
    cores = usable_cores()
    size = max(BUFFER_BYTES, cores * BUFFER_BYTES_PER_CORE)  # far above any cache
    if 2 * size > available_memory():
        return None
    with ThreadPoolExecutor(cores) as threads:
        # Ones, since untouched zeros all map to one page. NumPy's `max` is vectorised and releases the GIL.
        parts = list(threads.map(lambda _: np.ones(size // cores, np.uint8), range(cores)))

        def read_s() -> float:
            began = time.perf_counter()
            list(threads.map(np.max, parts))
            return time.perf_counter() - began

        return sum(part.nbytes for part in parts) / min(read_s() for _ in range(PASSES))


def bytes_per_token(source: Source, run: Run) -> int | None:
    """What the run's average decode step read from system memory. None off the CPU, and for a mixture of experts."""

    def first(*keys: str) -> int:
        values = (source.text_config.get(key) for key in keys)
        return next((value for value in values if isinstance(value, int) and value > 0), 0)

    device, width = Target.parse(run.target).device, _VALUE_BYTES.get(run.runtime.weights or "")
    if device not in ("cpu", "openvino") or width is None or first(*_EXPERT_KEYS) > 1:
        return None
    # PyTorch casts the file's weights as it loads them.
    weights = (source.parameters or 0) * width if device == "cpu" else run.model_disk_bytes
    if not weights:
        return None
    hidden, heads = first("hidden_size", "n_embd"), first("num_attention_heads", "n_head")
    if not source.text_config.get("tie_word_embeddings", source.config.get("tie_word_embeddings", True)):
        weights -= first("vocab_size") * hidden * max(width, 1.0)  # one row is read; int4 keeps the table in int8
    context = run.prompt_tokens + run.completion_tokens / 2
    if source.text_config.get("use_sliding_window", True):
        context = min(context, first("sliding_window") or context)
    head_size = first("head_dim") or hidden // max(heads, 1)
    values = 2 * first("num_hidden_layers", "n_layer") * (first("num_key_value_heads") or heads) * head_size
    return int(weights + context * values * _VALUE_BYTES.get(run.runtime.kv_cache or "", 0.0))
