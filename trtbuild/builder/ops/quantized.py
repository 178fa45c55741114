"""The 8-bit number formats, and the ops that use them. Tensors keep their float dtypes: only values change."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtbuild.builder.compiler.network import Network, Tensor
from trtbuild.builder.graph import Node, Op, Trait, Value
from trtbuild.builder.graph.op import always
from trtbuild.builder.graph.types import Type, float_dtype, require
from trtbuild.builder.graph.window import Pads
from trtbuild.builder.ops.windows import CONV, conv, lower_conv


class Format(NamedTuple):
    """Its values, in units of a tensor's scale."""

    lowest: float
    highest: float
    finest_step: float
    relative_step: float
    """The gap between neighbours, as a share of the power of two below them."""

    def step(self, levels: NDArray[Any]) -> NDArray[Any]:
        """The gap between the two values on either side of each of `levels`."""
        power_below = np.ldexp(0.5, np.frexp(levels)[1]) * (levels != 0)
        return np.asarray(np.maximum(power_below * self.relative_step, self.finest_step))

    def nearest(self, levels: NDArray[Any]) -> NDArray[Any]:
        step = self.step(levels)
        return np.asarray(np.clip(np.rint(levels / step) * step, self.lowest, self.highest))


FORMATS = {"int8": Format(-128, 127, 1, 0), "fp8": Format(-448, 448, 2**-9, 2**-3)}  # FP8 is E4M3


def quantize(x: Type, *, format: str, scale: float) -> list[Type]:
    """A Q/DQ pair: each value becomes the nearest that is `scale` times a value of `format`."""
    require(format in FORMATS and 0 < scale < np.inf, f"cannot round to {format} with the scale {scale}")
    return [Type(x.shape, float_dtype(x))]


def _quantize_and_back(net: Network, x: Value, scale: Any, format: str) -> Tensor:
    """`scale` is one number, or one for each entry of the first axis."""
    scales, settings = net.constant(scale, x.dtype), {"axis": 0} if np.ndim(scale) else {}
    narrow = net.add("quantize", net[x], scales, net.dtype(format), **settings)
    return net.add("dequantize", narrow, scales, net.dtype(x.dtype), **settings)


def _lower_quantize(net: Network, node: Node, *, format: str, scale: float) -> Tensor:
    return _quantize_and_back(net, node.inputs[0], scale, format)


def quantized_conv(
    x: Type,
    weight: Type,
    bias: Type | None = None,
    *,
    format: str,
    scales: Sequence[float],
    strides: Sequence[int] = (1, 1),
    pads: Pads = (0, 0, 0, 0),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
) -> list[Type]:
    """A `conv` whose filters are already rounded to `format`, each with its own scale."""
    require(format in FORMATS and len(scales) == weight.shape[0], f"needs a scale for each {format} filter")
    return conv(x, weight, bias, strides=strides, pads=pads, dilations=dilations, groups=groups)


def _lower_conv(net: Network, node: Node, *, format: str, scales: Sequence[float], **geometry: Any) -> Tensor:
    return lower_conv(net, node, _quantize_and_back(net, node.inputs[1], scales, format), **geometry)


RECORDS = (
    Op("quantize", quantize, _lower_quantize, always, Trait.ELEMENTWISE | Trait.PINNED | Trait.INTERNAL),
    replace(
        CONV,
        name="quantized_conv",
        rule=quantized_conv,
        lower=_lower_conv,
        traits=CONV.traits | Trait.INTERNAL,
    ),
)
