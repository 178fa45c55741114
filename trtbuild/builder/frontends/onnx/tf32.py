"""Keep FP32's digits in products that a GPU runs as TF32, which rounds each operand to 10 bits.

Each operand becomes a part that TF32 holds exactly and a remainder, whose own rounding is then negligible.
"""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.builder.frontends.onnx.nodes import attribute, constants, names
from trtbuild.builder.graph import Shape
from trtbuild.runtime.onnx.writer import Writer, take_over

_TF32_BITS = ~0x1FFF
_LARGEST_HALF = np.finfo(np.float16).max
# Of the largest map's area: the three largest sizes, a ResNet's strides 2 to 8. Two are too few for DETR.
_LEAST_AREA = 1 / 32
# An input of up to 512 has few tokens, so each one's error counts for more. There stride 16 is split too.
_SMALL_MAP, _LEAST_AREA_IF_SMALL = 256 * 256, 1 / 128


def early_convolutions(graph: ir.Graph, shapes: Mapping[str, Shape]) -> set[str]:
    """The results of those on the largest maps. Later ones add little error."""
    results = names(node.outputs[0] for node in graph if node.op_type == "Conv")
    areas = {name: math.prod(shapes.get(name, ())[2:]) for name in results}
    largest = max(areas.values(), default=0)
    share = _LEAST_AREA_IF_SMALL if largest <= _SMALL_MAP else _LEAST_AREA
    return {name for name, area in areas.items() if area >= share * largest}


def attention_scores(graph: ir.Graph) -> set[str]:
    """The matrix products that give each Softmax its scores, and those that give them their queries and keys.

    A Softmax turns its scores' absolute error into a relative one, and a DETR's scores are large. A vision
    transformer has too many tokens to afford this, and is told by the stride of its patches.
    """
    if any(max(attribute(node, "strides", [1])) > 2 for node in graph if node.op_type == "Conv"):
        return set()
    found, depths = (
        set(),
        dict.fromkeys(names(x for node in graph if node.op_type == "Softmax" for x in node.inputs), 2),
    )
    for node in reversed(graph):
        if (
            depth := max((depths.get(y, 0) for y in names(node.outputs)), default=0)
        ) and node.op_type != "Shape":
            if node.op_type == "MatMul":
                found.update(names(node.outputs))
                depth -= 1
            depths |= {x: max(depth, depths.get(x, 0)) for x in names(node.inputs)}
    return found


def split_products(model: ir.Model, results: Collection[str], dtypes: Mapping[str, ir.DataType]) -> int:
    """In place, of the convolutions and matrix products that give `results`. Returns how many. Each costs thrice."""
    fixed, write = constants(model.graph), Writer(model, "tf32")

    def parts(x: Any) -> tuple[Any, Any]:
        if x.name in fixed:
            values = fixed[x.name].numpy()
            exact = (values.view(np.int32) & _TF32_BITS).view(np.float32)
            return exact, values - exact
        # FP16 has TF32's 10 bits. The bounds undo an overflow, and keep the two casts from cancelling.
        half = write("Cast", x, to=ir.DataType.FLOAT16)
        high = write.as_float(write("Max", write("Min", half, _LARGEST_HALF), -_LARGEST_HALF))
        return high, write("Sub", x, high)

    chosen = {name for name in results if dtypes.get(name) == ir.DataType.FLOAT}
    nodes = [x for x in model.graph if x.op_type in ("Conv", "MatMul") and x.outputs[0].name in chosen]
    for node in nodes:
        x, w, *bias = node.inputs
        write.before, product = node, functools.partial(write, node.op_type, **node.attributes)
        (x_high, x_low), (w_high, w_low) = parts(x), parts(w)
        # No two share an operand, so TensorRT cannot sum them back into one.
        remainders = write("Add", product(x_low, w), product(x, w_low))
        take_over(node.outputs[0], write("Add", product(x_high, w_high, *filter(None, bias)), remainders))
    return len(nodes)
