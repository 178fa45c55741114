"""Convolutions, pooling and resizing."""

import math
from collections.abc import Callable
from typing import Any

from trtbuild.builder.frontends.tensorflow.graphdef import NodeDef
from trtbuild.builder.frontends.tensorflow.shaping import readable
from trtbuild.builder.frontends.tensorflow.tracing import Size, Tracer, converts
from trtbuild.builder.graph import Value
from trtbuild.builder.graph.types import require
from trtbuild.builder.ops.tensorflow import ONES, adjoint_shape, spatial, window_of


def _window_attrs(node: NodeDef) -> dict[str, Any]:
    return {
        "padding": node.choice("padding", "SAME", "VALID", "EXPLICIT"),
        "strides": node.integers("strides"),
        "dilations": node.integers("dilations", ONES),
        "data_format": node.data_format,
        "explicit_paddings": node.integers("explicit_paddings"),
    }


def _in_nchw(g: Tracer, x: Value, data_format: str, apply: Callable[[Value], Value]) -> Value:
    require(x.rank == 4, f"needs an input with 4 axes, not shape {list(x.shape)}")
    if data_format == "NCHW":
        return apply(x)
    return g.transpose(apply(g.transpose(x, 0, 3, 1, 2)), 0, 2, 3, 1)


@converts("Conv2D", "DepthwiseConv2dNative")
def convolution(g: Tracer, node: NodeDef, x: Value, filter: Value) -> Value:
    return g.op(node.op, x, filter, **_window_attrs(node))


@converts("Conv2DBackpropInput", "DepthwiseConv2dNativeBackpropInput")
def adjoint(g: Tracer, node: NodeDef, input_sizes: Value, filter: Value, x: Value) -> Value:
    require(input_sizes.dtype.startswith("int"), f"input_sizes is {input_sizes.dtype}, not integers")
    attrs, sizes = _window_attrs(node), g.sizes(input_sizes, "input_sizes")
    literal = [size.value for size in sizes]
    if len(literal) == 4 and x.shape[:1] == (literal[0],):
        literal[0] = -1  # follows the data's batch
    y = g.op(node.op, x, filter, **attrs, input_sizes=literal)
    axes = [node.data_format.index(letter) for letter in "HW"]
    sides = sizes if len(sizes) == 2 else [sizes[axis] for axis in axes]
    sources = [source for side in sides for source, _ in side.axes if source is not x]
    if sources and sources[0].rank == 4 and sides == [Size.of(sources[0], axis) for axis in axes]:
        # It goes back to another tensor's size. Resizing infers that, and this checks the inference.
        for axis in axes:
            y = g.op("require_size", y, sources[0], axis=axis)
        return y
    window = window_of(filter.shape, attrs)
    if adjoint_shape(window, x.shape, filter.shape[2], None) == window.to_nchw(y.shape):
        return g.op(node.op, x, filter, **attrs)
    if sources:
        g.rely_on(axis for side in sides for axis in side.axes)
    return y


@converts("Dilation2D")
def dilation(g: Tracer, node: NodeDef, x: Value, filter: Value) -> Value:
    geometry = {name: node.integers(name) for name in ("strides", "rates")}
    return g.op("Dilation2D", x, filter, padding=node.choice("padding", "SAME", "VALID"), **geometry)


@converts("AvgPool", "MaxPool")
def pool(g: Tracer, node: NodeDef, x: Value) -> Value:
    kernel = spatial("ksize", node.integers("ksize"), node.data_format)
    require(min(kernel) >= 1, "ksize must be at least 1")
    window = window_of((*kernel, 1, 1), _window_attrs(node))
    op = "max_pool" if node.op == "MaxPool" else "avg_pool"
    geometry = {"kernel": kernel, "strides": window.strides, "pads": window.pads}
    return _in_nchw(g, x, node.data_format, lambda planes: g.op(op, planes, **geometry))


@converts("ResizeBilinear", "ResizeNearestNeighbor")
def resize(g: Tracer, node: NodeDef, x: Value, size: Value) -> Value:
    sides, nearest = g.sizes(size, "size"), node.op == "ResizeNearestNeighbor"
    require(len(sides) == 2 and size.dtype.startswith("int"), "size needs 2 integers")
    corners, centres = node.flag("align_corners"), node.flag("half_pixel_centers")
    require(not (corners and centres), "align_corners and half_pixel_centers exclude each other")
    coordinates = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    settings = {"mode": "nearest" if nearest else "linear", "coordinates": coordinates}

    def apply(planes: Value) -> Value:
        like, factors = _scaled_from(x, sides)
        if like is None:
            return g.op("resize", planes, size=g.integers(size, "size"), **settings)
        if like is not x:
            return g.op("resize", planes, g.transpose(like, 0, 3, 1, 2), factors=factors, **settings)
        if nearest and not corners:
            return g.op("upsample", planes, factors=factors)
        return g.op("resize", planes, factors=factors, **settings)

    return _in_nchw(g, x if nearest else g.cast(readable(g, x), "float32"), "NHWC", apply)


