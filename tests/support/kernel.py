"""Random layers and graphs for the kernel, and the properties that every build of it must have.

`python -m tests.support.kernel LIBRARY` checks them in a process of its own, as AddressSanitizer needs.
"""

import ctypes
import sys
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tokenpace.engine.backends.openvino.exports import EXACT_CONFIG
from tokenpace.engine.backends.openvino.kernel.packing import CompressedMatrix, Kernel
from tokenpace.engine.backends.openvino.kernel.rewrite import use_kernel

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
KINDS_OF_ROWS = ("normal", "zeros", "outlier", "tiny", "huge", "highest", "lowest")


class ExactlyAllocated(Kernel):
    """Gives each matrix an allocation of its own, so that AddressSanitizer sees a read past its end."""

    def _allocate(self, shape):
        address, count = ctypes.c_void_p(), int(np.prod(shape))
        assert ctypes.CDLL(None).posix_memalign(ctypes.byref(address), 64, 4 * count) == 0
        return np.ctypeslib.as_array((ctypes.c_uint32 * count).from_address(address.value)).reshape(shape)


def pack_nibbles(values):
    values = values.reshape(-1).astype(np.uint8) & 15
    values = np.append(values, np.uint8(0)) if len(values) % 2 else values
    return values[::2] | values[1::2] << 4


