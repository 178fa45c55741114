"""The shapes inside a model, for given input shapes."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from trtbuild.core.bundle.tensors import Shape
from trtbuild.core.errors import InputError


def forget_inner_shapes(model: ir.Model) -> None:
    """An exporter's often hold for one size only."""
    for y in (y for node in model.graph.all_nodes() for y in node.outputs if not y.is_graph_output()):
        y.type = y.shape = None
    for y in (y for y in model.graph.outputs if y.producer()):
        y.shape = None


def set_input_shapes(model: ir.Model, shapes: Mapping[str, Shape]) -> ir.Model:
    """-1 is an open axis."""
    for x in model.graph.inputs:
        x.shape = ir.Shape(None if side == -1 else side for side in shapes[str(x.name)])
    return model


class Inferred:
    """What ONNX's inference works out for each tensor, by name: its type, and its shape if that is whole."""

    def __init__(self, model: ir.Model, shapes: Mapping[str, Shape]) -> None:
        sized = ir.to_proto(set_input_shapes(model.clone(), shapes))
        try:
            typed = onnx.shape_inference.infer_shapes(
                sized, check_type=True, strict_mode=True, data_prop=True
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
            # The lines after the first only follow from it.
            raise does_not_hold(shapes, str(error).partition("\n")[0][:600]) from None
        values = ir.convenience.create_value_mapping(ir.from_proto(typed).graph, include_subgraphs=False)
        self.dtypes = {name: x.dtype for name, x in values.items() if x.dtype}
        self.shapes = {
            name: x.shape.numpy() for name, x in values.items() if x.shape is not None and x.shape.is_static()
        }
        if empty := [name for name, shape in self.shapes.items() if min(shape, default=0) < 0]:
            raise does_not_hold(shapes, f"{empty[0]!r} would have the shape {list(self.shapes[empty[0]])}")


def does_not_hold(shapes: Mapping[str, Shape], reason: str) -> InputError:
    shown = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    return InputError(
        f"The ONNX model does not hold for {shown}. Check size, shapes and max_batch, and that it was "
        f"exported with these axes dynamic. The cause: {reason}"
    )
