"""Checks and times a newly compiled kernel against OpenVINO's own product. It runs in a child process, once."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from tokenpace.engine.backends.openvino.exports import EXACT_CONFIG
from tokenpace.engine.backends.openvino.kernel.packing import Kernel
from tokenpace.engine.backends.openvino.kernel.rewrite import check_product, use_kernel

_OUTPUTS, _INPUTS, _INT4_GROUP = 2048, 2048, 64
_ROWS = (1, 256)  # a step of a reply, and a chunk of a prompt
_ROUNDS = 9
_NOISE = 1.05


def try_kernel(report: Callable[[str], None], library: str) -> list[int]:
    """Returns the widths of weights for which the kernel is slower neither in writing nor in reading a prompt."""
    core, kernel, kept = ov.Core(), Kernel(Path(library)), []
    core.add_extension(library)
    for bits in (4, 8):
        plain, rewritten = _product(bits), _product(bits)
        use_kernel(rewritten, kernel, [bits])
        # On one thread, processor time measures the product and not whatever else the machine is doing.
        ours, theirs = (core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1}) for model in (rewritten, plain))
        inputs = [np.random.default_rng(0).standard_normal((rows, 1, _INPUTS), np.float32) for rows in _ROWS]
        check_product(ours(inputs[-1])[0], core.compile_model(plain, "CPU", EXACT_CONFIG)(inputs[-1])[0], bits)
        times = [np.min([[_seconds(ours, rows), _seconds(theirs, rows)] for _ in range(_ROUNDS)], 0) for rows in inputs]
        if all(our_s <= _NOISE * their_s for our_s, their_s in times):
            kept.append(bits)
    return kept


def _seconds(compiled: Any, rows: np.ndarray) -> float:
    began = time.process_time()
    compiled(rows, share_inputs=True, share_outputs=True)
    return time.process_time() - began


def _product(bits: int) -> Any:
    """Returns a graph of one product with random weights, compressed as the default recipes do it."""
    random, integers = np.random.default_rng(bits), ov.Type.u4 if bits == 4 else ov.Type.u8
    shape = [_OUTPUTS, _INPUTS // _INT4_GROUP, _INT4_GROUP] if bits == 4 else [_OUTPUTS, _INPUTS]

    def random_integers(shape: list[int]) -> Any:
        tensor = ov.Tensor(integers, shape)
        tensor.data.reshape(-1).view(np.uint8)[:] = random.integers(256, size=tensor.byte_size, dtype=np.uint8)
        return ops.convert(ops.constant(tensor), np.float16)

    scales = ops.constant(random.uniform(0.001, 0.01, [*shape[:-1], 1]).astype(np.float16))
    weights = ops.multiply(ops.subtract(random_integers(shape), random_integers([*shape[:-1], 1])), scales)
    weights = ops.reshape(weights, [_OUTPUTS, _INPUTS], False) if bits == 4 else weights
    source = ops.parameter([-1, 1, _INPUTS], np.float32)
    return ov.Model([ops.matmul(source, ops.convert(weights, np.float32), False, True)], [source])
