"""From a head's logits and their anchors (x, y, stride) to pixels, in plain FP32 layers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trtbuild.builder.graph import Graph, Value


def decode_boxes(g: Graph, box_logits: Value, anchors: Value, angles: Value | None = None) -> Value:
    """With `angles`, each box is the one that must be turned about its own centre."""
    offsets, (centres, strides) = _side_offsets(g, g.cast(box_logits, "float32")), _parts(g, anchors)
    if angles is not None:
        # The head turns a box about its anchor, which also moves the box's centre.
        middle = g.mul(g.add(*g.split(offsets, parts=2, axis=2)), 0.5)
        sideways = g.mul(g.slice(middle, 2, 1, 2, step=-1), g.constant([-1, 1], "float32"))
        cos, sin = (g.op(name, g.reshape(angles, 0, -1, 1)) for name in ("cos", "sin"))
        shift = g.sub(g.add(g.mul(middle, cos), g.mul(sideways, sin)), middle)
        offsets = g.add(offsets, g.concat([shift, shift], axis=2))
    return g.add(g.concat([centres, centres], axis=anchors.rank - 1), g.mul(offsets, strides))


def decode_extra(g: Graph, logits: Value, anchors: Value, attrs: Mapping[str, Any]) -> Value:
    x = g.cast(logits, "float32")
    if attrs["extra"] == "keypoints":
        centres, strides = _parts(g, g.op("unsqueeze", anchors, axis=anchors.rank - 1))
        offsets = g.slice(x, 3, 0, 2)
        points = g.add(centres, g.mul(offsets if attrs["direct"] else g.sub(g.mul(offsets, 2), 0.5), strides))
        return points if x.shape[3] == 2 else g.concat([points, g.op("sigmoid", g.slice(x, 3, 2, 1))], axis=3)
    if attrs["extra"] == "angles" and not attrs["direct"]:
        return g.mul(g.sub(g.op("sigmoid", x), 0.25), math.pi)
    return x


def _parts(g: Graph, anchors: Value) -> tuple[Value, Value]:
    return g.slice(anchors, anchors.rank - 1, 0, 2), g.slice(anchors, anchors.rank - 1, 2, 1)


def _side_offsets(g: Graph, box_logits: Value) -> Value:
    """In strides. A side with several bins lies at the mean of its distribution over them."""
    bins, signs = box_logits.shape[2] // 4, [-1, -1, 1, 1]
    if bins == 1:
        return g.mul(box_logits, g.constant(signs, "float32"))
    shares = g.op("softmax", g.reshape(box_logits, 0, 0, 4, bins), axis=3)
    return g.op("reduce_sum", g.mul(shares, g.constant(np.outer(signs, np.arange(bins)), "float32")), axis=3)
