"""Each plugin op as plain layers, for runtimes that have no plugins."""

import functools
import itertools
import math

import numpy as np

from trtbuild.builder.graph import Graph, GraphError, Value
from trtbuild.builder.graph.window import Window
from trtbuild.builder.ops.plugins.strided import raster, read_strided
from trtbuild_plugins import ops


def decomposed(g: Graph, operator: ops.Operator, inputs: list[Value]) -> list[Value]:
    match operator:
        case ops.TensorAsStrided():
            return [read_strided(g, inputs[0], operator.storage_offset, operator.sizes, operator.strides)]
        case ops.Raster():
            return [raster(g, inputs, operator)]
        case ops.PoolingModuleNoProj():
            return _running_mean(g, *inputs)
        case ops.Dilation2D():
            return [_dilation(g, inputs[0], inputs[1], operator)]
        case ops.SimpleUpsample():
            x, bias = inputs
            return [g.reshape(g.add(g.op("unsqueeze", x, axis=1), bias), -1, bias.shape[1])]
        case ops.Stack():
            axis = operator.position(inputs[0].rank)
            return [g.concat([g.op("unsqueeze", x, axis=axis) for x in inputs], axis)]
    raise NotImplementedError(f"{operator} has no decomposition")


def _running_mean(g: Graph, x: Value, count: Value, mean: Value) -> list[Value]:
    wide, earlier = g.cast(x, "float32"), g.mul(count, mean)
    seen = g.add(g.add(g.reshape(g.op("positions", x, axis=0), -1, 1), 1), count)
    y = g.binary("div", g.add(g.op("cumsum", wide, axis=0), earlier), seen)
    new_count = g.op("reduce_max", seen, axis=0)
    total = g.add(g.op("reduce_sum", wide, axis=0, keep=True), earlier)
    return [g.cast(y, x.dtype), new_count, g.binary("div", total, new_count)]


def _dilation(g: Graph, x: Value, taps: Value, operator: ops.Dilation2D) -> Value:
    """The maximum over one shifted view of the padded image for each tap."""
    kernel, strides, rates = taps.shape[:2], operator.strides, operator.rates
    if not taps.is_static:
        raise GraphError(f"{g.scope} (Dilation2D): without its plugin, the filter needs a fixed shape")
    if operator.same_padding:
        window = Window(kernel, strides, "same", rates)
        pads = list(window.pads_for(x.profile.max[1:3]))
        for i in range(2):
            if x.shape[1 + i] == -1 and strides[i] > 1:
                x = _pad_same_dynamically(g, x, 1 + i, strides[i], window.spans[i] - 1)
                pads[i] = pads[2 + i] = 0
        x = g.op("pad", x, before=(0, *pads[:2], 0), after=(0, *pads[2:], 0), value=-math.inf)
    views = []
    for i, j in itertools.product(*map(range, kernel)):
        before = i * rates[0], j * rates[1]
        after = (kernel[0] - 1 - i) * rates[0], (kernel[1] - 1 - j) * rates[1]
        view = g.op("crop", x, before=(0, *before, 0), after=(0, *after, 0), steps=(1, *strides, 1))
        views.append(g.add(view, g.slice(g.slice(taps, 0, i, 1), 1, j, 1)))
    lowest = g.constant(np.finfo(x.dtype).min, x.dtype)
    return functools.reduce(functools.partial(g.binary, "maximum"), [*views, lowest])


def _pad_same_dynamically(g: Graph, x: Value, axis: int, stride: int, extra: int) -> Value:
    """With a stride, SAME's leading pad follows the size: pad by the most, and gather from the right start."""
    last = g.sub(g.slice(g.op("shape", x), 0, axis, 1), 1)
    remainder = g.sub(last, g.mul(g.binary("div", last, stride), stride))
    leading = g.binary("div", g.binary("maximum", g.sub(extra, remainder), 0), 2)
    wanted = g.cast(g.op("positions", g.pad_end(x, axis, extra), axis=axis), "int32")
    padded = g.pad_axis(x, axis, extra, extra, -math.inf)
    return g.op("gather", padded, g.add(wanted, g.sub(extra, leading)), axis=axis)
