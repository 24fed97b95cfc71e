"""Edits an exported graph in memory, before it is compiled."""

from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from tokenpace.engine.backends.openvino import private
from tokenpace.engine.backends.openvino.inputs import TOKEN_INPUTS
from tokenpace.engine.backends.paged import NotPageable

KEPT = "kept_positions"
_NARROW = 1024  # A product with fewer outputs than this runs slowly in OpenVINO.


def input_names(model: Any) -> set[str]:
    return {name for port in model.inputs for name in port.get_names()}


def has_plain_attention(model: Any) -> bool:
    """Says whether the model's state is only a KV cache, so that a prompt can be read in chunks."""
    variables = (variable.get_info().variable_id for variable in model.get_variables())
    return "position_ids" in input_names(model) and all("key_values" in name for name in variables)


def vocabulary_size(model: Any) -> int | None:
    width = model.output("logits").get_partial_shape()[-1]
    return width.get_length() if width.is_static else None


def page_attention(model: Any, windows: list[int | None]) -> None:
    """Rewrites the model for paged attention. If that fails, the model is half changed and must be read again."""
    layers = private.to_paged_attention(model)
    fed = private.PAGED_INPUTS | TOKEN_INPUTS
    known = (port.get_names() & fed or private.is_cache(port.get_any_name()) for port in model.inputs)
    if not all(known) or model.get_sinks() or len(layers) != len(windows):
        raise NotPageable("OpenVINO does not recognise the attention of all its layers")
    for node in layers:  # the transformation drops the mask, and with it most models' windows
        private.set_window(node, windows[private.layer_of(node)])


def project_kept_positions_only(model: Any, axis: int) -> bool:
    """Makes the graph compute logits only for the tokens in the input KEPT. All of them would cost gigabytes."""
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
    """Joins the products for queries, keys and values into one, which OpenVINO runs faster, with the same result."""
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
    """Stacks several weights and the steps that decompress them into one. Returns None unless all are stored alike."""
    first, kind = nodes[0], nodes[0].get_type_name()
    layouts = {(n.get_type_name(), n.get_output_element_type(0), tuple(n.get_output_shape(0))[1:]) for n in nodes}
    if len(layouts) > 1 or [next(iter(node.get_output_shape(0)), None) for node in nodes] != widths:
        return None
    shape = [sum(widths), *list(first.get_output_shape(0))[1:]]
    if kind == "Constant":
        tensor = ov.Tensor(first.get_element_type(), shape)
        parts = [node.data.reshape(-1).view(np.uint8) for node in nodes]
        if sum(map(len, parts)) != tensor.byte_size:  # one ends in half a byte
            return None
        np.concatenate(parts, out=tensor.data.reshape(-1).view(np.uint8))
        return ops.constant(tensor, shared_memory=True)
    if kind in ("Convert", "Reshape") and (inner := _stack(_inputs(nodes, 0), widths)):
        return ops.convert(inner, first.get_element_type()) if kind == "Convert" else ops.reshape(inner, shape, False)
    if kind in ("Subtract", "Multiply") and all(pair := [_stack(_inputs(nodes, port), widths) for port in (0, 1)]):
        return (ops.subtract if kind == "Subtract" else ops.multiply)(*pair)
    return None
