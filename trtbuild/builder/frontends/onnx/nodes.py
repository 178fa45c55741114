"""Walk an ONNX graph: its subgraphs, its constants, and what depends on what."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

_SEE_ONLY_SHAPES = ("Shape", "Size")
_KEEP_VALUES, _MOST_STEPS = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear"), 32
_CHOICES = (
    "ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual",
    "Round", "Sign", "TopK",
)  # fmt: skip
# For each op, the inputs whose values decide the shape of its result.
_SIZED_BY = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
    "NonZero": (0,),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Squeeze": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Unsqueeze": (1,),
    "Upsample": (1,),
}


def names(values: Iterable[ir.Value | None]) -> list[str]:
    """Of those that are not left out. Names outlast the copies and the rewriting of a model."""
    return [x.name for x in values if x and x.name]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [entry.as_graph() for entry in node.attributes.values() if entry.type == ir.AttributeType.GRAPH]


def reads(node: ir.Node) -> list[str]:
    """Its inputs, and the names that its subgraphs use."""
    inner = (each for graph in subgraphs(node) for each in graph.all_nodes())
    return names(x for each in (node, *inner) for x in each.inputs)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def maker(x: ir.Value | None, through: Sequence[str] = ()) -> ir.Node | None:
    """The node that computes `x`, looking back past casts, quantisation and the first input of `through`."""
    node = x.producer() if x else None
    for _ in range(_MOST_STEPS):  # an unchecked graph may have a cycle
        if not (node and node.op_type in (*_KEEP_VALUES, *through) and node.inputs and node.inputs[0]):
            break
        node = node.inputs[0].producer()
    return node


def label(node: ir.Node) -> str:
    return f"{node.op_type[:80]} (node {(node.name or next(iter(names(node.outputs)), ''))[:80]!r})"


def constants(graph: ir.Graph) -> dict[str, ir.TensorProtocol]:
    found = {name: x.const_value for name, x in graph.initializers.items()}
    found |= {
        y: attribute(node, "value")
        for node in graph
        if node.op_type == "Constant"
        for y in names(node.outputs)
    }
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def downstream(
    graph: ir.Graph, start: Iterable[str], passes: Callable[[ir.Node], bool] = lambda _: True
) -> set[str]:
    """`start`, and every tensor that is computed from them by nodes for which `passes` holds."""
    reached = set(start)
    for node in graph:
        if passes(node) and not reached.isdisjoint(reads(node)):
            reached.update(names(node.outputs))
            for inner in subgraphs(node):
                carried = inner.inputs[2:] if node.op_type == "Loop" else inner.inputs  # not its counter
                reached |= downstream(inner, reached.union(names(carried)), passes)
    return reached


def from_input_values(graph: ir.Graph) -> set[str]:
    """The tensors that depend on what the inputs hold, and not just on their shapes."""
    return downstream(graph, names(graph.inputs), lambda node: node.op_type not in _SEE_ONLY_SHAPES)


def after_a_choice(graph: ir.Graph, dtypes: Mapping[str, ir.DataType], *, quantising: bool) -> set[str]:
    """The tensors that jump when a floating-point value moves a little. With `quantising`, by one level counts."""
    kinds = (*_CHOICES, "QuantizeLinear") if quantising else _CHOICES
    floats = {
        x for x in from_input_values(graph) if dtypes.get(x) in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    }
    choices = [node for node in graph if node.op_type in kinds and not floats.isdisjoint(reads(node))]
    # TopK's values move smoothly. Only its indices jump.
    return downstream(graph, names(node.outputs[-1] for node in choices))


def sized_by_data(graph: ir.Graph) -> list[ir.Node]:
    """The nodes whose results have a shape that the inputs' shapes do not settle."""
    data = from_input_values(graph)
    return [node for node in graph.all_nodes() if not data.isdisjoint(names(_deciders(node)))]


def _deciders(node: ir.Node) -> Sequence[ir.Value | None]:
    if node.op_type == "Loop":
        stacks_results = len(node.outputs) > len(node.inputs) - 2
        return [*node.inputs[:2], *subgraphs(node)[0].outputs[:1]] if stacks_results else []
    if node.op_type == "If":
        shapes = {
            tuple(tuple(n if isinstance(n, int) else 0 for n in y.shape or ()) for y in branch.outputs)
            for branch in subgraphs(node)
        }
        return node.inputs if len(shapes) > 1 else []
    places = (1,) if node.op_type.startswith("Reduce") else _SIZED_BY.get(node.op_type, ())
    return [x for place, x in enumerate(node.inputs) if place in places]
