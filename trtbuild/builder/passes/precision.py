"""FP16 as explicit dtypes: a strongly typed network runs in exactly the precision it is given."""

from typing import Any

import numpy as np

from trtbuild.builder.graph import Graph, Node, Trait, Value, prune, rewrite
from trtbuild.builder.graph.types import FLOATS, INTEGERS
from trtbuild.core.errors import InputError, listed

_NEEDS_NO_ROUNDING = Trait.MOVES | Trait.CHOOSES
_HALF = np.finfo(np.float16)


def to_half(graph: Graph) -> Graph:
    """Run in FP16 the arithmetic on the inputs' values. Inputs and outputs keep their dtypes."""
    from_inputs, wide = set(graph.inputs.values()), _wide_nodes(graph)
    halves: dict[Value, Value] = {}
    too_large: list[str] = []

    def halved(g: Graph, x: Value) -> Value:
        if x.dtype != "float32":
            return x
        if x not in halves and x.data is None:
            halves[x] = g.cast(x, "float16")
        elif x not in halves:
            with np.errstate(over="ignore"):
                halves[x] = g.constant(x.data, "float16", f"{x.name} in FP16")
            if (np.isinf(halves[x].array) & np.isfinite(x.array)).any():
                too_large.append(f"{x.name} reaches {np.abs(x.array).max():.3g}")
        return halves[x]

    def convert(g: Graph, node: Node, inputs: list[Value]) -> tuple[Value, ...] | None:
        if node.has(Trait.SHAPE_ONLY) or from_inputs.isdisjoint(node.inputs):
            return None
        from_inputs.update(node.outputs)
        if node.op == "cast":
            dtype = node.attrs["dtype"]
            narrowed = dtype == "float32" != inputs[0].dtype and node not in wide
            return (g.cast(inputs[0], "float16" if narrowed else dtype),)
        if node in wide or (node.has(_NEEDS_NO_ROUNDING) and all(x.dtype != "float16" for x in inputs)):
            widened = [g.cast(x, old.dtype) for x, old in zip(inputs, node.inputs, strict=True)]
            return g.node(node.op, widened, **node.attrs)
        exact = node.fp32_inputs
        converted = [
            g.cast(x, "float32") if position in exact else halved(g, x) for position, x in enumerate(inputs)
        ]
        return g.node(node.op, converted, **node.attrs)

    g = rewrite(graph, convert)
    if too_large:
        raise InputError(listed("These weights are beyond FP16's 65504, so use precision=fp32", too_large))
    g.outputs = {name: g.cast(x, graph.outputs[name].dtype) for name, x in g.outputs.items()}
    g.taps = {name: g.cast(x, graph.taps[name].dtype) for name, x in g.taps.items()}
    return prune(g)


def _wide_nodes(graph: Graph) -> set[Node]:
    """The nodes that stay in FP32: those on integers, on a running state, or on numbers that FP16 lacks."""
    nodes, values = _state_makers(graph), set[Value]()
    for node in graph.nodes:
        exact = node.fp32_inputs
        operands = [x for position, x in enumerate(node.inputs) if position not in exact]
        operands = operands[:1] if node.has(Trait.SIZED_BY_OTHERS) else operands
        if _starts_wide(node, operands) or not values.isdisjoint(operands):
            nodes.add(node)
            if not node.has(Trait.PRODUCT):  # a need for FP32 does not spread through these
                values.update(y for y in node.outputs if y.dtype == "float32")
        values.update(node.outputs[index] for index in node.kind.fp32_outputs)
    return nodes


def _state_makers(graph: Graph) -> set[Node]:
    """The nodes that lead to an input that must be exact."""
    nodes, needed = set(), set[Value]()
    for node in reversed(graph.nodes):
        if not node.has(Trait.PRODUCT | Trait.SHAPE_ONLY) and not needed.isdisjoint(node.outputs):
            nodes.add(node)
            needed.update(x for x in node.inputs if x.dtype in FLOATS)
        needed.update(node.inputs[position] for position in node.fp32_inputs)
    return nodes


def _starts_wide(node: Node, operands: list[Value]) -> bool:
    if node.op == "positions" or (node.op == "cast" and operands[0].dtype in INTEGERS):
        return True  # FP16 holds integers only up to 2048
    constants = [x.data for x in operands if x.data is not None and x.dtype == "float32"]
    return not node.has(Trait.PRODUCT) and any(map(_spoilt_by_half, [*constants, node.attrs.get("value", 0)]))


def _spoilt_by_half(constant: Any) -> bool:
    """Too large, too small, or whole numbers that would change, as a folded `Size` is."""
    finite = np.asarray(constant, np.float32)[np.isfinite(constant)]
    peak = np.abs(finite).max(initial=0)
    if peak > _HALF.max or 0 < peak < _HALF.smallest_normal:
        return True
    return bool((finite == finite.round()).all() and (finite != finite.astype(np.float16)).any())
