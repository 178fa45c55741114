"""Strided reads and writes from slices and reshapes, with no table of addresses where those suffice."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from trtbuild.builder.graph import Graph, Value
from trtbuild_plugins.ops import Raster
from trtbuild_plugins.ops.regions import Region

# Slicing keeps the gaps between the elements that it has yet to pick. Past this, a gather moves less.
_MOST_WASTE = 16


def read_strided(g: Graph, x: Value, offset: int, sizes: Sequence[int], strides: Sequence[int]) -> Value:
    """out[i0, i1, ...] = flat(x)[offset + i0 * strides[0] + ...], for strides of any sign."""
    if 0 in sizes:
        return g.constant(np.zeros(sizes), x.dtype)
    steps = [abs(stride) if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True)]
    order = sorted((axis for axis in range(len(sizes)) if steps[axis]), key=lambda axis: -steps[axis])
    lowest = offset + sum(min((size - 1) * stride, 0) for size, stride in zip(sizes, strides, strict=True))
    spans = [1 + sum((sizes[a] - 1) * steps[a] for a in order[done:]) for done in range(len(order) + 1)]
    largest = max(math.prod(sizes[a] for a in order[:done]) * span for done, span in enumerate(spans))
    if largest > _MOST_WASTE * max(math.prod(x.shape), math.prod(sizes)):
        return _gather(g, x, offset, sizes, strides)

    rows = g.slice(g.reshape(x, 1, -1), 1, lowest, spans[0])
    for axis, width in zip(order, spans[1:], strict=True):
        rows = _windows(g, rows, sizes[axis], steps[axis], width)
    y = g.reshape(rows, *(sizes[axis] for axis in order))
    if order != sorted(order):
        y = g.transpose(y, *np.argsort(order).tolist())
    y = g.reshape(y, *(size if step else 1 for size, step in zip(sizes, steps, strict=True)))
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        if size > 1 and stride <= 0:  # reverse, or repeat
            y = g.slice(y, axis, size - 1, size, -1) if stride else g.slice(y, axis, 0, size, 0)
    return y


def _windows(g: Graph, rows: Value, count: int, step: int, width: int) -> Value:
    """From each row, `count` windows of `width`, `step` apart, each as a row of its own."""
    blocks = -(-width // step)  # in one window
    total = count + blocks - 1
    rows = g.fit(rows, 1, total * step)
    if blocks > 1:
        # Window i is blocks i, i + 1, ...: lay copies end to end, and read them in lines one block longer.
        copies, kept = sorted((count, blocks))
        repeated = g.slice(g.reshape(rows, 0, 1, -1), 1, 0, copies, 0)
        lines = g.reshape(g.pad_end(g.reshape(repeated, 0, -1), 1, copies * step), 0, copies, total + 1, step)
        rows = g.slice(lines, 2, 0, kept)
        if copies != count:
            rows = g.transpose(rows, 0, 2, 1, 3)
    return g.fit(g.reshape(rows, -1, blocks * step), 1, width)


def _gather(g: Graph, x: Value, offset: int, sizes: Sequence[int], strides: Sequence[int]) -> Value:
    """Addresses are summed from one short vector for each axis."""
    terms = [
        g.constant((stride * np.arange(size)).reshape(-1, *[1] * (len(sizes) - 1 - axis)), "int32")
        for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True))
    ]
    # Starting from a repeat keeps the sum from being folded into one large constant.
    start = g.slice(g.constant([offset], "int32"), 0, 0, sizes[-1], 0)
    return g.op("gather", g.reshape(x, -1), functools.reduce(g.add, terms, start), axis=0)


def _scatter(g: Graph, values: Value, region: Region, length: int) -> Value:
    """[1, length]: `values`, which are in the simplified region's order, at their addresses, and zeros between."""
    low, high = region.target_span()
    if region.is_nested():
        rows, width = g.reshape(values, -1, 1), 1
        for size, _, step in reversed(region.axes):
            width += (size - 1) * step
            rows = g.fit(g.reshape(g.fit(rows, 1, step), -1, size * step), 1, width)
    else:  # the axes interleave, which no slice can express
        table = np.full(high - low + 1, region.elements, np.int32)
        addresses = functools.reduce(
            np.add.outer, (axis.target_step * np.arange(axis.size) for axis in region.axes)
        )
        table[addresses.ravel()] = np.arange(region.elements)
        rows = g.op("gather", g.pad_end(g.reshape(values, 1, -1), 1, 1), g.constant(table), axis=1)
    return g.pad_axis(rows, 1, low, length - 1 - high)


def raster(g: Graph, inputs: Sequence[Value], operator: Raster) -> Value:
    length, dtype = math.prod(operator.shape), inputs[0].dtype
    if not length:
        return g.constant(np.zeros(operator.shape), dtype)
    out, written = None, np.zeros(length, bool)
    for index, region in operator.parts().items():
        region = region.simplified()
        sizes, source_steps, _ = zip(*region.axes, strict=True)
        placed = _scatter(
            g, read_strided(g, inputs[index], region.source_offset, sizes, source_steps), region, length
        )
        if out is not None and (region.written(written).any() or dtype == "bool"):
            ones = g.slice(g.constant([1], "float16"), 0, 0, region.elements, 0)
            out = g.where(g.binary("greater", _scatter(g, ones, region, length), 0), placed, out)
        else:
            out = placed if out is None else g.add(out, placed)
        region.written(written)[...] = True
    return g.reshape(
        g.slice(g.constant([0], dtype), 0, 0, length, 0) if out is None else out, *operator.shape
    )
