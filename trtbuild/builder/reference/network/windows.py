"""Convolution, pooling and resampling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trtbuild.builder.reference.network.record import Layer
from trtbuild.builder.reference.network.registry import Meaning, along, choose, means, weights

Pads = list[tuple[int, int]]
"""Before and after, for each of the last axes."""
_ROUNDING: dict[str, Meaning] = {
    "FLOOR": torch.floor,
    "CEIL": torch.ceil,
    "HALF_UP": lambda places: (places + 0.5).floor(),
    "HALF_DOWN": lambda places: (places - 0.5).ceil(),
}


def _padded(x: Tensor, pads: Pads, value: float = 0) -> Tensor:
    counts = [count for pair in reversed(pads) for count in pair]
    return functional.pad(x, counts, value=value) if any(counts) else x


def _split(layer: Layer, totals: Sequence[int]) -> Pads:
    """The layer's own padding, or `totals` shared between the two ends if its mode is one of the SAME ones."""
    if not layer.padding_mode.startswith("SAME"):
        return list(zip(layer.pre_padding, layer.post_padding, strict=True))
    befores = [(max(total, 0) + (layer.padding_mode == "SAME_LOWER")) // 2 for total in totals]
    return [(before, total - before) for before, total in zip(befores, totals, strict=True)]


def _pads(layer: Layer, x: Tensor, spans: Sequence[int]) -> tuple[Pads, Pads]:
    """The padding for windows of these sizes, and the overhang that rounding the output's size up adds to it."""
    axes = list(zip(x.shape[-len(spans) :], layer.stride_nd, spans, strict=True))
    pads = _split(layer, [max((size - 1) // step * step + span - size, 0) for size, step, span in axes])
    rounds_up = layer.padding_mode == "EXPLICIT_ROUND_UP"
    return pads, [
        (0, (span - size - sum(pair)) % step * rounds_up)
        for (size, step, span), pair in zip(axes, pads, strict=True)
    ]


def _spans(layer: Layer) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(layer.kernel_size_nd, layer.dilation_nd, strict=True)]


@means("CONVOLUTION")
def convolution(layer: Layer, x: Tensor, kernel: Tensor | None = None, bias: Tensor | None = None) -> Any:
    if kernel is None:
        kernel = weights(layer, "kernel").reshape(layer.num_output_maps, -1, *layer.kernel_size_nd)
    pads, overhang = _pads(layer, x, _spans(layer))
    both_ends = [min(pair) for pair in pads]  # which torch adds without a copy
    rest = [(before - both, after - both) for (before, after), both in zip(pads, both_ends, strict=True)]
    return getattr(torch, f"conv{len(pads)}d")(
        _padded(_padded(x, rest), overhang),
        kernel,
        weights(layer, "bias") if bias is None else bias.reshape(-1),
        layer.stride_nd,
        both_ends,
        layer.dilation_nd,
        layer.num_groups,
    )


@means("DECONVOLUTION")
def deconvolution(
    layer: Layer, x: Tensor, kernel: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    if kernel is None:
        maps = layer.num_output_maps // layer.num_groups
        kernel = weights(layer, "kernel").reshape(x.shape[1], maps, *layer.kernel_size_nd)
    crops = _split(layer, [span - step for span, step in zip(_spans(layer), layer.stride_nd, strict=True)])
    whole = getattr(torch, f"conv_transpose{len(crops)}d")(
        x, kernel, None, layer.stride_nd, 0, 0, layer.num_groups, layer.dilation_nd
    )
    y = _padded(whole, [(-before, -after) for before, after in crops])
    bias = weights(layer, "bias") if bias is None else bias
    return y if bias is None else y + along(1, bias, y)


@means("POOLING")
def pooling(layer: Layer, x: Tensor) -> Any:
    window = layer.window_size_nd
    pads, overhang = _pads(layer, x, window)
    name = choose(layer, layer.type, {"MAX": "max", "AVERAGE": "avg"})
    pool = getattr(functional, f"{name}_pool{len(window)}d")

    def pooled(y: Tensor, inner: float, outer: float) -> Any:
        return pool(_padded(_padded(y, pads, inner), overhang, outer), window, layer.stride_nd)

    if layer.type == "MAX":
        return pooled(x, -torch.inf, -torch.inf)
    counted = torch.ones(1, 1, *x.shape[-len(window) :])
    return pooled(x, 0, 0) / pooled(counted, float(not layer.average_count_excludes_padding), 0)


@means("RESIZE")
def resize(layer: Layer, x: Tensor, shape: Tensor | None = None) -> Tensor:
    if shape is None and layer.scales:
        shape = (torch.tensor(x.shape) * torch.tensor(layer.scales)).long()
    for axis, count in enumerate(layer.shape if shape is None else shape.tolist()):
        size, steps = x.shape[axis], torch.arange(count, dtype=torch.float64)
        if count == size:
            continue
        transformations = {
            "ASYMMETRIC": steps * size / count,
            "ALIGN_CORNERS": steps * (size - 1) / max(count - 1, 1),
            "HALF_PIXEL": (steps + 0.5) * size / count - 0.5,
        }
        first_only = count == 1 and layer.selector_for_single_pixel == "UPPER"
        places = steps if first_only else choose(layer, layer.coordinate_transformation, transformations)
        if layer.resize_mode == "NEAREST":
            nearest = choose(layer, layer.nearest_rounding, _ROUNDING)(places)
            x = x.index_select(axis, nearest.clamp(0, size - 1).long())
        else:
            x = _interpolated(layer, x, axis, places)
    return x


def _interpolated(layer: Layer, x: Tensor, axis: int, places: Tensor) -> Tensor:
    reach, last = choose(layer, layer.resize_mode, {"LINEAR": 1, "CUBIC": 2}), x.shape[axis] - 1
    taps = places.floor() + torch.arange(1 - reach, 1 + reach)[:, None]
    gap, a = (taps - places).abs(), layer.cubic_coeff
    cubic = torch.where(gap <= 1, ((a + 2) * gap - a - 3) * gap**2 + 1, a * (gap - 1) * (gap - 2) ** 2)
    shares = 1 - gap if reach == 1 else cubic
    if layer.exclude_outside:
        shares = shares * ((taps >= 0) & (taps <= last))
        shares = shares / shares.sum(0)
    terms = [
        x.index_select(axis, tap.clamp(0, last).long()) * along(axis, share.float(), x)
        for tap, share in zip(taps, shares, strict=True)
    ]
    return sum(terms[1:], terms[0])


@means("GRID_SAMPLE")
def grid_sample(layer: Layer, x: Tensor, grid: Tensor) -> Tensor:
    modes = {"NEAREST": "nearest", "LINEAR": "bilinear", "CUBIC": "bicubic"}
    outside = choose(layer, layer.sample_mode, {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"})
    mode = choose(layer, layer.interpolation_mode, modes)
    return functional.grid_sample(x, grid, mode, outside, layer.align_corners)
