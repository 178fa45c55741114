"""TensorFlow's four convolutions, which become NCHW `conv` and `deconv`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from trtbuild.builder.graph import Graph, Node, Op, Value
from trtbuild.builder.graph.types import Shape, Type, float_dtype, require
from trtbuild.builder.graph.window import Pads, Window
from trtbuild.builder.ops import rows
from trtbuild.builder.ops.windows import check_filter

ONES = (1, 1, 1, 1)
Padding = Literal["SAME", "VALID", "EXPLICIT"]
DataFormat = Literal["NHWC", "NCHW"]
_LARGEST_SPREAD = 1 << 24  # elements


def spatial(name: str, values: Sequence[int], data_format: str = "NHWC") -> Shape:
    require(len(values) == 4, f"{name} needs 4 values")
    batch, channel, *sides = (values[data_format.index(letter)] for letter in "NCHW")
    require(batch == channel == 1, f"{name} must be 1 on the batch and channel axes")
    return tuple(sides)


def window_of(filter_shape: Shape, attrs: Mapping[str, Any], *, scatters: bool = False) -> Window:
    require(
        len(filter_shape) == 4 and min(filter_shape) >= 1,
        f"the filter has shape {list(filter_shape)}, not 4 axes",
    )
    data_format, explicit = attrs.get("data_format", "NHWC"), attrs.get("explicit_paddings", ())
    strides, dilations = (
        spatial(name, attrs.get(name, ONES), data_format) for name in ("strides", "dilations")
    )
    require(min(*strides, *dilations) >= 1, "strides and dilations must be at least 1")
    require(
        len(explicit) == 8 * (attrs["padding"] == "EXPLICIT"),
        "explicit_paddings needs 8 values, and padding EXPLICIT",
    )
    pads: Pads = "same" if attrs["padding"] == "SAME" else (0, 0, 0, 0)
    if explicit:
        pairs = {letter: explicit[2 * index : 2 * index + 2] for index, letter in enumerate(data_format)}
        require(not any([*pairs["N"], *pairs["C"]]), "the batch and channel axes cannot be padded")
        require(min(explicit) >= 0, "explicit_paddings cannot be negative")
        pads = (pairs["H"][0], pairs["W"][0], pairs["H"][1], pairs["W"][1])
    return Window(filter_shape[:2], strides, pads, dilations, data_format, scatters)


def adjoint_shape(window: Window, data: Shape, channels: int, input_sizes: Sequence[int] | None) -> Shape:
    """The NCHW result of a BackpropInput op. `channels` applies if `input_sizes` does not say."""
    batch, _, *size = window.to_nchw(data)
    if input_sizes is None and window.pads == "same":
        return (batch, channels, *(n * stride for n, stride in zip(size, window.strides, strict=True)))
    if input_sizes is None:
        pads = window.pads_for(size)
        input_sizes = [
            (size[i] - 1) * window.strides[i] + window.spans[i] - pads[i] - pads[2 + i] for i in range(2)
        ]
    require(len(input_sizes) in (2, 4), "input_sizes needs 4 values, or a height and a width")
    shape = (batch, channels, *input_sizes) if len(input_sizes) == 2 else window.to_nchw(input_sizes)
    require(
        shape[0] in (batch, -1),
        f"input_sizes has the batch {shape[0]}, and the data {batch}; -1 follows the data",
    )
    require(min(shape[1:]) >= 1, "input_sizes must be positive")
    forward = window.output_size(shape[2:])
    require(
        forward == tuple(size),
        f"the forward op maps input_sizes to {list(forward)}, not the data's {size}",
    )
    return (batch, *shape[1:])


def _filter_count(op: str, filter: Type, channels: int) -> int:
    """The forward op's output channels, given its input's."""
    _, _, taken, last = filter.shape
    if op.startswith("Depthwise"):
        require(channels == taken, f"the filter has {taken} channels, and the input {channels}")
        return taken * last
    require(
        channels and channels % taken == 0,
        f"the filter's {taken} channels do not divide the input's {channels}",
    )
    require(last % (channels // taken) == 0, f"{channels // taken} groups do not divide {last} filters")
    return last


def _records(op: str) -> tuple[Op, ...]:
    def forward(
        x: Type,
        filter: Type,
        *,
        padding: Padding,
        strides: Sequence[int] = ONES,
        dilations: Sequence[int] = ONES,
        data_format: DataFormat = "NHWC",
        explicit_paddings: Sequence[int] = (),
    ) -> list[Type]:
        window = window_of(filter.shape, locals())
        batch, channels, *size = window.to_nchw(x.shape)
        shape = (batch, _filter_count(op, filter, channels), *window.output_size(size))
        return [Type(window.from_nchw(shape), float_dtype(x, filter))]

    def adjoint(
        x: Type,
        filter: Type,
        *,
        padding: Padding,
        input_sizes: Sequence[int] | None = None,
        strides: Sequence[int] = ONES,
        dilations: Sequence[int] = ONES,
        data_format: DataFormat = "NHWC",
        explicit_paddings: Sequence[int] = (),
    ) -> list[Type]:
        window = window_of(filter.shape, locals())
        shape = adjoint_shape(window, x.shape, filter.shape[2], input_sizes)
        expected, given = _filter_count(op, filter, shape[1]), window.to_nchw(x.shape)[1]
        require(given == expected, f"the data has {given} channels, and the filter makes {expected}")
        return [Type(window.from_nchw(shape), float_dtype(x, filter))]

    return tuple(
        Op(name, rule, None, rows.shared_filter, expand=_expand, window=_window, check=check_filter)
        for name, rule in ((op, forward), (f"{op}BackpropInput", adjoint))
    )


def _window(node: Node) -> Window:
    return window_of(node.inputs[1].shape, node.attrs, scatters=node.op.endswith("BackpropInput"))


def _expand(g: Graph, node: Node, inputs: list[Value]) -> list[Value]:
    (x, filter), window = inputs, _window(node)
    weight = _as_oihw(g, filter, depthwise=node.op.startswith("Depthwise"))
    channels_last = window.data_format == "NHWC"
    x = g.transpose(x, 0, 3, 1, 2) if channels_last else x
    if window.scatters:
        y = _adjoint(g, x, weight, window, window.to_nchw(node.outputs[0].profile.opt))
    else:
        follows_size = any(
            n == -1 and stride > 1 for n, stride in zip(x.shape[2:], window.strides, strict=True)
        )
        pads = window.pads if follows_size else window.pads_for(x.profile.opt[2:])
        geometry = {"strides": window.strides, "pads": pads, "dilations": window.dilations}
        y = g.op("conv", x, weight, **geometry, groups=x.shape[1] // weight.shape[1])
    return [g.transpose(y, 0, 2, 3, 1) if channels_last else y]


def _as_oihw(g: Graph, filter: Value, *, depthwise: bool) -> Value:
    shape = (*filter.shape[:2], 1, -1) if depthwise else filter.shape
    if filter.data is None:
        return g.transpose(g.reshape(filter, *shape) if depthwise else filter, 3, 2, 0, 1)
    return g.constant(filter.data.reshape(shape).transpose(3, 2, 0, 1), name=f"{filter.name} as OIHW")


def _spread(g: Graph, weight: Value, window: Window) -> Value:
    """TensorRT refuses a deconvolution with both stride and dilation, so the kernel is spread with zeros."""
    if window.spans == tuple(window.kernel):
        return weight
    shape, (down, across) = (*weight.shape[:2], *window.spans), window.dilations
    require(
        math.prod(shape) <= max(_LARGEST_SPREAD, 64 * math.prod(weight.shape)),
        f"{g.scope}: dilations of {down}x{across} make the filter too large",
    )
    if weight.data is not None:
        spread = np.zeros(shape, weight.dtype)
        spread[:, :, ::down, ::across] = weight.data
        return g.constant(spread)
    taps = g.reshape(weight, *weight.shape[:3], 1, -1, 1)
    taps = g.reshape(
        g.pad_end(g.pad_end(taps, 3, down - 1), 5, across - 1), 0, 0, window.kernel[0] * down, -1
    )
    return g.fit(g.fit(taps, 2, shape[2]), 3, shape[3])


def _adjoint(g: Graph, x: Value, weight: Value, window: Window, result: tuple[int, ...]) -> Value:
    """Scatter in full, drop the leading padding, and crop or extend the end to the asked size."""
    spread = _spread(g, weight, window)
    before = window.pads_for(result[2:])[:2]
    full = [(x.profile.opt[2 + i] - 1) * window.strides[i] + window.spans[i] for i in range(2)]
    after = [full[i] - before[i] - result[2 + i] for i in range(2)]
    settings = {"strides": window.strides, "groups": result[1] // weight.shape[1]}
    if min(after) >= 0 and all(max(before[i], after[i]) < window.spans[i] for i in range(2)):
        return g.op("deconv", x, spread, pads=(*before, *after), **settings)
    y = g.op("deconv", x, spread, **settings)
    y = g.pad_end(g.pad_end(y, 2, -after[0]), 3, -after[1])
    return g.op(
        "crop", y, before=(0, 0, *before), after=(0, 0, *(max(n, 0) for n in after)), steps=(1, 1, 1, 1)
    )


RECORDS = (*_records("Conv2D"), *_records("DepthwiseConv2dNative"))
CONVOLUTIONS = tuple(op.name for op in RECORDS)
