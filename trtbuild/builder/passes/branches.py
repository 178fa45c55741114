"""Reparameterisation: the sum of two convolutions of one tensor is one convolution."""

import numpy as np

from trtbuild.builder.graph import Graph, Node, Value, prune, rewrite


def merge_branches(graph: Graph) -> Graph:
    """BatchNorm must be folded first."""
    if not any(_branches(graph, node, list(node.inputs)) for node in graph.nodes):
        return graph
    uses = graph.with_taps().uses()

    def merge(g: Graph, node: Node, inputs: list[Value]) -> list[Value] | None:
        if not (found := _branches(g, node, inputs)) or any(uses[x] > 1 for x in node.inputs):
            return None
        large, small = found
        (x, weight, *_), dtype = large.inputs, node.outputs[0].dtype
        top, left, bottom, right = _margins(large, small)
        summed = weight.array + np.pad(small.inputs[1].array, [(0, 0), (0, 0), (top, bottom), (left, right)])
        biases = [bias.array for conv in found for bias in conv.inputs[2:]]
        g.scope = large.scope
        merged = [g.constant(summed, dtype, f"{weight.name} merged")]
        merged += [g.constant(sum(biases), dtype, f"{g.scope} merged bias")] if biases else []
        return [g.op("conv", x, *merged, **large.attrs)]

    return prune(rewrite(graph, merge))


def _branches(g: Graph, node: Node, inputs: list[Value]) -> tuple[Node, Node] | None:
    """The convolutions that `node` adds, if the second's window lies within the first's."""
    if node.op != "add":
        return None
    convs = [conv for conv in map(g.producer, inputs) if conv and conv.op == "conv" and _is_plain(conv)]
    if len(convs) != 2 or convs[0].inputs[0] is not convs[1].inputs[0]:
        return None
    small, large = sorted(convs, key=lambda conv: conv.inputs[1].shape[2:])
    (one, few), (other, many) = ((conv.all_attrs, conv.inputs[1].shape) for conv in (small, large))
    top, left, bottom, right = margins = _margins(large, small)
    grown = (*few[:2], few[2] + top + bottom, few[3] + left + right)
    fits = min(margins) >= 0 and grown == many and tuple(one["strides"]) == tuple(other["strides"])
    return (large, small) if fits else None


def _is_plain(conv: Node) -> bool:
    attrs = conv.all_attrs
    return conv.inputs[1].data is not None and attrs["pads"] != "same" and tuple(attrs["dilations"]) == (1, 1)


def _margins(large: Node, small: Node) -> list[int]:
    return [a - b for a, b in zip(large.all_attrs["pads"], small.all_attrs["pads"], strict=True)]
