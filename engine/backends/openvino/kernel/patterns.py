"""Finds a graph's quantised MatMuls, and the operations that the kernel can fuse: RMSNorm, SwiGLU and residuals."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenpace.engine.backends.openvino.kernel.packing import GROUP_MULTIPLE, CompressedMatrix

_INTEGER_TYPES = {"u4": (4, False), "i4": (4, True), "u8": (8, False), "i8": (8, True)}  # bits, and whether signed


@dataclass(frozen=True)
class Norm:
    """An RMS normalisation: input / sqrt(mean(input²) + epsilon) * gains."""

    input: Any
    gains: np.ndarray
    epsilon: float


def compressed_matrix(node: Any) -> CompressedMatrix | None:
    """Returns a MatMul's weights if they are (integers - zero points) * scales and suit the kernel, or else None."""
    if node.get_type_name() != "MatMul" or (attributes := node.get_attributes())["transpose_a"]:
        return None
    shape, is_fp32 = node.get_input_partial_shape(1), node.get_output_element_type(0).get_type_name() == "f32"
    if not (is_fp32 and shape.is_static and len(shape) == 2 and node.get_input_partial_shape(0).rank.is_static):
        return None
    if not (scaled := _operands(_before(node.input_value(1), "Convert", "Reshape"), "Multiply")):
        return None
    values, *shift = _operands(scaled[0], "Subtract") or scaled[:1]
    integers, scales, zero_points = (_constant(output) for output in (values, scaled[1], *(shift or [values])))
    if not (integers and scales and zero_points) or not (kind := _INTEGER_TYPES.get(_type_of(integers))):
        return None
    if shift and _type_of(zero_points) != _type_of(integers):
        return None

    # Stored as [outputs, groups, group] or, if the product does not transpose it, as [groups, group, outputs].
    stored, by_output = list(integers.shape), attributes["transpose_b"]
    outputs, group = (stored[0], stored[-1]) if by_output else (stored[-1], stored[-2])
    per_group = [*stored[:-1], 1] if by_output else [*stored[:-2], 1, outputs]
    if len(stored) > 3 or group % GROUP_MULTIPLE or outputs != shape[0 if by_output else 1].get_length():
        return None

    def by_group(array: np.ndarray) -> np.ndarray:
        spread = np.broadcast_to(array, per_group)
        return spread.reshape(outputs, -1) if by_output else spread.reshape(-1, outputs).T

    try:
        zeros, factors = by_group(_array(zero_points) if shift else np.zeros(1, np.int8)), by_group(_array(scales))
    except ValueError:  # The scales or zero points vary within a group.
        return None
    if by_output:
        packed = integers.data.reshape(outputs, -1).view(np.uint8)
    else:
        packed = np.ascontiguousarray(_array(integers).reshape(-1, outputs).T).view(np.uint8)
        packed = packed[:, ::2] & 15 | packed[:, 1::2] << 4 if kind[0] == 4 else packed
    return CompressedMatrix(packed, *kind, zeros, factors)


def rms_norm(output: Any) -> Norm | None:
    """Matches the RMSNorm that produces this output, in the form in which Llama and its relatives export it."""
    gains, normalised = _constant_and_other(output, "Multiply")
    if gains is None or not (factors := _operands(normalised, "Multiply")):
        return None
    source, inverse = factors
    quotient = _operands(inverse, "Divide")
    if not (quotient and _equals(quotient[0], 1) and (root := _operands(quotient[1], "Sqrt"))):
        return None
    epsilon, mean = _constant_and_other(root[0], "Add")
    if epsilon is None or epsilon.size != 1 or not (averaged := _operands(mean, "ReduceMean")):
        return None
    square, width = _operands(averaged[0], "Power"), output.get_partial_shape()[-1]
    is_whole = square and square[0] == source and _equals(square[1], 2) and _equals(averaged[1], -1)
    if not is_whole or width.is_dynamic or gains.shape[-1:] != (width.get_length(),) or gains.size != gains.shape[-1]:
        return None
    return Norm(source, gains.reshape(-1), float(epsilon.item()))


def silu_gate(gate: Any, up: Any) -> Any:
    """Returns the node that computes silu(gate) * up, if nothing else reads those two products."""
    silu = _only_reader(gate, "Swish")
    gated = silu and all(_equals(beta, 1) for beta in silu.input_values()[1:]) and _only_reader(silu, "Multiply")
    other = _only_reader(up, "Multiply")
    same_shape = gate.get_output_partial_shape(0) == up.get_output_partial_shape(0)
    return gated if gated and other and same_shape and gated.output(0) == other.output(0) else None


def residual_sum(product: Any) -> tuple[Any, Any] | None:
    """Returns the node that adds a residual of the same shape to this product, and that residual."""
    if added := _only_reader(product, "Add"):
        for residual in added.input_values():
            if residual != product.output(0) and residual.get_partial_shape() == product.get_output_partial_shape(0):
                return added, residual
    return None


def _only_reader(node: Any, kind: str) -> Any:
    readers = [port.get_node() for port in node.output(0).get_target_inputs()]
    return readers[0] if len(readers) == 1 and readers[0].get_type_name() == kind else None


def _operands(output: Any, kind: str) -> list[Any] | None:
    """Returns the inputs of the node behind this output, if it is of this kind."""
    node = output.get_node()
    return node.input_values() if node.get_type_name() == kind else None


def _before(output: Any, *kinds: str) -> Any:
    while (node := output.get_node()).get_type_name() in kinds:
        output = node.input_value(0)
    return output


def _constant(output: Any) -> Any:
    node = _before(output, "Convert").get_node()
    return node if node.get_type_name() == "Constant" else None


def _constant_and_other(output: Any, kind: str) -> tuple[np.ndarray | None, Any]:
    """Splits the two inputs of a commutative node into the constant one's values and the other."""
    operands = _operands(output, kind) or []
    for first, second in zip(operands, reversed(operands), strict=True):
        if constant := _constant(first):
            return _array(constant), second
    return None, None


def _equals(output: Any, number: int) -> bool:
    return bool(constant := _constant(output)) and _array(constant).reshape(-1).tolist() == [number]


def _type_of(constant: Any) -> str:
    return constant.get_element_type().get_type_name()


def _array(constant: Any) -> np.ndarray:
    """Returns a constant as a NumPy array, unpacking or converting the types that NumPy lacks, such as u4 and bf16."""
    kind, shape = _type_of(constant), list(constant.shape)
    if kind in ("u4", "i4"):
        pairs = constant.data.reshape(-1).view(np.uint8)
        high_halves = np.stack([pairs << 4, pairs], axis=-1).view(np.int8 if kind == "i4" else np.uint8)
        return (high_halves >> 4).reshape(-1)[: int(np.prod(shape))].reshape(shape)
    if kind.startswith(("f", "bf", "nf")) and kind not in ("f16", "f32"):
        return np.reshape(constant.cast_vector(constant.get_element_type().f32), shape)
    return constant.data.reshape(shape)
