"""TensorRT's GridSample can be wrong, even in FP32 (its issue 4813). Gathers read the same pixels."""

from collections.abc import Mapping

import onnx_ir as ir

from trtbuild.builder.frontends.onnx.nodes import attribute
from trtbuild.builder.graph import Shape
from trtbuild.runtime.onnx.writer import Writer, take_over

_LINEAR = ("bilinear", "linear")
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def gather_samples(model: ir.Model, dtypes: Mapping[str, ir.DataType], shapes: Mapping[str, Shape]) -> int:
    """In place, for bilinear and nearest sampling of images, padded with zeros or the border. Returns how many."""
    write, count = Writer(model, "grid_sample"), 0
    for node in [node for node in model.graph if node.op_type == "GridSample"]:
        (x, grid), name = node.inputs, str(node.outputs[0].name)
        mode, padding = attribute(node, "mode", "linear"), attribute(node, "padding_mode", "zeros")
        is_volume = write.opset >= 20 and len(shapes.get(name, "NCHW")) != 4
        if mode not in (*_LINEAR, "nearest") or padding == "reflection" or is_volume:
            continue
        if x and grid and dtypes.get(name) in _FLOATS:
            write.before = node
            aligned = bool(attribute(node, "align_corners", 0))
            sampled = _sampled(write, x, grid, mode in _LINEAR, padding == "zeros", aligned)
            take_over(node.outputs[0], write("Cast", sampled, to=dtypes[name]))
            count += 1
    return count


def _sampled(
    write: Writer, x: ir.Value, grid: ir.Value, linear: bool, zeros: bool, aligned: bool
) -> ir.Value:
    shape = write("Shape", x)
    planes, height, width = (write.part(shape, 0, *span) for span in ((0, 2), (2, 3), (3, 4)))
    points = write("Reshape", write.as_float(grid), [0, 1, -1, 2])
    columns, rows = (
        _taps(write, write("Gather", points, axis, axis=3), side, linear, zeros, aligned)
        for axis, side in enumerate((width, height))
    )
    pixels = write("Reshape", x, [0, 0, -1])
    every_plane = write("Concat", planes, [1], axis=0)
    terms = []
    for row, row_weight in rows:
        for column, column_weight in columns:
            index = write("Add", write("Mul", row, write("Cast", width, to=ir.DataType.INT32)), column)
            values = write("GatherElements", pixels, write("Expand", index, every_plane), axis=2)
            terms.append(write("Mul", write.as_float(values), write("Mul", row_weight, column_weight)))
    result_shape = write("Concat", planes, write.part(write("Shape", grid), 0, 1, 3), axis=0)
    return write("Reshape", write("Sum", *terms), result_shape)


def _taps(
    write: Writer, share: ir.Value, side: ir.Value, linear: bool, zeros: bool, aligned: bool
) -> list[tuple[ir.Value, ir.Value]]:
    """Along one axis, each pixel that is read, and its weight. `share` runs from -1 to 1."""
    length = write.as_float(side)
    last = write("Sub", length, 1.0)

    def inside(position: ir.Value) -> ir.Value:
        return write("Min", write("Max", position, 0.0), last)

    at = write("Mul", write("Add", write("Mul", share, last if aligned else length), last), 0.5)
    # One pixel outside is as good as any further, and keeps an infinite position from giving NaN.
    at = write("Min", write("Max", at, -1.0), length) if zeros else inside(at)
    near = write("Floor" if linear else "Round", at)
    fraction = write("Sub", at, near) if linear else write.constant(0.0)
    taps = [(near, write("Sub", 1.0, fraction))]
    if linear:
        taps.append((write("Add", near, 1.0), fraction))
    placed = [(position, inside(position), weight) for position, weight in taps]
    return [
        (
            write("Cast", pixel, to=ir.DataType.INT32),
            write("Mul", weight, write.as_float(write("Equal", position, pixel))),
        )
        for position, pixel, weight in placed
    ]
