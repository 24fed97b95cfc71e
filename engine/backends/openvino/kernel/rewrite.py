"""Replaces a graph's quantised MatMuls with the kernel's operation, in memory. The stored model does not change."""

import ctypes
import mmap
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.utils.node_factory import NodeFactory

from tokenpace.engine.backends.openvino.exports import EXACT_CONFIG
from tokenpace.engine.backends.openvino.kernel import build, patterns
from tokenpace.engine.backends.openvino.kernel.packing import MAX_MATRICES, CompressedMatrix, Kernel, Layer, Step

# The relative error allowed in a product, by the weights' bits. Rounding the input to 8 bits causes about 0.006.
TOLERANCE = {4: 0.02, 8: 0.003}
_CHECKED_ROWS = 5


class KernelMismatch(Exception):
    """The kernel and OpenVINO disagree about a product."""


class _Stage(NamedTuple):
    """A packed layer, with its inputs (the activations, then any residual) and its results in the graph."""

    layer: Layer
    inputs: list[Any]
    results: list[Any]


class KernelGraph:
    """A model whose MatMuls the kernel will run. It owns the weights' memory, so it must outlive the compiled graph."""

    def __init__(self, xml: Path, build_name: str) -> None:
        folder = build.build_folder(build_name)
        if not (record := build.read_record(folder)):
            raise OSError(f"{folder} has been removed or damaged")
        self._kernel, self._bits = Kernel(folder / build.LIBRARY), record.bits
        # The file is mapped here, and not by OpenVINO, so that its pages can be dropped once they have been packed.
        with xml.with_suffix(".bin").open("rb") as file:
            self._file = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        weights = ov.Tensor(np.frombuffer(self._file, np.uint8), shared_memory=True)
        self.model = ov.Core().read_model(xml.read_text(encoding="utf-8"), weights)

    def rewrite(self) -> int:
        """Returns how many MatMuls it replaced. Call it after every other edit that looks for MatMul nodes."""
        return use_kernel(self.model, self._kernel, self._bits, lambda: self._file.madvise(mmap.MADV_DONTNEED))


def use_kernel(
    model: Any, kernel: Kernel, bits: Collection[int], after_packing: Callable[[], None] = lambda: None
) -> int:
    """Replaces the MatMuls whose weights have one of these sizes in bits, and returns how many it replaced."""
    by_input: dict[Any, list[tuple[Any, CompressedMatrix]]] = {}
    for node in model.get_ordered_ops():
        if (matrix := patterns.compressed_matrix(node)) and matrix.bits in bits:
            by_input.setdefault(node.input_value(0), []).append((node, matrix))
    if not (products := [product for readers in by_input.values() for product in readers]):
        return 0
    _check_each_kind(products, kernel.library)
    kernel.reserve([matrix for _, matrix in products])
    factory = NodeFactory()
    factory.add_extension(str(kernel.library))
    # Each layer becomes a node first. The graph then shows which results only the following layers read.
    layers = {}
    for readers in by_input.values():
        for first in range(0, len(readers), MAX_MATRICES):
            stage = _pack_stage(readers[first : first + MAX_MATRICES], kernel)
            layers[_substitute([stage], stage.results, kernel, factory).get_instance_id()] = stage.layer
            after_packing()
    nodes = model.get_ordered_ops()
    reads = Counter(value for node in nodes for value in node.input_values())
    for chain in _chains([node for node in nodes if node.get_instance_id() in layers]):
        stages = [_Stage(layers[node.get_instance_id()], node.input_values(), node.outputs()) for node in chain]
        own_reads = Counter(value for stage in stages for value in stage.inputs)
        outputs = [value for stage in stages for value in stage.results if reads[value] > own_reads[value]]
        _substitute(stages, outputs, kernel, factory)
    model.validate_nodes_and_infer_types()
    return len(products)


