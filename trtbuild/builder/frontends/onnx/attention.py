"""torch exports attention with a guard for NaN after its softmax, on which TensorRT-RTX's fused attention fails."""

import onnx_ir as ir

from trtbuild.builder.frontends.onnx.nodes import attribute, maker
from trtbuild.runtime.onnx.writer import Writer


def move_nan_guards(model: ir.Model) -> int:
    """To after the product with the values, in place. A wholly masked row still gives zeros. Returns how many."""
    write, moved = Writer(model, "guard"), 0
    for product in [node for node in model.graph if node.op_type == "MatMul"]:
        guard = maker(product.inputs[0])
        if (
            not (guard and guard.op_type == "Where")
            or not product.outputs[0].uses()
            or product.outputs[0].is_graph_output()
        ):
            continue
        test, softmax, zero = maker(guard.inputs[0]), maker(guard.inputs[2]), guard.inputs[1]
        if not (test and test.op_type == "IsNaN" and softmax and softmax.op_type == "Softmax" and zero):
            continue
        fill = ir.convenience.get_const_tensor(zero)
        if maker(test.inputs[0]) is not softmax or fill is None or fill.size > 1 or fill.numpy().any():
            continue
        result, later = product.outputs[0], list(product.outputs[0].uses())
        cast = product.inputs[0] and product.inputs[0].producer()
        if not cast or not (cast is guard or cast.op_type == "Cast"):  # it is quantised
            continue
        dtype = attribute(cast, "to", fill.dtype)
        write.before = product
        product.replace_input_with(0, write("Cast", guard.inputs[2], to=dtype))
        write.before = model.graph[list(model.graph).index(product) + 1]
        guarded = write("Where", write("IsNaN", result), write("Cast", zero, to=dtype), result)
        for node, index in later:
            node.replace_input_with(index, guarded)
        moved += 1
    return moved
