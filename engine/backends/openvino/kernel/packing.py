"""Packs quantised weights into the layout that product.h describes, and calls the kernel through ctypes."""

import contextlib
import ctypes
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openvino  # noqa: F401  (It loads the libraries that the kernel is linked to.)

MAX_MATRICES = 3
GROUP_MULTIPLE = 16
_TILE_VECTORS = 2


@dataclass(frozen=True)
class CompressedMatrix:
    """Weights that stand for (value - zero point) * scale, with a zero point and a scale for each group of inputs."""

    values: np.ndarray
    """Bytes of shape [outputs, inputs * bits / 8]. Of two 4-bit values, the first is in the low half."""
    bits: int
    signed: bool
    zero_points: np.ndarray
    """The shape is [outputs, groups], as for `scales`."""
    scales: np.ndarray

    @property
    def outputs(self) -> int:
        return len(self.values)

    @property
    def inputs(self) -> int:
        return self.values.shape[1] * 8 // self.bits

    @property
    def group(self) -> int:
        return self.inputs // self.scales.shape[1]


class Matrix(ctypes.Structure):
    _fields_ = (("words", ctypes.c_void_p), *((name, ctypes.c_int32) for name in ("outputs", "bits", "group")))


class Layer(ctypes.Structure):
    _fields_ = (
        ("matrices", Matrix * MAX_MATRICES),
        ("count", ctypes.c_int32),
        ("inputs", ctypes.c_int32),
        ("norm", ctypes.c_void_p),
        ("epsilon", ctypes.c_float),
        ("gated", ctypes.c_int32),
    )


class Step(ctypes.Structure):
    _fields_ = (
        ("layer", ctypes.POINTER(Layer)),
        ("input", ctypes.c_int32),
        ("residual", ctypes.c_int32),
        ("results", ctypes.c_int32 * MAX_MATRICES),
    )


class Chain(ctypes.Structure):
    _fields_ = (
        ("steps", ctypes.POINTER(Step)),
        ("widths", ctypes.POINTER(ctypes.c_int32)),
        *((name, ctypes.c_int32) for name in ("step_count", "value_count", "output_count")),
    )


class Kernel:
    """The compiled library, with the memory of all the layers that were packed for it."""

    def __init__(self, library: Path) -> None:
        self.library = library
        self._calls = ctypes.CDLL(str(library))
        self._calls.tokenpace_multiply.restype = None
        self._lanes: int = self._calls.tokenpace_lanes()
        self._unused = np.empty(0, np.uint32)
        self._kept: list[object] = []

    def reserve(self, matrices: Sequence[CompressedMatrix]) -> None:
        """Allocates one contiguous block for these matrices, in huge pages, which the processor reads faster."""
        words = sum(int(np.prod(self._packed_shape(matrix))) for matrix in matrices)
        memory = mmap.mmap(-1, 4 * words, access=mmap.ACCESS_COPY)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._unused = np.frombuffer(memory, np.uint32)

    def pack(
        self, matrices: Sequence[CompressedMatrix], norm: tuple[np.ndarray, float] | None = None, gated: bool = False
    ) -> Layer:
        """Copies matrices that read one input into the reserved memory. `norm` is the gains and epsilon of RMSNorm."""
        layer = Layer(count=len(matrices), inputs=matrices[0].inputs, gated=gated)
        for place, matrix in enumerate(matrices):
            words = self._allocate(self._packed_shape(matrix))
            _fill(words, matrix)
            layer.matrices[place] = Matrix(words.ctypes.data, matrix.outputs, matrix.bits, matrix.group)
            self._kept.append(words)
        if norm:
            gains = np.array(norm[0], np.float32)
            layer.norm, layer.epsilon = gains.ctypes.data, norm[1]
            self._kept.append(gains)
        self._kept.append(layer)
        return layer

    def chain(self, steps: Sequence[Step], widths: Sequence[int], output_count: int) -> int:
        """Builds a Chain (see operation.cpp) and returns its address, which is valid while this Kernel is alive."""
        arrays = (Step * len(steps))(*steps), (ctypes.c_int32 * len(widths))(*widths)
        self._kept.append(chain := Chain(*arrays, len(steps), len(widths), output_count))
        return ctypes.addressof(chain)

    def multiply(self, layer: Layer, rows: np.ndarray, residual: np.ndarray | None = None) -> list[np.ndarray]:
        """Runs a layer outside any graph. The arrays are contiguous and hold fp32."""
        matrices = layer.matrices[: 1 if layer.gated else layer.count]
        results = [np.empty((len(rows), matrix.outputs), np.float32) for matrix in matrices]
        addresses = (ctypes.c_void_p * len(results))(*(result.ctypes.data for result in results))
        added = None if residual is None else residual.ctypes
        self._calls.tokenpace_multiply(ctypes.byref(layer), rows.ctypes, len(rows), added, addresses)
        return results

    def _packed_shape(self, matrix: CompressedMatrix) -> tuple[int, ...]:
        tiles = -(-matrix.outputs // (_TILE_VECTORS * self._lanes))
        return _TILE_VECTORS, tiles, matrix.scales.shape[1], 1 + matrix.group * matrix.bits // 32, self._lanes

    def _allocate(self, shape: tuple[int, ...]) -> np.ndarray:
        words, self._unused = np.split(self._unused, [np.prod(shape)])
        return words.reshape(shape)


def _fill(words: np.ndarray, matrix: CompressedMatrix) -> None:
    vectors, tiles, groups, _, lanes = words.shape

    def tiled(by_output: np.ndarray) -> np.ndarray:
        if missing := tiles * vectors * lanes - matrix.outputs:
            by_output = np.pad(by_output, ((0, missing), (0, 0)))
        return by_output.reshape(tiles, vectors, lanes, groups, -1).transpose(1, 0, 3, 4, 2)

    centred = matrix.zero_points.astype(np.int32) - (0 if matrix.signed else 1 << (matrix.bits - 1))
    words[..., :1, :] = tiled(matrix.scales.astype(np.float32).view(np.uint32) & 0xFFFFFF00 | centred.astype(np.uint8))
    words[..., 1:, :] = tiled(matrix.values.view(np.uint32))
    if matrix.signed:  # Flipping the sign bit adds half the range, which makes a value unsigned.
        words[..., 1:, :] ^= 0x88888888 if matrix.bits == 4 else 0x80808080
