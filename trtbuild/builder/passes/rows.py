"""Whether separate requests may share a batch."""

from trtbuild.builder.graph import Graph, Node, Value


def rows_are_independent(graph: Graph) -> bool:
    """True only if row i of each output depends on row i of the inputs alone. Takes a lowered graph."""
    batches = {_batch(x) for x in graph.inputs.values()}
    if len(batches) != 1 or len(set(batch := batches.pop())) < 2 or batch[0] != 1:
        return False
    batched = set(graph.inputs.values())
    read_whole = {x for node in graph.nodes if not _picks_a_side(node) for x in node.inputs}
    for node in graph.nodes:
        own = [x in batched for x in node.inputs]
        if not any(own) or (node.op == "positions" and node.attrs["axis"] != 0):
            continue
        if node.op == "shape" and node.outputs[0] not in read_whole:
            continue
        if not node.kind.keeps_rows(node, own) or any(_batch(y) != batch for y in node.outputs):
            return False
        batched.update(node.outputs)
    return batched.issuperset(graph.outputs.values())


def _picks_a_side(node: Node) -> bool:
    """Of a shape, it takes one size that is not the batch."""
    return bool(node.op == "slice" and node.attrs["start"] > 0 and node.attrs["size"] == 1)


def _batch(x: Value) -> tuple[int, ...]:
    return tuple(shape[0] for shape in x.profile if shape)
