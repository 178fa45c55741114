"""Fewer kernels for the same convolutions and activations."""

from collections import defaultdict

import numpy as np

from trtbuild.builder.graph import Graph, Node, Trait, Value, prune, rewrite


def activated_convs(graph: Graph) -> dict[Node, Node]:
    """For each activation that alone reads a convolution with stored weights, that convolution."""
    uses = graph.with_taps().uses()
    return {
        node: conv
        for node in graph.nodes
        if node.has(Trait.ACTIVATION) and (conv := graph.producer(node.inputs[0]))
        if conv.op == "conv" and conv.inputs[1].data is not None and uses[conv.outputs[0]] == 1
    }


def fusable_silu(graph: Graph) -> Graph:
    """SiLU as h (1 + tanh h), with h = x / 2, which TensorRT fuses into the convolution.

    One that a shortcut is added to stays as it is: fused, that can be silently wrong (TensorRT's issue 4854).
    """
    added = {x for node in graph.nodes if node.op == "add" for x in node.inputs}
    convs = activated_convs(graph)
    silus = {node for node in convs if node.op == "silu" and node.outputs[0] not in added}

    def spell_out(g: Graph, node: Node, inputs: list[Value]) -> list[Value] | None:
        if node not in silus or not (conv := g.producer(inputs[0])):
            return None
        halved = [g.constant(w.array / 2, w.dtype, f"{w.name} halved") for w in conv.inputs[1:]]
        half = g.op("conv", conv.inputs[0], *halved, **conv.attrs)
        return [g.mul(half, g.add(g.op("tanh", half), 1))]

    return prune(rewrite(graph, spell_out)) if silus else graph


def merge_siblings(graph: Graph) -> Graph:
    """Like convolutions of one tensor, which start a head's branches, become one with all their filters."""
    # Each branch then reads a view. Only a convolution may, because a view as a shortcut meets issue 4854.
    read_otherwise = {x for node in graph.nodes if node.op != "conv" for x in node.inputs}
    convs, groups = activated_convs(graph), defaultdict[object, list[Node]](list)
    for node, conv in convs.items():
        if conv.all_attrs["groups"] == 1 and node.outputs[0] not in read_otherwise:
            kind = repr((conv.all_attrs, node.op, node.all_attrs)), conv.inputs[1].shape[1:], len(conv.inputs)
            groups[conv.inputs[0], kind].append(node)
    siblings = {node: group for group in groups.values() if len(group) > 1 for node in group}
    parts: dict[Node, Value] = {}

    def merge(g: Graph, node: Node, inputs: list[Value]) -> list[Value] | None:
        if node not in siblings or not (conv := g.producer(inputs[0])):
            return None
        if node not in parts:
            stored = zip(*(convs[each].inputs[1:] for each in siblings[node]), strict=True)
            joined = [g.constant(np.concatenate([w.array for w in own])) for own in stored]
            whole, start = g.op(node.op, g.op("conv", conv.inputs[0], *joined, **conv.attrs), **node.attrs), 0
            for each in siblings[node]:
                parts[each] = g.slice(whole, 1, start, each.outputs[0].shape[1])
                start += parts[each].shape[1]
        return [parts[node]]

    return prune(rewrite(graph, merge)) if siblings else graph
