"""Ops on NCHW feature maps: convolution, BatchNorm, pooling and upsampling."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trtbuild.builder.compiler.network import Network, Tensor
from trtbuild.builder.graph import Graph, Node, Op, Trait, Value
from trtbuild.builder.graph.op import always
from trtbuild.builder.graph.types import Type, check_axis, float_dtype, require
from trtbuild.builder.graph.window import Pads, Window
from trtbuild.builder.ops import rows


def conv(
    x: Type,
    weight: Type,
    bias: Type | None = None,
    *,
    strides: Sequence[int] = (1, 1),
    pads: Pads = (0, 0, 0, 0),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
) -> list[Type]:
    require(len(weight.shape) == 4, f"the weight has shape {list(weight.shape)}, not 4 axes")
    window = Window(weight.shape[2:], strides, pads, dilations)
    size = window.output_size(window.to_nchw(x.shape)[2:])
    filters, group_channels = weight.shape[:2]
    require(groups >= 1 and filters % groups == 0, f"{groups} groups do not divide {filters} filters")
    require(
        x.shape[1] == group_channels * groups,
        f"the weight expects {group_channels * groups} input channels, and gets {x.shape[1]}",
    )
    require(bias is None or bias.shape == (filters,), f"the bias needs shape [{filters}]")
    return [Type((x.shape[0], filters, *size), float_dtype(x, weight, bias or weight))]


def check_filter(inputs: Sequence[Value], attrs: Mapping[str, Any]) -> None:
    """The filter may be computed. A bias must be a constant."""
    require(inputs[1].is_static, "its filter needs a fixed shape")
    require(all(x.data is not None for x in inputs[2:]), "its bias cannot be computed")


def _filter_window(node: Node, *, scatters: bool = False) -> Window:
    attrs = node.all_attrs
    dilations = attrs.get("dilations", (1, 1))
    return Window(node.inputs[1].shape[2:], attrs["strides"], attrs["pads"], dilations, scatters=scatters)


def _settings(net: Network, strides: Sequence[int], pads: Pads) -> dict[str, Any]:
    if pads == "same":
        return {"stride_nd": tuple(strides), "padding_mode": net.trt.PaddingMode.SAME_UPPER}
    return {"stride_nd": tuple(strides), "pre_padding": tuple(pads[:2]), "post_padding": tuple(pads[2:])}


def _filtered(net: Network, node: Node, kind: str, filters: Tensor | None, **settings: Any) -> Tensor:
    """Computed and quantised filters are a second input, and the bias stays in floating point."""
    (x, weight, *bias), (y,) = node.inputs, node.outputs
    if filters is None and weight.data is None:
        filters = net[weight]
    stored = net.weights(weight.data if filters is None else None)
    offsets = net.weights(bias[0].data if bias else None)
    layer = net.layer(kind, net[x], y.shape[1], weight.shape[2:], stored, offsets, **settings)
    if filters is not None:
        layer.set_input(1, filters)
    return layer.get_output(0)


def lower_conv(
    net: Network,
    node: Node,
    filters: Tensor | None = None,
    *,
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    settings = _settings(net, strides, pads) | {"dilation_nd": tuple(dilations), "num_groups": groups}
    return _filtered(net, node, "convolution_nd", filters, **settings)


def deconv(
    x: Type,
    weight: Type,
    bias: Type | None = None,
    *,
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    groups: int = 1,
) -> list[Type]:
    """The adjoint of `conv` with the same weight: scatter each pixel, then cut off `pads`."""
    require(len(x.shape) == len(weight.shape) == 4, "the input and the weight need 4 axes")
    require(len(strides) == 2 and min(*strides, *weight.shape) >= 1, "strides needs 2 values of at least 1")
    require(len(pads) == 4 and min(pads) >= 0, "pads needs 4 values, none negative")
    require(
        x.shape[1] == weight.shape[0], f"the weight expects {weight.shape[0]} channels, and gets {x.shape[1]}"
    )
    require(groups >= 1 and x.shape[1] % groups == 0, f"{groups} groups do not divide {x.shape[1]} channels")
    size = [(x.shape[2 + i] - 1) * strides[i] + weight.shape[2 + i] - pads[i] - pads[2 + i] for i in range(2)]
    require(min(size) >= 1, "pads cut off the whole result")
    channels = weight.shape[1] * groups
    require(bias is None or bias.shape == (channels,), f"the bias needs shape [{channels}]")
    return [Type((x.shape[0], channels, *size), float_dtype(x, weight, bias or weight))]


def _lower_deconv(net: Network, node: Node, *, strides: Sequence[int], pads: Pads, groups: int) -> Tensor:
    return _filtered(net, node, "deconvolution_nd", None, **_settings(net, strides, pads), num_groups=groups)


def batch_norm(
    x: Type, scale: Type, shift: Type, mean: Type, variance: Type, *, epsilon: float
) -> list[Type]:
    check_axis(x, 1)
    require(epsilon > 0, "epsilon must be positive")
    shapes = {scale.shape, shift.shape, mean.shape, variance.shape}
    require(shapes == {x.shape[1:2]}, f"its weights need shape [{x.shape[1]}]")
    return [Type(x.shape, float_dtype(x, scale, shift, mean, variance))]


def _check_statistics(inputs: Sequence[Value], attrs: Mapping[str, Any]) -> None:
    require(all(x.data is not None for x in inputs[1:]), "only its first input can be computed")
    require((inputs[4].array >= 0).all(), f"the variance {inputs[4].name!r} has a negative value")


def _fold_batch_norm(g: Graph, node: Node, inputs: list[Value]) -> list[Value]:
    """Scale the filters and shift the bias of the convolution before it, if there is one."""
    x, (scale, shift, mean, variance) = inputs[0], (np.asarray(v.data, np.float64) for v in inputs[1:])
    gain = scale / np.sqrt(variance + node.attrs["epsilon"])
    conv = g.producer(x)
    if conv is None or conv.op != "conv" or any(w.data is None for w in conv.inputs[1:]):
        factor, term = (
            g.constant(v.reshape(-1, *[1] * (x.rank - 2)), x.dtype) for v in (gain, shift - mean * gain)
        )
        return [g.add(g.mul(x, factor), term)]
    source, weight, *bias = conv.inputs
    offset = shift + ((bias[0].array if bias else 0) - mean) * gain
    folded = [
        g.constant(weight.array * gain[:, None, None, None], x.dtype, f"{weight.name} with BatchNorm"),
        g.constant(offset, x.dtype, f"{inputs[2].name} with BatchNorm"),
    ]
    return [g.op("conv", source, *folded, **conv.attrs)]


def pool(
    x: Type,
    *,
    kernel: Sequence[int],
    strides: Sequence[int] = (1, 1),
    pads: Pads = (0, 0, 0, 0),
    fixed: bool = False,
) -> list[Type]:
    """Padding takes no part. A window that covers its whole input grows with it on resizing, unless `fixed`."""
    window = Window(kernel, strides, pads)
    size = window.output_size(window.to_nchw(x.shape)[2:])
    require(
        pads == "same" or all(pads[i] < kernel[i % 2] for i in range(4)),
        "pads must be smaller than the kernel",
    )
    return [Type((*x.shape[:2], *size), float_dtype(x))]


def _pooling(name: str, kind: str, traits: Trait = Trait.NONE) -> Op:
    def lower(
        net: Network, node: Node, *, kernel: Sequence[int], strides: Sequence[int], pads: Pads, fixed: bool
    ) -> Tensor:
        settings = _settings(net, strides, pads) | {"average_count_excludes_padding": True}
        return net.add(
            "pooling_nd", net[node.inputs[0]], getattr(net.trt.PoolingType, kind), tuple(kernel), **settings
        )

    def window(node: Node) -> Window:
        return Window(*map(node.all_attrs.__getitem__, ("kernel", "strides", "pads")))

    return Op(name, pool, lower, always, traits, window=window)


def upsample(x: Type, *, factors: Sequence[int]) -> list[Type]:
    """Nearest neighbour, by a whole factor for height and one for width."""
    require(len(x.shape) == 4, f"needs an NCHW input, not shape {list(x.shape)}")
    require(len(factors) == 2 and min(factors) >= 1, "factors needs 2 values of at least 1")
    return [Type((*x.shape[:2], x.shape[2] * factors[0], x.shape[3] * factors[1]), float_dtype(x))]


def _lower_upsample(net: Network, node: Node, *, factors: Sequence[int]) -> Tensor:
    nearest = net.trt.InterpolationMode.NEAREST
    return net.add("resize", net[node.inputs[0]], resize_mode=nearest, scales=[1, 1, *factors])


CONV = Op(
    "conv", conv, lower_conv, rows.shared_filter, Trait.PRODUCT, window=_filter_window, check=check_filter
)
RECORDS = (
    CONV,
    replace(
        CONV,
        name="deconv",
        rule=deconv,
        lower=_lower_deconv,
        window=functools.partial(_filter_window, scatters=True),
    ),
    Op("batch_norm", batch_norm, None, always, expand=_fold_batch_norm, check=_check_statistics),
    _pooling("max_pool", "MAX", Trait.COMMUTES),
    _pooling("avg_pool", "AVERAGE"),
    Op(
        "upsample",
        upsample,
        _lower_upsample,
        always,
        Trait.MOVES | Trait.COMMUTES,
        window=lambda node: Window(node.attrs["factors"], node.attrs["factors"], scatters=True),
    ),
)
