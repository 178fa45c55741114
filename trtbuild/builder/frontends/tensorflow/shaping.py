"""Ops that make, measure, reshape, join and pad tensors."""

import functools
import math
from collections.abc import Collection, Sequence

import numpy as np

from trtbuild.builder.frontends.tensorflow.graphdef import NodeDef
from trtbuild.builder.frontends.tensorflow.tracing import CONVERTERS, Size, Tracer, axis_of, converts
from trtbuild.builder.graph import Value
from trtbuild.builder.graph.types import require

_UNCHANGED = (
    "CheckNumerics",
    "EnsureShape",
    "Identity",
    "PlaceholderWithDefault",
    "Snapshot",
    "StopGradient",
)

CONVERTERS.update(
    dict.fromkeys(_UNCHANGED, lambda g, node, x: x),
    Const=lambda g, node: g.constant(node.tensor(g.reserve), name=node.name),
    ExpandDims=lambda g, node, x, axis: g.op("unsqueeze", x, axis=g.axis(axis, x.rank + 1)),
    IdentityN=lambda g, node, *tensors: tensors,
    Rank=lambda g, node, x: g.constant(x.rank, "int32"),
    Tile=lambda g, node, x, multiples: _tiled(g, x, g.integers(multiples, "multiples", x.rank)),
)


def without_axes(g: Tracer, x: Value, axes: Collection[int]) -> Value:
    return g.reshaped(x, [Size.of(x, axis) for axis in range(x.rank) if axis not in axes]) if axes else x


def readable(g: Tracer, x: Value) -> Value:
    """TensorRT can only cast uint8."""
    return g.cast(x, "float32") if x.dtype == "uint8" else x


@converts("Shape")
def shape(g: Tracer, node: NodeDef, x: Value) -> Value:
    sizes = g.constant(x.shape, "int32") if g.is_known(x) or not x.rank else g.op("shape", readable(g, x))
    return g.cast(sizes, node.dtype("out_type", "int32"))


@converts("Size")
def size(g: Tracer, node: NodeDef, x: Value) -> Value:
    sizes = shape(g, node, x)
    one = g.constant([1], sizes.dtype)
    return g.reshape(functools.reduce(g.mul, (g.slice(sizes, 0, axis, 1) for axis in range(x.rank)), one))


@converts("Range")
def range_(g: Tracer, node: NodeDef, start: Value, limit: Value, delta: Value) -> Value:
    require(start.rank == limit.rank == delta.rank == 0, "start, limit and delta must be scalars")
    first, last, step = (g.literal(x, "a bound")[0] for x in (start, limit, delta))
    require(step and math.isfinite((last - first) / step), "the range has no end")
    count = max(math.ceil((last - first) / step), 0)
    g.reserve(count * 8)
    return g.constant(first + step * np.arange(count), start.dtype)


@converts("Fill")
def fill(g: Tracer, node: NodeDef, dims: Value, value: Value) -> Value:
    sizes = g.integers(dims, "dims")
    if 0 in sizes:
        return g.constant(np.zeros(sizes), value.dtype)
    return _tiled(g, g.reshape(value, *[1] * len(sizes)), sizes)


def _tiled(g: Tracer, x: Value, multiples: Sequence[int]) -> Value:
    for axis, count in enumerate(multiples):
        if count != 1:
            copies = g.slice(g.op("unsqueeze", x, axis=axis), axis, 0, count, step=0)
            sizes = [Size.of(copies, index) for index in range(copies.rank) if index != axis]
            sizes[axis] = sizes[axis].times(count)
            x = g.reshaped(copies, sizes)
    return x


@converts("Reshape")
def reshape(g: Tracer, node: NodeDef, x: Value, shape: Value) -> Value:
    require(shape.dtype.startswith("int"), f"the shape is {shape.dtype}, not integers")
    target = g.sizes(shape, "the shape")
    require(all(size.value for size in target), "the result is empty")
    y = g.reshaped(x, target)
    # Squeeze-excitation drops its pooled axes and puts them back, which would keep transposes from cancelling.
    dropped = g.producer(x)
    pooled = g.producer(dropped.inputs[0]) if dropped and dropped.op == "reshape" and x.rank == 2 else None
    if pooled and pooled.op.startswith("reduce") and y.shape == (x.shape[0], 1, 1, x.shape[1]):
        return pooled.outputs[0] if pooled.outputs[0].shape == y.shape else y
    return y


