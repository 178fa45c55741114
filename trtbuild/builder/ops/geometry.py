"""`Shape`, `Rank`, `Size` and `PriorBox` become shape arithmetic, which folds away where sizes are fixed."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trtbuild.builder.graph import Graph, Node, Op, Trait, Value
from trtbuild.builder.graph.op import never
from trtbuild.builder.graph.types import Type, require


def shape_of(x: Type, *, start: int = 0, end: int | None = None) -> list[Type]:
    return [Type((len(x.shape[start:end]),), "int32")]


def _expand_shape(g: Graph, node: Node, inputs: list[Value]) -> list[Value]:
    axes = range(inputs[0].rank)[node.all_attrs["start"] : node.all_attrs["end"]]
    return [g.concat([_side(g, inputs[0], axis) for axis in axes] or [g.constant([], "int32")], axis=0)]


def scalar_of(x: Type) -> list[Type]:
    return [Type((), "int32")]


def _expand_size(g: Graph, node: Node, inputs: list[Value]) -> list[Value]:
    sides = [_side(g, inputs[0], axis) for axis in range(inputs[0].rank)]
    return [g.reshape(functools.reduce(g.mul, sides, g.constant([1], "int32")))]


def prior_sizes(attrs: Mapping[str, Any]) -> list[tuple[float, float]]:
    """The width and height of each of a cell's boxes, in order."""
    ratios = [1.0]
    for ratio in attrs["aspect_ratios"]:
        if all(abs(ratio - listed) >= 1e-6 for listed in ratios):
            ratios += [ratio, 1 / ratio] if attrs["flip"] else [ratio]
    sizes = []
    for index, side in enumerate(attrs["min_sizes"]):
        squares = [side, math.sqrt(side * attrs["max_sizes"][index])] if attrs["max_sizes"] else [side]
        sizes += [(square, square) for square in squares]
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sizes


def prior_box(
    feature: Type,
    image: Type,
    *,
    min_sizes: Sequence[float],
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (),
    flip: bool = True,
    clip: bool = False,
    variances: Sequence[float] = (0.1,),
    offset: float = 0.5,
    image_h: float = 0,
    image_w: float = 0,
    step_h: float = 0,
    step_w: float = 0,
) -> list[Type]:
    require(len(feature.shape) == len(image.shape) == 4, "the feature map and the image must be NCHW")
    require(min_sizes, "min_sizes is empty")
    require(min([*min_sizes, *aspect_ratios, *variances]) > 0, "sizes, ratios and variances must be positive")
    require(len(max_sizes) in (0, len(min_sizes)), "max_sizes must be empty, or as long as min_sizes")
    require(
        all(a < b for a, b in zip(min_sizes, max_sizes, strict=False)),
        "each max size must exceed its min size",
    )
    require(len(variances) in (0, 1, 4), "variances needs 1 value or 4")
    boxes = prior_sizes(locals())
    return [Type((1, 2, 4 * feature.shape[2] * feature.shape[3] * len(boxes), 1), "float32")]


def _side(g: Graph, x: Value, axis: int) -> Value:
    size = x.shape[axis]
    return g.slice(g.op("shape", x), 0, axis, 1) if size == -1 else g.constant([size], "int32")


def _expand_prior_box(g: Graph, node: Node, inputs: list[Value]) -> list[Value]:
    """Each axis gives its own two of a box's four coordinates, as shares of the image's extent."""
    (feature, image), attrs = inputs, node.all_attrs
    halves = np.array(prior_sizes(attrs)) / 2
    parts = []
    for name, axis, own, placed in (
        ("w", 3, [1, 0, 1, 0], (1, -1, 1, 1)),
        ("h", 2, [0, 1, 0, 1], (-1, 1, 1, 1)),
    ):
        extent, step = attrs[f"image_{name}"], attrs[f"step_{name}"]
        extent = g.constant([extent], "float32") if extent > 0 else g.cast(_side(g, image, axis), "float32")
        step = step if step > 0 else g.binary("div", extent, g.cast(_side(g, feature, axis), "float32"))
        centres = g.mul(g.add(g.op("positions", feature, axis=axis), attrs["offset"]), step)
        reach = g.constant(np.hstack([-halves, halves]), "float32")
        shares = g.binary("div", g.add(g.reshape(centres, *placed), reach), extent)
        parts.append(g.mul(shares, g.constant(own, "float32")))
    boxes = g.reshape(g.add(*parts), 1, 1, -1, 4)
    if attrs["clip"]:
        boxes = g.binary("minimum", g.binary("maximum", boxes, 0), 1)
    variances = g.add(g.mul(boxes, 0), g.constant(attrs["variances"] or [0.1], "float32"))
    return [g.reshape(g.concat([boxes, variances]), 1, 2, -1, 1)]


RECORDS = (
    Op("Shape", shape_of, None, never, expand=_expand_shape),
    Op("Rank", scalar_of, None, never, expand=lambda g, node, inputs: [g.constant(inputs[0].rank, "int32")]),
    Op("Size", scalar_of, None, never, expand=_expand_size),
    Op("PriorBox", prior_box, None, never, Trait.NCHW, expand=_expand_prior_box),
)
