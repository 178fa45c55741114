"""The lowest integer divided by -1 traps the CPU, so one request could end a server that runs ONNX Runtime."""

import itertools
from typing import Any

import onnx
import onnx_ir as ir

from trtbuild.runtime.onnx.shapes import forget_inner_shapes

_DIVISIONS = ("Div", "Mod")
_TRAPPING = (ir.DataType.INT32, ir.DataType.INT64)


def with_safe_division(model: ir.Model) -> ir.Model:
    """The same function, in which no integer is divided by -1."""
    if not any(node.op_type in _DIVISIONS for node in model.graph.all_nodes()):
        return model
    typed, numbers = ir.from_proto(onnx.shape_inference.infer_shapes(ir.to_proto(model))), itertools.count()

    def add(op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        result = ir.Value(name=f"trtbuild division {next(numbers)}")
        node.prepend(ir.node(op, inputs, attributes, outputs=[result], name=result.name))
        return result

    for node in [node for node in typed.graph.all_nodes() if node.op_type in _DIVISIONS]:
        dividend, divisor = node.inputs
        if divisor and divisor.dtype in _TRAPPING:
            one = add("Cast", add("Constant", value=ir.tensor(1.0)), to=divisor.dtype)
            flips = add("Cast", add("Equal", divisor, add("Neg", one)), to=divisor.dtype)
            sign = add("Sub", add("Sub", one, flips), flips)  # -1 where the divisor is -1, else 1
            if node.op_type == "Div":
                node.replace_input_with(0, add("Mul", dividend, sign))
            node.replace_input_with(1, add("Mul", divisor, sign))
    forget_inner_shapes(typed)
    return typed