@converts("Squeeze")
def squeeze(g: Tracer, node: NodeDef, x: Value) -> Value:
    axes = {axis_of(axis, x.rank) for axis in node.integers("squeeze_dims")}
    require(all(x.shape[axis] == 1 for axis in axes), f"cannot drop axes {sorted(axes)} of {list(x.shape)}")
    axes = axes or {axis for axis, size in enumerate(x.shape) if size == 1}
    g.rely_on((x, axis) for axis in sorted(axes))
    return without_axes(g, x, axes)


@converts("Transpose")
def transpose(g: Tracer, node: NodeDef, x: Value, perm: Value) -> Value:
    return g.transpose(x, *(axis_of(axis, x.rank) for axis in g.integers(perm, "perm")))


@converts("ConcatV2")
def concat(g: Tracer, node: NodeDef, first: Value, second: Value, *others: Value) -> Value:
    operands = [first, second, *others]
    parts, axis = operands[:-1], operands[-1]
    return g.concat([x for x in parts if 0 not in x.shape] or [first], g.axis(axis, first.rank))


@converts("Pack")
def pack(g: Tracer, node: NodeDef, first: Value, *others: Value) -> Value:
    axis = axis_of(node.integer("axis"), first.rank + 1)
    return g.concat([g.op("unsqueeze", x, axis=axis) for x in (first, *others)], axis)


@converts("Pad", "PadV2")
def pad(g: Tracer, node: NodeDef, x: Value, paddings: Value, value: Value | None = None) -> Value:
    pads = g.integers(paddings, "paddings", 2 * x.rank)
    require(value is None or value.rank == 0, "the padding value must be a scalar")
    filler = 0 if value is None else g.literal(value, "the padding value")[0]
    return g.op("pad", x, before=pads[::2], after=pads[1::2], value=filler)


@converts("MirrorPad")
def mirror_pad(g: Tracer, node: NodeDef, x: Value, paddings: Value) -> Value:
    pads = g.integers(paddings, "paddings", 2 * x.rank)
    repeats_edge = int(node.choice("mode", "REFLECT", "SYMMETRIC") == "SYMMETRIC")
    for axis, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        if before or after:
            require(max(before, after) < x.shape[axis] + repeats_edge, "the padding is wider than the input")
            places = g.op("positions", g.pad_axis(x, axis, before, after), axis=axis)
            places = g.sub(g.cast(places, "int32"), before)
            places = g.op("maximum", places, g.sub(-repeats_edge, places))
            far_edge = g.add(g.mul(g.slice(g.op("shape", x), 0, axis, 1), 2), repeats_edge - 2)
            x = g.op("gather", x, g.op("minimum", places, g.sub(far_edge, places)), axis=axis)
    return x


@converts("DepthToSpace", "SpaceToDepth")
def trade_depth_and_space(g: Tracer, node: NodeDef, x: Value) -> Value:
    """One side at a time, beside the channels, so that each reshape has only one size to infer."""
    block, channels_first = node.integer("block_size"), node.data_format == "NCHW"
    require(x.rank == 4 and block >= 1, "needs an input with 4 axes, and a block_size of at least 1")
    x = g.transpose(x, 0, 2, 3, 1) if channels_first else x
    channels = x.shape[3]
    if node.op == "DepthToSpace":
        require(channels % block**2 == 0, f"{block}x{block} blocks do not divide {channels} channels")
        x = g.reshape(g.transpose(x, 0, 2, 1, 3), 0, 0, -1, channels // block)
        x = g.reshape(g.transpose(x, 0, 2, 1, 3), 0, 0, -1, channels // block**2)
    else:
        x = g.transpose(g.reshape(x, 0, 0, -1, channels * block), 0, 2, 1, 3)
        x = g.transpose(g.reshape(x, 0, 0, -1, channels * block**2), 0, 2, 1, 3)
    return g.transpose(x, 0, 3, 1, 2) if channels_first else x
