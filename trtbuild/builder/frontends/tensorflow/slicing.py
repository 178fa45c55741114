"""Ops that take parts of a tensor."""

from collections.abc import Sequence

import numpy as np

from trtbuild.builder.frontends.tensorflow.graphdef import NodeDef
from trtbuild.builder.frontends.tensorflow.shaping import without_axes
from trtbuild.builder.frontends.tensorflow.tracing import Tracer, axis_of, converts
from trtbuild.builder.graph import Value
from trtbuild.builder.graph.types import require

_MOST_PARTS = 4096
_ENDLESS = 2**31 - 1


def _sliced(g: Tracer, x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    """Python's `start:stop:step`, counted from the ends that it names, so that it follows a resize."""
    require(step, "a stride is 0")
    taken = range(x.shape[axis])[start:stop:step]
    if not taken:
        require(g.is_known(x), f"nothing is left of axis {axis} of {list(x.shape)}")
        return g.constant(np.zeros((*x.shape[:axis], 0, *x.shape[axis + 1 :])), x.dtype)
    start, stop = start or 0, None if stop is None or stop >= _ENDLESS else stop
    step = step if len(taken) > 1 else max(min(step, _ENDLESS), -1)
    if step > 0 and start >= 0 and (stop is None or stop < 0):
        if (start, stop, step) == (0, None, 1):
            return x
        before, after, steps = [0] * x.rank, [0] * x.rank, [1] * x.rank
        before[axis], after[axis], steps[axis] = start, -(stop or 0), step
        return g.op("crop", x, before=before, after=after, steps=steps)
    if step < 0 or start < 0 or (stop or 0) > x.shape[axis]:
        g.rely_on([(x, axis)])
    return g.slice(x, axis, taken.start, len(taken), step)


@converts("StridedSlice")
def strided_slice(g: Tracer, node: NodeDef, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    starts = g.integers(begin, "begin")
    stops, steps = g.integers(end, "end", len(starts)), g.integers(strides, "strides", len(starts))
    open_start, open_stop, ellipsis, new, shrunk = (
        {entry for entry in range(len(starts)) if node.integer(f"{name}_mask") >> entry & 1}
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    skipped = x.rank - (len(starts) - len(ellipsis | new))
    require(skipped >= 0 and len(ellipsis) <= 1, f"its indices do not fit shape {list(x.shape)}")
    axis = 0
    for entry, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        if entry in ellipsis:
            axis += skipped
        elif entry in new:
            x, axis = g.op("unsqueeze", x, axis=axis), axis + 1
        elif entry in shrunk:
            require(-x.shape[axis] <= start < x.shape[axis], f"index {start} is outside {list(x.shape)}")
            part = _sliced(g, x, axis, start, start + 1 or None)
            x = without_axes(g, part, [axis])
        else:
            bounds = None if entry in open_start else start, None if entry in open_stop else stop
            x, axis = _sliced(g, x, axis, *bounds, step), axis + 1
    return x


@converts("Slice")
def slice_(g: Tracer, node: NodeDef, x: Value, begin: Value, size: Value) -> Value:
    starts, sizes = g.integers(begin, "begin", x.rank), g.integers(size, "size", x.rank)
    for axis, (start, count) in enumerate(zip(starts, sizes, strict=True)):
        require(
            start >= 0 and count >= -1 and start + count <= x.shape[axis],
            f"{count} entries from {start} are outside axis {axis} of {list(x.shape)}",
        )
        x = _sliced(g, x, axis, start, None if count == -1 else start + count)
    return x


def _parts(g: Tracer, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    require(sum(sizes) == x.shape[axis], f"its parts do not add up to axis {axis} of {list(x.shape)}")
    g.rely_on([(x, axis)])
    ends = np.cumsum(sizes).tolist()
    return [g.slice(x, axis, end - size, size) for end, size in zip(ends, sizes, strict=True)]


def _equal_parts(g: Tracer, x: Value, axis: int, count: int) -> list[Value]:
    require(1 <= count <= _MOST_PARTS, f"it makes {count} parts, not 1 to {_MOST_PARTS}")
    return _parts(g, x, axis, [x.shape[axis] // count] * count)


@converts("Split")
def split(g: Tracer, node: NodeDef, axis: Value, x: Value) -> list[Value]:
    return _equal_parts(g, x, g.axis(axis, x.rank), node.integer("num_split"))


@converts("SplitV")
def split_by_sizes(g: Tracer, node: NodeDef, x: Value, size_splits: Value, split_dim: Value) -> list[Value]:
    sizes, axis = g.integers(size_splits, "size_splits"), g.axis(split_dim, x.rank)
    rest = x.shape[axis] - sum(sizes) - 1
    return _parts(g, x, axis, [rest if size == -1 else size for size in sizes])


@converts("Unpack")
def unpack(g: Tracer, node: NodeDef, x: Value) -> list[Value]:
    axis = axis_of(node.integer("axis"), x.rank)
    return [without_axes(g, part, [axis]) for part in _equal_parts(g, x, axis, x.shape[axis])]


@converts("GatherV2")
def gather(g: Tracer, node: NodeDef, x: Value, indices: Value, along: Value) -> Value:
    require(not node.integer("batch_dims"), "batch_dims is not supported")
    axis = g.axis(along, x.rank)
    if indices.data is None and g.is_known(indices):
        inside = all(0 <= size.value < x.shape[axis] for size in g.sizes(indices))
        require(inside, f"an index is out of range for {x.shape[axis]} entries")
    return g.op("gather", x, indices, axis=axis)
