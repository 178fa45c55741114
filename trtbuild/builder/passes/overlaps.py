"""Which pairs of [B,K,4] boxes overlap above a threshold, as [B,K,K] booleans from plain layers."""

from trtbuild.builder.graph import Graph, Value


def both_ways(g: Graph, x: Value) -> tuple[Value, Value]:
    """As a column and as a row, which broadcast to every pair."""
    return g.reshape(x, 0, -1, 1), g.reshape(x, 0, 1, -1)


def overlaps(g: Graph, boxes: Value, iou: float) -> Value:
    def shared_length(low: Value, high: Value) -> Value:
        length = g.sub(g.op("minimum", *both_ways(g, high)), g.op("maximum", *both_ways(g, low)))
        return g.op("relu", length)

    left, top, right, bottom = g.split(boxes, parts=4, axis=2)
    overlap = g.mul(shared_length(left, right), shared_length(top, bottom))
    # overlap / (a + b - overlap) > iou, rearranged to need no division
    bar = g.mul(g.mul(g.sub(right, left), g.sub(bottom, top)), iou / (1 + iou))
    return g.op("greater", overlap, g.op("add", *both_ways(g, bar)))


def turned_overlaps(g: Graph, boxes: Value, angles: Value, iou: float) -> Value:
    """By ProbIoU, as `core.images.boxes.gaussian_iou` has it, but squared and cleared of roots and logarithms."""
    left, top, right, bottom = g.split(boxes, parts=4, axis=2)
    width, height, turn = g.sub(right, left), g.sub(bottom, top), g.mul(g.reshape(angles, 0, -1, 1), 2)
    along, across = (g.mul(g.mul(side, side), 1 / 48) for side in (width, height))
    even, uneven = g.add(along, across), g.sub(along, across)
    swing = g.mul(uneven, g.op("cos", turn))
    halves = g.add(even, swing), g.mul(uneven, g.op("sin", turn)), g.sub(even, swing)
    xx, xy, yy = (g.op("add", *both_ways(g, half)) for half in halves)  # the pair's mean covariance
    # Twice the distance between the centres
    x, y = (g.op("sub", *both_ways(g, g.add(low, high))) for low, high in ((left, right), (top, bottom)))
    determinant = g.binary("maximum", g.sub(g.mul(xx, yy), g.mul(xy, xy)), 1e-12)
    form = g.add(g.mul(x, g.sub(g.mul(yy, x), g.mul(g.mul(xy, y), 2))), g.mul(xx, g.mul(y, y)))
    nearness = g.op("exp", g.op("div", g.op("relu", form), g.mul(determinant, -16)))
    areas = g.op("mul", *both_ways(g, g.mul(g.op("abs", g.mul(width, height)), 1 / 12)))
    return g.op("greater", g.mul(nearness, areas), g.mul(determinant, (1 - (1 - iou) ** 2) ** 2))
