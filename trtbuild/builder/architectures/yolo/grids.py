"""Feature maps as rows of cells, and where those cells lie. All of it follows a dynamic size."""

from collections.abc import Sequence
from typing import Any

from trtbuild.builder.graph import Graph, Value


def rows(g: Graph, maps: Sequence[Value]) -> Value:
    """[B, cells, channels], level after level."""
    # Channels last is how TensorRT holds FP16 feature maps, and makes a candidate's row contiguous.
    return g.concat([g.reshape(g.transpose(x, 0, 2, 3, 1), 0, -1, x.shape[1]) for x in maps])


def by_cell(g: Graph, level: Value, across: Any, down: Any, first: Any) -> Value:
    """A row for each cell: `first`, plus `across` for each column and `down` for each row before it."""
    columns = g.reshape(g.op("positions", level, axis=3), 1, -1, 1)
    lines = g.reshape(g.op("positions", level, axis=2), -1, 1, 1)
    across, down, first = (g.constant(step, "float32") for step in (across, down, first))
    return g.reshape(g.add(g.add(g.mul(columns, across), first), g.mul(lines, down)), -1, first.shape[0])


def extent(g: Graph, level: Value, axis: int) -> Value:
    """The number of cells on an axis, as one float."""
    return g.add(g.op("reduce_max", g.op("positions", level, axis=axis), axis=0, keep=True), 1)


def corners(g: Graph, centres: Value, sides: Value) -> Value:
    halves = g.mul(sides, 0.5)
    return g.concat([g.sub(centres, halves), g.add(centres, halves)], axis=centres.rank - 1)


def decoded(g: Graph, boxes: Value, scores: Value, logits: Value, **attrs: bool) -> dict[str, Value]:
    """End a head that has made its own corners, in pixels, and its own probabilities."""
    g.taps = {"box_logits": boxes, "class_logits": logits, "class_scores": scores}
    boxes, scores = g.node("decode", [boxes, scores], decoded=True, **attrs)
    return {"bboxes": boxes, "scores": scores}


def logit(g: Graph, shares: Value, least: float) -> Value:
    """The inverse of the sigmoid. Neither a share nor its complement counts as less than `least`."""
    shares = g.binary("maximum", shares, least)  # a constant that FP16 lacks keeps the rest in FP32
    return g.op("log", g.binary("div", shares, g.binary("maximum", g.sub(1, shares), least)))
