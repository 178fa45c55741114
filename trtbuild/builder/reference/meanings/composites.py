"""The composite ops, straight from their definitions, so that they can check kernels and decompositions."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trtbuild.builder.graph.window import Window
from trtbuild.builder.ops.geometry import prior_sizes
from trtbuild.builder.ops.tensorflow import adjoint_shape, window_of


def _addresses(offset: int, strides: Sequence[int], sizes: Sequence[int]) -> Tensor:
    addresses = torch.tensor(offset)
    for size, stride in zip(sizes, strides, strict=True):
        addresses = addresses[..., None] + stride * torch.arange(size)
    return addresses


def tensor_as_strided(
    x: Tensor, *, sizes: Sequence[int], strides: Sequence[int], storage_offset: int
) -> Tensor:
    return x.flatten().take(_addresses(storage_offset, strides, sizes))


def raster(*inputs: Tensor, shape: Sequence[int], regions: Sequence[Sequence[int]]) -> Tensor:
    flat = inputs[0].new_zeros(math.prod(shape))
    for x, row in zip(inputs, regions, strict=True):
        flat[_addresses(row[4], row[5:8], row[8:])] = x.flatten()[_addresses(row[0], row[1:4], row[8:])]
    return flat.reshape(tuple(shape))


def pooling_module_no_proj(x: Tensor, count: Tensor, mean: Tensor) -> list[Tensor]:
    seen = count.double() + torch.arange(1, len(x) + 1)[:, None]
    y = (count.double() * mean + x.double().cumsum(0)) / seen
    return [y, seen[-1], y[-1:]]


def _taps(
    window: Window, size: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...], tuple[slice, ...]]]:
    """For each tap: its index, the outputs for which it lies inside the input, and the pixels that they read."""
    outputs, pads = window.output_size(size), window.pads_for(size)
    for tap in itertools.product(*map(range, window.kernel)):
        written, read = [], []
        for axis, stride in enumerate(window.strides):
            shift = tap[axis] * window.dilations[axis] - pads[axis]
            first = max(-(shift // stride), 0)
            last = min((size[axis] - 1 - shift) // stride, outputs[axis] - 1)
            written.append(slice(first, last + 1))
            read.append(slice(first * stride + shift, last * stride + shift + 1, stride))
        if all(span.start < span.stop for span in written):
            yield tap, (slice(None), *written), (slice(None), *read)


def dilation2d(
    x: Tensor, filter: Tensor, *, padding: str, strides: Sequence[int], rates: Sequence[int]
) -> Tensor:
    window = window_of((*filter.shape, 1), {"padding": padding, "strides": strides, "dilations": rates})
    y = torch.full((len(x), *window.output_size(x.shape[1:3]), x.shape[3]), torch.finfo(x.dtype).min)
    for tap, written, read in _taps(window, x.shape[1:3]):
        y[written] = torch.maximum(y[written], x[read] + filter[tap])
    return y


def convolution(op: str, data: Tensor, filter: Tensor, **attrs: Any) -> Tensor:
    """One matrix product for each tap, in NHWC. The adjoint walks the same taps the other way."""
    window, is_adjoint = window_of(filter.shape, attrs), op.endswith("BackpropInput")
    if is_adjoint:
        batch, channels, *size = adjoint_shape(window, data.shape, filter.shape[2], attrs["input_sizes"])
    else:
        batch, channels, *size = window.to_nchw(data.shape)
    if op.startswith("Depthwise"):
        filter = filter.reshape(*window.kernel, 1, -1)
    groups = channels // filter.shape[2]
    matrices = torch.unflatten(filter, 3, (groups, -1))
    data = data if window.data_format == "NHWC" else data.permute(0, 2, 3, 1)
    data = torch.unflatten(data, 3, (groups, -1))
    tail = (
        (*size, groups, filter.shape[2]) if is_adjoint else (*window.output_size(size), *matrices.shape[3:])
    )
    y = torch.zeros(batch, *tail)
    for tap, written, read in _taps(window, size):
        if is_adjoint:
            y[read] += torch.einsum("byxgk,qgk->byxgq", data[written], matrices[tap])
        else:
            y[written] += torch.einsum("byxgq,qgk->byxgk", data[read], matrices[tap])
    return y.flatten(3) if window.data_format == "NHWC" else y.flatten(3).permute(0, 3, 1, 2)


def prior_box(feature: Tensor, image: Tensor, **attrs: Any) -> Tensor:
    centres, extents = [], []
    for axis, name in ((3, "w"), (2, "h")):
        extents.append(max(attrs[f"image_{name}"], 0) or image.shape[axis])
        step = max(attrs[f"step_{name}"], 0) or extents[-1] / feature.shape[axis]
        centres.append((torch.arange(feature.shape[axis], dtype=torch.float64) + attrs["offset"]) * step)
    grid = torch.stack(torch.meshgrid(*centres, indexing="xy"), -1)[:, :, None]
    halves = torch.tensor(prior_sizes(attrs), dtype=torch.float64) / 2
    boxes = torch.cat([grid - halves, grid + halves], -1) / torch.tensor(extents * 2)
    variances = torch.tensor(attrs["variances"] or [0.1], dtype=torch.float64).expand_as(boxes)
    return torch.stack([boxes.clamp(0, 1) if attrs["clip"] else boxes, variances]).reshape(1, 2, -1, 1)


COMPOSITES: dict[str, Callable[..., Any]] = {
    "Conv2D": partial(convolution, "Conv2D"),
    "Conv2DBackpropInput": partial(convolution, "Conv2DBackpropInput"),
    "DepthwiseConv2dNative": partial(convolution, "DepthwiseConv2dNative"),
    "DepthwiseConv2dNativeBackpropInput": partial(convolution, "DepthwiseConv2dNativeBackpropInput"),
    "Dilation2D": dilation2d,
    "PoolingModuleNoProj": pooling_module_no_proj,
    "PriorBox": prior_box,
    "Rank": lambda x: torch.tensor(x.ndim),
    "Raster": raster,
    "Shape": lambda x, *, start, end: torch.tensor(x.shape[start:end]),
    "SimpleUpsample": lambda x, bias, **_: (x[:, None] + bias).flatten(0, 1),
    "Size": lambda x: torch.tensor(x.numel()),
    "Stack": lambda *parts, axis: torch.stack(parts, axis),
    "TensorAsStrided": tensor_as_strided,
}