def _pack_stage(products: list[tuple[Any, CompressedMatrix]], kernel: Kernel) -> _Stage:
    """Packs products that share their input, together with the norm before them and the gate or residual after."""
    source = products[0][0].input_value(0)
    norm = patterns.rms_norm(source)
    inputs, last_nodes, gated = [norm.input if norm else source], [node for node, _ in products], False
    if len(products) == 1 and (found := patterns.residual_sum(last_nodes[0])):
        last_nodes, inputs = [found[0]], [*inputs, found[1]]
    elif len(products) == 2:
        for gate, up in (products, products[::-1]):
            if node := patterns.silu_gate(gate[0], up[0]):
                products, last_nodes, gated = [gate, up], [node], True
    for port in source.get_target_inputs() if norm else ():
        if port.get_node().get_type_name() == "ShapeOf":  # Otherwise the norm would be computed just for its shape.
            port.replace_source_output(inputs[0])
    layer = kernel.pack([matrix for _, matrix in products], (norm.gains, norm.epsilon) if norm else None, gated)
    return _Stage(layer, inputs, [node.output(0) for node in last_nodes])


def _chains(nodes: list[Any]) -> list[list[Any]]:
    """Splits nodes into chains, in which each node reads the previous one's result and adds no outside input."""
    chains: list[list[Any]] = []
    for node in nodes:
        last = chains[-1] if chains else []
        known = {value for member in last for value in (*member.input_values(), *member.outputs())}
        if last and node.input_value(0) in last[-1].outputs() and known.issuperset(node.input_values()):
            last.append(node)
        else:
            chains.append([node])
    return chains


def _substitute(stages: list[_Stage], outputs: list[Any], kernel: Kernel, factory: Any) -> Any:
    """Replaces these stages with one node. `outputs` are the stages' results that the rest of the graph reads."""
    inner = [value for stage in stages for value in stage.results if value not in outputs]
    values = [*stages[0].inputs, *outputs, *inner]
    steps = []
    for stage in stages:
        source, residual, *_ = [*map(values.index, stage.inputs), -1]
        steps.append(Step(ctypes.pointer(stage.layer), source, residual, tuple(map(values.index, stage.results))))
    widths = [stages[0].layer.inputs, *(value.get_partial_shape()[-1].get_length() for value in values[1:])]
    node = factory.create("IntegerProducts", stages[0].inputs, {"chain": kernel.chain(steps, widths, len(outputs))})
    for old, new in zip(outputs, node.outputs(), strict=True):
        new.add_names(old.get_names())
        old.replace(new)
    return node


def _check_each_kind(products: list[tuple[Any, CompressedMatrix]], library: Path) -> None:
    """Checks the kernel against OpenVINO's MatMul, on the model's smallest matrix of each storage format."""
    kinds = {}
    for node, matrix in sorted(products, key=lambda product: -product[1].values.size):
        is_grouped = matrix.group < matrix.inputs
        kinds[matrix.bits, matrix.signed, is_grouped, node.get_attributes()["transpose_b"]] = node, matrix
    for node, matrix in kinds.values():
        rows = np.random.default_rng(0).standard_normal((_CHECKED_ROWS, matrix.inputs), np.float32)
        source = ops.parameter(rows.shape, np.float32)
        product = ops.matmul(source, node.input_value(1), False, node.get_attributes()["transpose_b"])
        reference = ov.Core().compile_model(ov.Model([product], [source]).clone(), "CPU", EXACT_CONFIG)
        kernel = Kernel(library)
        kernel.reserve([matrix])
        check_product(kernel.multiply(kernel.pack([matrix]), rows)[0], reference(rows)[0], matrix.bits)


def check_product(result: np.ndarray, expected: np.ndarray, bits: int) -> None:
    if not np.linalg.norm(result - expected) <= TOLERANCE[bits] * np.linalg.norm(expected):
        raise KernelMismatch(f"its product with int{bits} weights differs from OpenVINO's")
