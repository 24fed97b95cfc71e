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

_INPUTS, _INT4_GROUP = 2048, 64
# (rows, outputs) for a decode step, with weights too large for the processor's cache, and for a prefill chunk.
_SHAPES = ((1, 16384), (256, 2048))
_ROUNDS = 7
_NOISE = 1.05


def try_kernel(report: Callable[[str], None], library: str) -> list[int]:
    """Returns the weight sizes in bits for which the kernel is as fast as OpenVINO in both decode and prefill."""
    return [bits for bits in (4, 8) if all(_keeps_up(Path(library), bits, *shape) for shape in _SHAPES)]


def _keeps_up(library: Path, bits: int, row_count: int, outputs: int) -> bool:
    """Says whether the kernel is as fast as OpenVINO for one shape, and raises if it computes something else."""
    core, kernel, plain = ov.Core(), Kernel(library), _product(bits, outputs)
    use_kernel(rewritten := plain.clone(), kernel, [bits])
    rows = np.random.default_rng(0).standard_normal((row_count, 1, _INPUTS), np.float32)
    result, expected = (core.compile_model(model, "CPU", EXACT_CONFIG)(rows)[0] for model in (rewritten, plain))
    check_product(result, expected, bits)
    # On one thread, processor time measures the product and not whatever else the machine is doing.
    both = [core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1}) for model in (rewritten, plain)]
    our_s, their_s = np.min([[_seconds(compiled, rows) for compiled in both] for _ in range(_ROUNDS)], axis=0)
    return our_s <= _NOISE * their_s


def _seconds(compiled: Any, rows: np.ndarray) -> float:
    began = time.process_time()
    compiled(rows, share_inputs=True, share_outputs=True)
    return time.process_time() - began


def _product(bits: int, outputs: int) -> Any:
    """Returns a graph of one product with random weights, compressed as the default recipes do it."""
    random, integers = np.random.default_rng(bits), ov.Type.u4 if bits == 4 else ov.Type.u8
    shape = [outputs, _INPUTS // _INT4_GROUP, _INT4_GROUP] if bits == 4 else [outputs, _INPUTS]

    def random_integers(shape: list[int]) -> Any:
        tensor = ov.Tensor(integers, shape)
        tensor.data.reshape(-1).view(np.uint8)[:] = random.integers(256, size=tensor.byte_size, dtype=np.uint8)
        return ops.convert(ops.constant(tensor), np.float16)

    scales = ops.constant(random.uniform(0.001, 0.01, [*shape[:-1], 1]).astype(np.float16))
    weights = ops.multiply(ops.subtract(random_integers(shape), random_integers([*shape[:-1], 1])), scales)
    weights = ops.reshape(weights, [outputs, _INPUTS], False) if bits == 4 else weights
    source = ops.parameter([-1, 1, _INPUTS], np.float32)
    return ov.Model([ops.matmul(source, ops.convert(weights, np.float32), False, True)], [source])
