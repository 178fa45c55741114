"""The end of a head's box branch, computed only at the anchors that the plan's NMS considers.

A head plan has no such anchors: each request chooses its own, after the plan has run.
"""

from typing import NamedTuple

import numpy as np

from trtbuild.builder.graph import Graph, Node, Value, prune, rewrite


class _Level(NamedTuple):
    """A 3 x 3 convolution, its activation, and the 1 x 1 convolution that gives the level's `rows`."""

    conv: Node
    activation: Node
    last: Node
    rows: Value


def boxes_at_candidates(graph: Graph) -> Graph:
    """Also the branch of a box's extra, if it has that form. The classes' rows are all needed, to rank them."""
    ranked = {node.inputs[0] for node in graph.nodes if node.op == "reduce_max"}
    gathers = {
        node
        for node in graph.nodes
        if node.op == "gather" and node.attrs.get("batched") and node.inputs[0] not in ranked
        if any(level.rows.shape[1] > node.inputs[1].shape[1] for level in _levels(graph, node.inputs[0]))
    }

    def sparse(g: Graph, node: Node, inputs: list[Value]) -> list[Value] | None:
        if node not in gathers:
            return None
        (rows, chosen), found, start = inputs, None, 0
        for level in _levels(g, rows):
            cells = level.rows.shape[1]
            own = g.binary("minimum", g.binary("maximum", g.sub(chosen, start), 0), cells - 1)
            values = _at(g, level, own) if cells > chosen.shape[1] else g.take(level.rows, own)
            is_earlier = g.binary("greater", start, g.reshape(chosen, 0, -1, 1))
            found, start = g.where(is_earlier, found, values) if found else values, start + cells
        return [found] if found else None

    return prune(rewrite(graph, sparse)) if gathers else graph


def _levels(g: Graph, rows: Value) -> list[_Level]:
    """None, unless all of `rows` is feature maps of a fixed size that were made so, laid cell after cell."""
    levels, joined = [], g.producer(rows)
    for part in joined.inputs if joined and joined.op == "concat" and joined.axis == 1 else [rows]:
        chain, x = list[Node](), part
        while len(chain) < 5 and (node := g.producer(x)):
            chain, x = [*chain, node], node.inputs[0]
        if [node.op for node in chain] != ["reshape", "transpose", "conv", "silu", "conv"]:
            return []
        _, transpose, last, activation, conv = chain
        is_flattened = part.shape[1:] == (x.shape[2] * x.shape[3], last.outputs[0].shape[1])
        in_order = tuple(transpose.attrs["order"]) == (0, 2, 3, 1) and -1 not in x.shape[1:]
        if not (is_flattened and in_order and _keeps_size(conv, 3) and _keeps_size(last, 1)):
            return []
        levels.append(_Level(conv, activation, last, part))
    return levels


def _keeps_size(conv: Node, side: int) -> bool:
    weight, attrs = conv.inputs[1], conv.all_attrs
    is_plain = (*attrs["strides"], *attrs["dilations"], attrs["groups"]) == (
        1,
    ) * 5 and weight.data is not None
    return is_plain and weight.shape[2:] == (side, side) and tuple(attrs["pads"]) == (side // 2,) * 4


def _at(g: Graph, level: _Level, cells: Value) -> Value:
    """Each cell's 3 x 3 neighbours become its channels, so that both convolutions are 1 x 1."""
    x, weight, *bias = level.conv.inputs
    channels, width = x.shape[1], x.shape[3]
    padded = g.op("pad", g.transpose(x, 0, 2, 3, 1), before=(0, 1, 1, 0), after=(0, 1, 1, 0))
    corners = g.add(cells, g.mul(g.binary("div", cells, width), 2))
    offsets = g.constant((np.arange(3)[:, None] * (width + 2) + np.arange(3)).ravel(), cells.dtype)
    windows = g.take(g.reshape(padded, 0, -1, channels), g.add(g.reshape(corners, 0, -1, 1), offsets))
    columns = g.transpose(g.reshape(windows, 0, -1, 1, 9 * channels), 0, 3, 1, 2)
    filters = g.constant(weight.array.transpose(0, 2, 3, 1).reshape(-1, 9 * channels, 1, 1))
    y = g.op("conv", g.op(level.activation.op, g.op("conv", columns, filters, *bias)), *level.last.inputs[1:])
    return g.reshape(g.transpose(y, 0, 2, 3, 1), 0, -1, y.shape[1])
