"""Layers that read several others, or give several maps. To add one, list it in `JOINS`."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from trtbuild.builder.architectures.module import Module
from trtbuild.builder.architectures.yolo.assembly import Assembly
from trtbuild.builder.architectures.yolo.layers import apply
from trtbuild.builder.architectures.yolo.prompts import pooling_attention
from trtbuild.builder.graph import Value

Maps = Value | list[Value]


def cb_linear(g: Assembly, inputs: Sequence[Value], layer: Module) -> Maps:
    """One convolution, cut into a map for each stage of a second backbone."""
    y, widths = g.convolve(inputs[0], layer["conv"]), layer.attrs["c2s"]
    return [g.slice(y, 1, end - width, width) for end, width in zip(accumulate(widths), widths, strict=True)]


def cb_fuse(g: Assembly, inputs: Sequence[Any], layer: Module) -> Maps:
    """Add to the last input one map of each of the others, scaled up to its size."""
    *lists, x = inputs
    maps = [own[index] for own, index in zip(lists, layer.attrs["idx"], strict=False)]
    factors = [(x.shape[2] // y.shape[2], x.shape[3] // y.shape[3]) for y in maps]
    grown = [
        y if by == (1, 1) else g.op("upsample", y, factors=by) for y, by in zip(maps, factors, strict=True)
    ]
    fused: Value = functools.reduce(g.residual, grown, x)
    return fused


def index(g: Assembly, inputs: Sequence[Sequence[Value]], layer: Module) -> Maps:
    return inputs[0][int(layer.attrs["index"])]


def torchvision(g: Assembly, inputs: Sequence[Value], layer: Module) -> Maps:
    """A backbone of torchvision's. With `split`, it gives its input and the result of every stage."""
    if not layer.attrs.get("split"):
        return apply(g, inputs[0], layer["m"])
    return list(accumulate(layer["m"], functools.partial(apply, g), initial=inputs[0]))


JOINS: dict[str, Callable[[Assembly, Sequence[Any], Module], Maps]] = {
    "CBFuse": cb_fuse,
    "CBLinear": cb_linear,
    "Concat": lambda g, inputs, layer: g.concat(inputs, axis=layer.attrs.get("d", 1)),
    "ImagePoolingAttn": pooling_attention,
    "Index": index,
    "TorchVision": torchvision,
}
