"""Exporters before opset 17 spell LayerNorm out. Its squares overflow FP16, so it becomes one layer, in FP32."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from trtbuild.builder.frontends.onnx.nodes import attribute, constants
from trtbuild.runtime.onnx.writer import Writer, take_over

Constants = Mapping[str, ir.TensorProtocol]


def fuse_layer_norms(model: ir.Model, dtypes: Mapping[str, ir.DataType]) -> int:
    """In place. Returns how many there were."""
    fixed, write, count = constants(model.graph), Writer(model, "layer_norm"), 0
    for node in list(model.graph):
        if not (found := _normalised(node, fixed)):
            continue
        gain = _vector_step(node.outputs[0], "Mul", fixed)
        if not gain or not (dtype := dtypes.get(str(node.outputs[0].name))):
            continue  # only the gain says how long the axis is
        (x, epsilon), (result, scale) = found, gain
        bias = _vector_step(result, "Add", fixed)
        result, shift = bias if bias and bias[1].shape == scale.shape else (result, np.zeros_like(scale))
        write.before = node
        whole = write("LayerNormalization", write.as_float(x), scale, shift, axis=-1, epsilon=epsilon)
        take_over(result, write("Cast", whole, to=dtype))
        count += 1
    return count


def _normalised(division: ir.Node, fixed: Constants) -> tuple[ir.Value, float] | None:
    """x and epsilon, if this is (x - mean) / sqrt(variance + epsilon) along the last axis."""
    if division.op_type != "Div":
        return None
    centred, deviation = division.inputs
    difference, padded = _maker(centred, "Sub"), _maker(_operand(_maker(deviation, "Sqrt")), "Add")
    if not difference or not padded or _averaged(difference.inputs[1], fixed) is not difference.inputs[0]:
        return None
    square = _maker(_averaged(padded.inputs[0], fixed), "Pow", "Mul")
    if not square or square.inputs[0] is not centred:
        return None
    is_square = (
        square.inputs[1] is centred if square.op_type == "Mul" else _scalar(square.inputs[1], fixed) == 2
    )
    x, epsilon = difference.inputs[0], _scalar(padded.inputs[1], fixed)
    return (x, epsilon) if is_square and x and epsilon is not None else None


def _maker(x: ir.Value | None, *ops: str) -> ir.Node | None:
    return node if x and (node := x.producer()) and node.op_type in ops else None


def _operand(node: ir.Node | None) -> ir.Value | None:
    return node.inputs[0] if node else None


def _scalar(x: ir.Value | None, fixed: Constants) -> float | None:
    tensor = fixed.get(str(x and x.name))
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def _averaged(mean: ir.Value | None, fixed: Constants) -> ir.Value | None:
    """What `mean` is the mean of, along the last axis."""
    if not (node := _maker(mean, "ReduceMean")) or not attribute(node, "keepdims", 1):
        return None
    axes = [_scalar(node.inputs[1], fixed)] if node.inputs[1:] else list(attribute(node, "axes", []))
    return node.inputs[0] if axes == [-1] else None


def _vector_step(x: ir.Value, op: str, fixed: Constants) -> tuple[ir.Value, np.ndarray] | None:
    """The result and the constant vector, if all that happens to `x` is `op` with one."""
    readers = x.consumers()
    if len(readers) != 1 or readers[0].op_type != op or x.is_graph_output():
        return None
    vectors = (fixed.get(str(each.name)) for each in readers[0].inputs if each)
    vector = next((each for each in vectors if each is not None and len(each.shape) == 1), None)
    if vector is None or vector.size == 1:
        return None
    return readers[0].outputs[0], vector.numpy().astype(np.float32)
