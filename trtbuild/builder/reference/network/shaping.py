"""Layers that make, pick or rearrange values."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trtbuild.builder.reference.network.record import Layer, UnknownLayerError
from trtbuild.builder.reference.network.registry import MEANINGS, Meaning, along, choose, means, weights

# Where each of a slice's modes reads, for an index on an axis of `size` entries.
_SAMPLING: dict[str, Meaning] = {
    "STRICT_BOUNDS": lambda index, size: index,
    "WRAP": lambda index, size: index % size,
    "CLAMP": lambda index, size: index.clamp(0, size - 1),
    "FILL": lambda index, size: index.clamp(0, size - 1),
    "REFLECT": lambda index, size: size - 1 - (index % max(2 * size - 2, 1) - (size - 1)).abs(),
}

MEANINGS.update(
    dict.fromkeys(("CAST", "IDENTITY"), lambda layer, x: x),
    CONCATENATION=lambda layer, *parts: torch.cat(parts, layer.axis),
    SHAPE=lambda layer, x: torch.tensor(x.shape, dtype=torch.int64),
    SQUEEZE=lambda layer, x, axes=None: x.squeeze(*[] if axes is None else [axes.reshape(-1).tolist()]),
)


def _given(tensor: Tensor | None, setting: Any) -> Any:
    return setting if tensor is None else tensor.tolist()


@means("CONSTANT")
def constant(layer: Layer) -> Any:
    return torch.empty(layer.shape) if 0 in layer.shape else weights(layer, "weights").reshape(layer.shape)


@means("FILL")
def fill(
    layer: Layer, shape: Tensor | None = None, start: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    if layer.operation != "LINSPACE":
        raise UnknownLayerError(f"FILL ({layer.operation})")
    y = torch.full(_given(shape, layer.shape), _given(start, layer.alpha), dtype=torch.float64)
    for axis, step in enumerate(_given(steps, [layer.beta])):
        y = y + step * along(axis, torch.arange(y.shape[axis], dtype=torch.float64), y)
    return y


@means("SHUFFLE")
def shuffle(layer: Layer, x: Tensor, shape: Tensor | None = None) -> Tensor:
    x = x.permute(layer.first_transpose[: x.ndim])
    if (sizes := _given(shape, layer.reshape_dims)) is not None:
        copied = layer.zero_is_placeholder
        x = x.reshape([x.shape[axis] if size == 0 and copied else size for axis, size in enumerate(sizes)])
    return x.permute(layer.second_transpose[: x.ndim])


@means("UNSQUEEZE")
def unsqueeze(layer: Layer, x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted((axes.reshape(-1) % (x.ndim + axes.numel())).tolist()):
        x = x.unsqueeze(axis)
    return x


@means("SLICE")
def slice_(
    layer: Layer,
    x: Tensor,
    start: Tensor | None = None,
    size: Tensor | None = None,
    step: Tensor | None = None,
    filler: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    spans = _given(start, layer.start), _given(size, layer.shape), _given(step, layer.stride)
    for axis, first, count, stride in zip(_given(axes, layer.axes) or range(x.ndim), *spans, strict=True):
        length = x.shape[axis]
        if stride > 0 and 0 <= first <= first + stride * (count - 1) < length:
            x = x[(*[slice(None)] * (axis % x.ndim), slice(first, first + stride * (count - 1) + 1, stride))]
            continue
        index = first + stride * torch.arange(count)
        x = x.index_select(axis, choose(layer, layer.mode, _SAMPLING)(index, length))
        if layer.mode == "FILL":
            outside = along(axis, (index < 0) | (index >= length), x)
            x = x.masked_fill(outside, 0 if filler is None else filler.item())
    return x


@means("PADDING")
def padding(layer: Layer, x: Tensor) -> Tensor:
    (top, left), (bottom, right) = layer.pre_padding_nd, layer.post_padding_nd
    return functional.pad(x, (left, right, top, bottom))


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


@means("GATHER")
def gather(layer: Layer, x: Tensor, indices: Tensor) -> Tensor:
    if layer.mode == "ELEMENT":
        return x.gather(layer.axis, _from_start(indices, x.shape[layer.axis]))

    def pick(data: Tensor, own: Tensor, depth: int) -> Tensor:
        if depth < layer.num_elementwise_dims:
            rows = zip(data, own.expand(len(data), *own.shape[1:]), strict=True)
            return torch.stack([pick(*row, depth + 1) for row in rows])
        if layer.mode == "ND":
            return data[own.long().unbind(-1)]
        index: list[slice | Tensor] = [slice(None)] * (layer.axis - depth)
        return data[(*index, own.long())]

    return pick(x, indices, 0)


@means("SCATTER")
def scatter(layer: Layer, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if layer.mode == "ND":
        return x.index_put(indices.long().unbind(-1), updates)
    return x.scatter(layer.axis, _from_start(indices, x.shape[layer.axis]), updates)


@means("ONE_HOT")
def one_hot(layer: Layer, indices: Tensor, values: Tensor, depth: Tensor) -> Tensor:
    hot = _from_start(indices, int(depth))[..., None] == torch.arange(int(depth))
    return values[hot.long()].movedim(-1, layer.axis)
