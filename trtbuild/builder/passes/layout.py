"""Move transposes down through ops that do not care about layout, until they meet their inverses."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtbuild.builder.graph import Graph, Node, Trait, Value, prune, rewrite

_MOVABLE = Trait.ELEMENTWISE | Trait.AXIS | Trait.EDGES
_TO_NHWC = (0, 2, 3, 1)


def cancel_transposes(graph: Graph) -> Graph:
    made: dict[tuple[Value, tuple[int, ...]], Value] = {}

    def transposed(g: Graph, x: Value, order: Sequence[int]) -> Value:
        if (origin := g.producer(x)) and origin.op == "transpose":
            x, order = origin.inputs[0], [origin.attrs["order"][axis] for axis in order]
        if list(order) == sorted(order):
            return x
        if x.data is not None:
            return g.constant(x.data.reshape((1,) * (len(order) - x.rank) + x.shape).transpose(order))
        if (x, tuple(order)) not in made:
            made[x, tuple(order)] = g.transpose(x, *order)
        return made[x, tuple(order)]

    def sink(g: Graph, node: Node, inputs: list[Value]) -> list[Value] | None:
        if node.op == "transpose":
            return [transposed(g, inputs[0], node.attrs["order"])]
        if not node.has(_MOVABLE) or node.has(Trait.PINNED) or len(node.outputs) > 1:
            return None
        computed = [g.producer(x) for x in inputs if x.data is None]
        orders = [tuple(n.attrs["order"]) if n and n.op == "transpose" else None for n in computed]
        # Where operands disagree, only NCHW pulls the others its way: the next convolution wants it too.
        order = _TO_NHWC if _TO_NHWC in orders else orders[0] if len(set(orders)) == 1 else None
        if order is None:
            return None
        if node.outputs[0].rank != len(order) or any(x.rank != len(order) and x.data is None for x in inputs):
            return None
        inverse = np.argsort(order).tolist()
        attrs: dict[str, Any] = dict(node.attrs)
        if "axis" in attrs:
            attrs["axis"] = order[attrs["axis"]]
        for name in attrs.keys() & {"before", "after", "steps"}:
            attrs[name] = [attrs[name][axis] for axis in inverse]
        return [transposed(g, g.op(node.op, *(transposed(g, x, inverse) for x in inputs), **attrs), order)]

    return prune(rewrite(graph, sink))
