"""The shapes inside a model, for given input shapes."""

from collections.abc import Mapping
from typing import NamedTuple

import onnx

from trtbuild.errors import InputError
from trtbuild.graph import Shape
from trtbuild.reference.onnx.nodes import all_graphs


class Inferred(NamedTuple):
    codes: dict[str, int]
    """ONNX's element types."""
    shapes: dict[str, Shape]
    """Only those that ONNX's shape inference works out in full."""


def with_input_shapes(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> onnx.ModelProto:
    """A copy, with -1 as an open axis. The exporter's other shapes go: they often hold for one size only."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for graph in all_graphs(copy.graph):
        graph.ClearField("value_info")
    for y in copy.graph.output:
        y.type.tensor_type.ClearField("shape")
    for x in copy.graph.input:
        shape = x.type.tensor_type.shape
        shape.Clear()
        shape.SetInParent()
        for side in shapes[x.name]:
            shape.dim.add(dim_value=None if side == -1 else side)
    return copy


def infer(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> Inferred:
    try:
        graph = onnx.shape_inference.infer_shapes(
            with_input_shapes(model, shapes), check_type=True, strict_mode=True, data_prop=True
        ).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        # The lines after the first only follow from it.
        raise does_not_hold(shapes, str(error).partition("\n")[0][:600]) from None
    found = Inferred({}, {})
    for weight in graph.initializer:
        found.codes[weight.name], found.shapes[weight.name] = weight.data_type, tuple(weight.dims)
    for x in (*graph.input, *graph.value_info, *graph.output):
        tensor = x.type.tensor_type
        found.codes[x.name] = tensor.elem_type
        if tensor.HasField("shape") and all(side.HasField("dim_value") for side in tensor.shape.dim):
            found.shapes[x.name] = tuple(side.dim_value for side in tensor.shape.dim)
    if empty := [name for name, shape in found.shapes.items() if min(shape, default=0) < 0]:
        raise does_not_hold(shapes, f"{empty[0]!r} would have the shape {list(found.shapes[empty[0]])}")
    return found


def does_not_hold(shapes: Mapping[str, Shape], reason: str) -> InputError:
    shown = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    return InputError(
        f"The ONNX model does not hold for {shown}. Check size, shapes and max_batch, and that it was "
        f"exported with these axes dynamic. The cause: {reason}"
    )
