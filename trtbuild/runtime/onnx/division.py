"""The lowest integer divided by -1 traps the CPU, so one request could end a server that runs ONNX Runtime."""

import onnx
import onnx_ir as ir

from trtbuild.runtime.onnx.shapes import forget_inner_shapes
from trtbuild.runtime.onnx.writer import Writer

_DIVISIONS = ("Div", "Mod")
_TRAPPING = (ir.DataType.INT32, ir.DataType.INT64)


def with_safe_division(model: ir.Model) -> ir.Model:
    """The same function, in which no integer is divided by -1."""
    if not any(node.op_type in _DIVISIONS for node in model.graph.all_nodes()):
        return model
    typed = ir.from_proto(onnx.shape_inference.infer_shapes(ir.to_proto(model)))
    write = Writer(typed, "division")
    for node in [node for node in typed.graph.all_nodes() if node.op_type in _DIVISIONS]:
        dividend, divisor = node.inputs
        if divisor and divisor.dtype in _TRAPPING:
            write.before = node
            one = write("Cast", 1.0, to=divisor.dtype)
            flips = write("Cast", write("Equal", divisor, write("Neg", one)), to=divisor.dtype)
            sign = write("Sub", write("Sub", one, flips), flips)  # -1 where the divisor is -1, else 1
            if node.op_type == "Div":
                node.replace_input_with(0, write("Mul", dividend, sign))
            node.replace_input_with(1, write("Mul", divisor, sign))
    forget_inner_shapes(typed)
    return typed