def _scaled_from(x: Value, sides: list[Size]) -> tuple[Value | None, list[int]]:
    """The NHWC tensor whose height and width `sides` are whole multiples of, and those multiples."""
    sources = [side.axes for side in sides]
    like = sources[0][0][0] if sources[0] else x
    follows = like.rank == 4 and sources == [((like, 1),), ((like, 2),)] and all(s.is_product for s in sides)
    if follows or not any(sources):
        factors, rests = zip(*map(divmod, (side.value for side in sides), like.shape[1:3]), strict=True)
        if not any(rests):
            return like, list(factors)
    return None, []


def _blocks(
    g: Tracer, x: Value, block_shape: Value, margins: Value
) -> tuple[list[int], list[int], list[int]]:
    """The block and both margins for every axis after the batch. Reading them ties nothing to their sizes."""
    require(block_shape.dtype.startswith("int") and margins.dtype.startswith("int"), "needs integers")
    block = g.integers(block_shape, "block_shape")
    ends = [size.value for size in g.sizes(margins, "a margin")]
    rest = x.rank - 1 - len(block)
    require(
        block and rest >= 0 and len(ends) == 2 * len(block) and min(block) >= 1 and min(ends) >= 0,
        f"the block {block} and the margins {ends} do not fit shape {list(x.shape)}",
    )
    return block + [1] * rest, ends[::2] + [0] * rest, ends[1::2] + [0] * rest


@converts("SpaceToBatchND")
def space_to_batch(g: Tracer, node: NodeDef, x: Value, block_shape: Value, paddings: Value) -> Value:
    block, before, after = _blocks(g, x, block_shape, paddings)
    g.literal(paddings, "paddings")
    g.rely_on((x, axis) for axis in range(1, x.rank))
    x = g.op("pad", x, before=[0, *before], after=[0, *after])
    require(
        not any(map(int.__mod__, x.shape[1:], block)), f"the block {block} does not divide {list(x.shape)}"
    )
    sides = [n // count for n, count in zip(x.shape[1:], block, strict=True)]
    x = g.reshape(x, 0, *(n for pair in zip(sides, block, strict=True) for n in pair))
    return g.reshape(g.transpose(x, *range(2, x.rank, 2), 0, *range(1, x.rank, 2)), -1, *sides)


@converts("BatchToSpaceND")
def batch_to_space(g: Tracer, node: NodeDef, x: Value, block_shape: Value, crops: Value) -> Value:
    block, before, after = _blocks(g, x, block_shape, crops)
    g.literal(crops, "crops")
    g.rely_on((x, axis) for axis in range(1, x.rank))
    sides, count = x.shape[1:], len(block)
    x = g.reshape(x, *block, -1, *sides)
    x = g.transpose(x, count, *(axis for index in range(count) for axis in (count + 1 + index, index)))
    x = g.reshape(x, 0, *map(math.prod, zip(sides, block, strict=True)))
    return g.op("crop", x, before=[0, *before], after=[0, *after], steps=[1] * x.rank)


def dilated_convolution(
    g: Tracer, node: NodeDef, spread: list[Value], filter: Value, gathered: list[Value]
) -> Value | None:
    """The one convolution that SpaceToBatchND, `node` and BatchToSpaceND amount to, given their operands."""
    attrs, x = _window_attrs(node), spread[0]
    (block, *pads), (same_block, *crops) = _blocks(g, *spread), _blocks(g, *gathered)
    before, after = (
        [0, *(pad - crop for pad, crop in zip(padded, cropped, strict=True))]
        for padded, cropped in zip(pads, crops, strict=True)
    )
    channel = node.data_format.index("C")
    plain = attrs["padding"] == "VALID" and attrs["strides"] == attrs["dilations"] == ONES
    untouched = block[channel - 1] == 1 and not any(ends[channel - 1] for ends in (*pads, *crops))
    if not plain or not untouched or block != same_block or min(before + after) < 0:
        return None
    attrs["dilations"] = (1, *block)
    margins = [n for pair in zip(before, after, strict=True) for n in pair]
    explicit = attrs | {"padding": "EXPLICIT", "explicit_paddings": margins}
    same, window = attrs | {"padding": "SAME"}, window_of(filter.shape, explicit)
    if tuple(window_of(filter.shape, same).pads_for(window.to_nchw(x.shape)[2:])) == window.pads:
        return g.op(node.op, x, filter, **same)
    return g.op(node.op, x, filter, **(explicit if any(margins) else attrs))