def random_matrix(random, outputs, inputs, bits, group, signed=False, extreme=False):
    """Returns the matrix, and its weights in float64. An extreme one has only the ends of the range."""
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1)) if signed else (0, 2**bits)
    values = random.integers(low, high, (outputs, inputs))
    if extreme:
        values[:] = random.choice([low, high - 1], (outputs, 1))
    zeros = random.integers(low, high, (outputs, inputs // group))
    scales = random.uniform(-0.02, 0.02, zeros.shape).astype(np.float16)
    stored = pack_nibbles(values) if bits == 4 else values.astype(np.uint8)
    weights = (values - zeros.repeat(group, 1)) * scales.astype(float).repeat(group, 1)
    return CompressedMatrix(stored.reshape(outputs, -1), bits, signed, zeros, scales), weights


def random_rows(random, kinds, inputs):
    rows = random.standard_normal((len(kinds), inputs))
    for row, kind in zip(rows, kinds, strict=True):
        row *= {"zeros": 0, "tiny": 1e-42, "huge": 1e25}.get(kind, 1)
        if kind == "outlier":
            row[random.integers(inputs)] = 3e4
        elif kind in ("highest", "lowest"):
            row[:] = 1 if kind == "highest" else -1
    return rows.astype(np.float32)


@st.composite
def layers(draw, count=None, same_outputs=False):
    """Draws one to three matrices with their float64 weights, and rows to multiply them by."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    inputs, outputs, made = 16 * draw(st.sampled_from([1, 2, 3, 4, 5, 8, 12, 16, 17, 32, 60])), None, []
    for _ in range(count or draw(st.integers(1, 3))):
        outputs = outputs if same_outputs and outputs else draw(st.integers(1, 150))
        group = draw(st.sampled_from([size for size in range(inputs, 0, -16) if inputs % size == 0]))
        bits, signed, extreme = draw(st.sampled_from([4, 8])), draw(st.booleans()), draw(st.booleans())
        made.append(random_matrix(random, outputs, inputs, bits, group, signed, extreme))
    kinds = random.choice(KINDS_OF_ROWS, draw(st.integers(1, 37)))
    return *map(list, zip(*made, strict=True)), random_rows(random, kinds, inputs)


def rounding_bound(rows, matrix, weights):
    """Each input may be off by half a step of its block's scale, and floats add a little to that."""
    longest, steps = (64, 127) if matrix.bits == 4 else (256, 32767)
    block = next(size for size in range(longest, 0, -16) if matrix.group % size == 0)
    largest = np.abs(rows.astype(float)).reshape(len(rows), -1, block).max(-1).repeat(block, 1)
    widest = 2**matrix.bits * np.abs(matrix.scales.astype(float)).repeat(matrix.group, 1)
    return largest @ (0.501 / steps * np.abs(weights) + 1e-6 * widest).T + 1e-30


def matches_the_reference(kernel):
    @SEEDED
    @given(layers(), st.booleans())
    def check(layer, with_norm):
        matrices, weights, rows = layer
        norm, seen = None, rows
        if with_norm:
            rows = np.clip(rows, -1e15, 1e15)  # The sum of squares must fit into a float.
            norm = np.linspace(-2, 2, rows.shape[1], dtype=np.float32), 1e-5
            seen = rows / np.sqrt(np.mean(rows.astype(float) ** 2, 1, keepdims=True) + norm[1]) * norm[0]
        results = kernel.multiply(kernel.pack(matrices, norm), rows)
        for result, matrix, exact in zip(results, matrices, weights, strict=True):
            excess = np.abs(result - seen @ exact.T) / rounding_bound(seen, matrix, exact)
            assert excess.max() <= 1, "an output is further from the exact product than rounding explains"

    check()


def keeps_rows_apart(kernel):
    @SEEDED
    @given(layers(2, same_outputs=True), st.booleans(), st.sampled_from([np.nan, np.inf, -np.inf]), st.data())
    def check(layer, fused, poison, data):
        matrices, _, rows = layer
        packed = kernel.pack(matrices, (np.ones(rows.shape[1]), 1e-5) if fused else None, gated=fused)
        bad = data.draw(st.integers(0, len(rows) - 1))
        rows[bad, data.draw(st.integers(0, rows.shape[1] - 1))] = poison
        together = np.hstack(kernel.multiply(packed, rows))
        alone = np.vstack([np.hstack(kernel.multiply(packed, row[None])) for row in rows])
        np.testing.assert_array_equal(together, alone, "a row's result depends on the rows beside it")
        assert not np.isfinite(together[bad]).any(), "a value that is not finite was lost"

    check()


def gates_and_adds_as_plain_arithmetic_does(kernel):
    @SEEDED
    @given(layers(2, same_outputs=True))
    def check(layer):
        matrices, _, rows = layer
        rows = np.clip(rows, -1e5, 1e5)
        gate, up = kernel.multiply(kernel.pack(matrices), rows)
        expected = gate.astype(float) * np.exp(-np.logaddexp(0, -gate.astype(float))) * up
        gated = kernel.multiply(kernel.pack(matrices, gated=True), rows)[0]
        np.testing.assert_allclose(gated, expected, rtol=2e-5, atol=1e-20)
        np.testing.assert_array_equal(kernel.multiply(kernel.pack(matrices[:1]), rows, up)[0], gate + up)

    check()


def product_node(source, outputs, kind="u8", group=None, zero_points="each", transposed=True, seed=0):
    """Multiplies by random weights, stored as NNCF stores them. `zero_points` is "each", "one" or None."""
    random, inputs, bits = (
        np.random.default_rng(seed),
        source.get_output_partial_shape(0)[-1].get_length(),
        int(kind[1]),
    )
    along = [inputs // group, group] if group else [inputs]
    shape, per_group = ([outputs, *sizes] if transposed else [*sizes, outputs] for sizes in (along, [*along[:-1], 1]))

    def integers(shape):
        tensor = ov.Tensor(getattr(ov.Type, kind), shape)
        tensor.data.reshape(-1).view(np.uint8)[:] = random.integers(256, size=tensor.byte_size)
        return ops.convert(ops.constant(tensor), np.float16)

    weights = integers(shape)
    if zero_points:
        weights = ops.subtract(weights, integers(per_group if zero_points == "each" else [1]))
    weights = ops.multiply(weights, random.uniform(0.1, 0.3, per_group).astype(np.float16) / np.float16(2**bits))
    if group:
        weights = ops.reshape(weights, [outputs, inputs] if transposed else [inputs, outputs], False)
    return ops.matmul(source, ops.convert(weights, np.float32), False, transposed)


def norm_node(source):
    gains = np.linspace(0.5, 2, source.get_output_partial_shape(0)[-1].get_length(), dtype=np.float32)[None, None]
    mean = ops.reduce_mean(ops.power(source, np.float32(2)), np.array([-1]), True)
    inverse = ops.divide(np.float32(1), ops.sqrt(ops.add(mean, np.float32(1e-5))))
    return ops.multiply(gains, ops.multiply(source, inverse))


def decoder_block(expose_inner=False):
    """Returns all that lies between two attentions of a Llama, with weights of both widths."""
    attended, stream = ops.parameter([-1, 1, 32], np.float32), ops.parameter([-1, 1, 48], np.float32)
    middle = ops.add(stream, product_node(attended, 48))
    normed = norm_node(middle)
    up, gate = product_node(normed, 80, seed=1), product_node(normed, 80, "u4", 16, seed=2)
    end = ops.add(middle, product_node(ops.multiply(ops.swish(gate), up), 48, seed=3))
    normed = norm_node(end)
    heads = [product_node(normed, width, kind, seed=width) for width, kind in ((33, "u8"), (17, "u4"), (9, "u8"))]
    return ov.Model([*heads, end, *([middle] if expose_inner else [])], [attended, stream])


def compare_with_openvino(kernel, model, rows):
    """Rewrites the model, holds its results to those of the original, and returns the kinds of its nodes."""
    random, core = np.random.default_rng(rows), ov.Core()
    inputs = [
        random.standard_normal((rows, 1, port.partial_shape[-1].get_length()), np.float32) for port in model.inputs
    ]
    expected = core.compile_model(model.clone(), "CPU", EXACT_CONFIG)(inputs).to_tuple()
    use_kernel(model, kernel, (4, 8))
    results = core.compile_model(model, "CPU", EXACT_CONFIG)(inputs).to_tuple()
    for result, exact in zip(results, expected, strict=True):
        assert np.linalg.norm(result - exact) < 0.02 * np.linalg.norm(exact), "the rewritten graph computes otherwise"
    kinds = [node.get_type_name() for node in model.get_ordered_ops()]
    return [kind for kind in kinds if kind not in ("Parameter", "Result")]


def runs_a_whole_block_as_one_node(kernel):
    for rows, expose_inner in ((1, False), (7, True), (300, False)):
        assert compare_with_openvino(kernel, decoder_block(expose_inner), rows) == ["IntegerProducts"]


PROPERTIES = (matches_the_reference, keeps_rows_apart, gates_and_adds_as_plain_arithmetic_does)

if __name__ == "__main__":
    for holds in (*PROPERTIES, runs_a_whole_block_as_one_node):
        holds(ExactlyAllocated(Path(sys.argv[1])))
