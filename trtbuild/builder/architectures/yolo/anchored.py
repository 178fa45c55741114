"""The head of the original YOLOv5: anchor boxes, and an objectness that weighs every class."""

from collections.abc import Sequence

import numpy as np

from trtbuild.builder.architectures.module import Module
from trtbuild.builder.architectures.yolo import grids
from trtbuild.builder.architectures.yolo.assembly import Assembly
from trtbuild.builder.architectures.yolo.layers import apply
from trtbuild.builder.graph import Value

_LEAST_SCORE = 1e-12


def detect(g: Assembly, levels: Sequence[Value], strides: Sequence[float], head: Module) -> dict[str, Value]:
    """One convolution on each level gives each anchor box its place, size, objectness and classes."""
    count = head.attrs["na"]
    sizes = g.tensor(head, "anchors", (len(levels), count, 2)).array * np.reshape(strides, (-1, 1, 1))
    if "anchor_grid" in head.tensors:  # before 6.0 these are the ones in use, and in pixels
        sizes = g.tensor(head, "anchor_grid", (len(levels), 1, count, 1, 1, 2)).array.reshape(sizes.shape)
    maps = [apply(g, x, head["m"][level]) for level, x in enumerate(levels)]
    g.scope, width = head.path, maps[0].shape[1] // count
    logits = g.reshape(grids.rows(g, maps), 0, -1, width)
    anchors = g.concat([_anchors(g, *own) for own in zip(levels, strides, sizes, strict=True)], axis=0)
    origins, steps, sides = g.split(anchors, parts=3)
    shares = g.op("sigmoid", logits)
    places, growth = g.split(g.mul(g.slice(shares, 2, 0, 4), 2), parts=2, axis=2)
    boxes = grids.corners(g, g.add(origins, g.mul(places, steps)), g.mul(g.mul(growth, growth), sides))
    scores = g.mul(g.slice(shares, 2, 5, width - 5), g.slice(shares, 2, 4, 1))
    return grids.decoded(g, boxes, scores, grids.logit(g, scores, _LEAST_SCORE))


def _anchors(g: Assembly, level: Value, stride: float, sizes: Sequence[Sequence[float]]) -> Value:
    """For each cell and anchor box, in pixels: the least centre, the stride twice, and the box's size."""
    first = np.ravel([[-stride / 2, -stride / 2, stride, stride, *size] for size in sizes])
    across, down = (np.tile(stride * np.eye(6)[axis], len(sizes)) for axis in range(2))
    return g.reshape(grids.by_cell(g, level, across, down, first), -1, 6)
