"""The limit that memory bandwidth sets on decode speed: each token reads the weights and the KV cache once."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.devices import precision_named
from tokenpace.engine.core.machine import available_memory
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.target import Target

BUFFER_BYTES = 2**30
BUFFER_BYTES_PER_CORE = 2**26
PASSES = 10


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def measure_bandwidth() -> float | None:
    """Returns the memory's read bandwidth in bytes a second, using all cores, or None if too little memory is free."""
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
    """Returns the bytes that an average decode step read from RAM, or None off the CPU or for a mixture of experts."""
    traits, width = Target.recorded(run.target).traits, _value_bytes(run.runtime.weights)
    if not traits.is_cpu or not width or source.experts:
        return None
    # A model's own files are cast as they are loaded.
    weights = run.model_disk_bytes if traits.converts else (source.parameters or 0) * width
    if not weights:
        return None
    if not source.text_config.get("tie_word_embeddings", source.config.get("tie_word_embeddings", True)):
        table = source.size("vocab_size") * source.size("hidden_size", "n_embd")
        weights -= table * max(width, 1.0)  # a step reads one embedding row; int4 keeps the table in int8
    context = run.prompt_tokens + run.completion_tokens / 2
    if source.text_config.get("use_sliding_window", True):
        context = min(context, source.size("sliding_window") or context)
    return int(weights + context * source.kv_values_per_token * _value_bytes(run.runtime.kv_cache))


def _value_bytes(name: str | None) -> float:
    precision = precision_named(name or "")
    return precision.bits / 8 if precision else 0.0
