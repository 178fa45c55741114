"""Walk an ONNX graph: its subgraphs, its constants, and what depends on what."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx

_SEE_ONLY_SHAPES = ("Shape", "Size")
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


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [entry.g for entry in node.attribute if entry.HasField("g")]


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for each in all_graphs(graph) for node in each.node]


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and the names that its subgraphs use."""
    inner = [name for graph in subgraphs(node) for each in graph.node for name in reads(each)]
    return [name for name in (*node.input, *inner) if name]


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Put each node after those that it reads, as ONNX requires and some FP16 converters do not."""
    for inner in (inner for node in graph.node for inner in subgraphs(node)):
        sort_nodes(inner)
    maker = {name: index for index, node in enumerate(graph.node) for name in node.output}
    sources = {i: [maker[name] for name in reads(node) if name in maker] for i, node in enumerate(graph.node)}
    if all(source < index for index, own in sources.items() for source in own):
        return
    with suppress(CycleError):  # ONNX's checker names it
        nodes = [graph.node[index] for index in TopologicalSorter(sources).static_order()]
        ordered = onnx.GraphProto(node=nodes)
        graph.ClearField("node")
        graph.node.extend(ordered.node)


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def label(node: onnx.NodeProto) -> str:
    return f"{node.op_type[:80]} (node {(node.name or next(iter(node.output), ''))[:80]!r})"


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    found = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and (tensor := attribute(node, "value")) is not None:
            found[node.output[0]] = tensor
    return found


def downstream(
    graph: onnx.GraphProto, names: Iterable[str], passes: Callable[[onnx.NodeProto], bool] = lambda _: True
) -> set[str]:
    """`names`, and every tensor that is computed from them by nodes for which `passes` holds."""
    reached = set(names)
    for node in graph.node:
        if passes(node) and not reached.isdisjoint(reads(node)):
            reached.update(filter(None, node.output))
            for inner in subgraphs(node):
                carried = inner.input[2:] if node.op_type == "Loop" else inner.input  # not its counter
                reached |= downstream(inner, reached.union(x.name for x in carried), passes)
    return reached


def from_input_values(graph: onnx.GraphProto) -> set[str]:
    """The tensors that depend on what the inputs hold, and not just on their shapes."""
    return downstream(graph, (x.name for x in graph.input), lambda node: node.op_type not in _SEE_ONLY_SHAPES)


def sized_by_data(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes whose results have a shape that the inputs' shapes do not settle."""
    data = from_input_values(graph)
    return [node for node in all_nodes(graph) if not data.isdisjoint(_deciders(node))]


def _deciders(node: onnx.NodeProto) -> list[str]:
    if node.op_type == "Loop":
        stacks_results = len(node.output) > len(node.input) - 2
        return [*node.input[:2], *(y.name for y in subgraphs(node)[0].output[:1])] if stacks_results else []
    if node.op_type == "If":
        shapes = {
            tuple(tuple(side.dim_value for side in y.type.tensor_type.shape.dim) for y in branch.output)
            for branch in subgraphs(node)
        }
        return list(node.input) if len(shapes) > 1 else []
    places = (1,) if node.op_type.startswith("Reduce") else _SIZED_BY.get(node.op_type, ())
    return [name for place, name in enumerate(node.input) if place in places]
