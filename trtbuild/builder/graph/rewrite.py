"""The one traversal that every pass shares."""

from collections.abc import Callable, Sequence

from trtbuild.builder.graph.core import Graph, Node, Value

NodeRule = Callable[[Graph, Node, list[Value]], Sequence[Value] | None]
InputRule = Callable[[Graph, Value], Value]


def keep_input(g: Graph, old: Value) -> Value:
    return g.input(old.name, old.dtype, old.profile)


def rewrite(graph: Graph, rule: NodeRule | None = None, input_rule: InputRule = keep_input) -> Graph:
    """Copy `graph` node by node. Shapes follow any change.

    `rule` gets the new graph, an old node, and that node's inputs in the new graph. It returns the values
    that replace the node's outputs, or `None` to keep the node.
    """
    g = Graph(graph.ops)
    moved = {old: input_rule(g, old) for old in graph.inputs.values()}

    def move(old: Value) -> Value:
        if old not in moved:
            moved[old] = g.copy_constant(old)
        return moved[old]

    for node in graph.nodes:
        g.scope = node.scope
        inputs = [move(x) for x in node.inputs]
        outputs = rule(g, node, inputs) if rule else None
        if outputs is None:
            outputs = g.copy_node(node, inputs)
        moved.update(zip(node.outputs, outputs, strict=True))
    g.outputs = {name: move(x) for name, x in graph.outputs.items()}
    g.taps = {name: move(x) for name, x in graph.taps.items()}
    return g


def expand(graph: Graph, chosen: Callable[[Node], object]) -> Graph:
    """Write each chosen node in other ops, as its record says."""
    if not any(map(chosen, graph.nodes)):
        return graph

    def rule(g: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        return node.kind.expand(g, node, inputs) if node.kind.expand and chosen(node) else None

    return prune(rewrite(graph, rule))


def prune(graph: Graph) -> Graph:
    """Drop, in place, the nodes that no output or tap needs."""
    needed = {*graph.outputs.values(), *graph.taps.values()}
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    graph.nodes = kept[::-1]
    return graph
