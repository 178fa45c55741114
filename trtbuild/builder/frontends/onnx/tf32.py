"""Keep FP32's digits in convolutions that a GPU runs as TF32, which rounds each operand to 10 bits.

Each operand becomes a part that TF32 holds exactly and a remainder, whose own rounding is then negligible.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from trtbuild.builder.frontends.onnx.nodes import constants, names
from trtbuild.builder.graph import Shape
from trtbuild.runtime.onnx.writer import Writer, take_over

_TF32_BITS = ~0x1FFF
_LARGEST_HALF = np.finfo(np.float16).max
# Of the largest map's area: the three largest sizes, a ResNet's strides 2 to 8. Two are too few for DETR.
_LEAST_AREA = 1 / 32


def early_convolutions(graph: ir.Graph, shapes: Mapping[str, Shape]) -> set[str]:
    """The results of those on the largest maps. Later ones add little error."""
    results = names(node.outputs[0] for node in graph if node.op_type == "Conv")
    areas = {name: math.prod(shapes.get(name, ())[2:]) for name in results}
    return {name for name, area in areas.items() if area >= _LEAST_AREA * max(areas.values())}


def split_convolutions(model: ir.Model, results: Collection[str]) -> int:
    """In place. Returns how many there were. Each costs three times as much."""
    fixed, write, count = constants(model.graph), Writer(model, "tf32"), 0
    for node in [node for node in model.graph if node.op_type == "Conv" and node.outputs[0].name in results]:
        x, w, *bias = node.inputs
        weights = fixed.get(str(w and w.name))
        if weights is None or weights.dtype != ir.DataType.FLOAT:
            continue
        write.before, settings = node, dict(node.attributes)
        # FP16 has TF32's 10 bits. The bounds undo an overflow, and keep the two casts from cancelling.
        half = write("Cast", x, to=ir.DataType.FLOAT16)
        x_high = write.as_float(write("Max", write("Min", half, _LARGEST_HALF), -_LARGEST_HALF))
        w_high = (weights.numpy().view(np.int32) & _TF32_BITS).view(np.float32)
        # No two share an input or their weights, so TensorRT cannot sum them back into one.
        remainders = write(
            "Add",
            write("Conv", write("Sub", x, x_high), w, **settings),
            write("Conv", x, weights.numpy() - w_high, **settings),
        )
        exact = write("Conv", x_high, w_high, *filter(None, bias), **settings)
        take_over(node.outputs[0], write("Add", exact, remainders))
        count += 1
    return count
