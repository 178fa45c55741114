"""Keep FP32's digits in convolutions that a GPU runs as TF32, which rounds each operand to 10 bits.

Each operand becomes a part that TF32 holds exactly and a remainder, whose own rounding is then negligible.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from trtbuild.builder.frontends.onnx.nodes import constants
from trtbuild.builder.graph import Shape
from trtbuild.runtime.onnx.writer import Writer, take_over

_TF32_BITS = ~0x1FFF
_LARGEST_HALF = np.finfo(np.float16).max
# Of the largest map's area: the three largest sizes, a ResNet's strides 2 to 8. Two are too few for DETR.
_LEAST_AREA = 1 / 32


def split_early_convolutions(model: ir.Model, shapes: Mapping[str, Shape]) -> int:
    """In place. Returns how many there were. Each costs three times as much, and later ones add little error."""
    fixed, write, count = constants(model.graph), Writer(model, "tf32"), 0
    areas = {
        node: math.prod(shapes.get(str(node.outputs[0].name), ())[2:])
        for node in model.graph
        if node.op_type == "Conv"
    }
    for node, area in areas.items():
        x, w, *bias = node.inputs
        weights = fixed.get(str(w and w.name))
        if area < _LEAST_AREA * max(areas.values()) or weights is None or weights.dtype != ir.DataType.FLOAT:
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
