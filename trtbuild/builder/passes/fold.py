"""Compute at build time what does not depend on the input."""

import math
from typing import Any

import numpy as np

from trtbuild.builder.graph import Graph, Node, Value, expand, prune, rewrite
from trtbuild.builder.passes.branches import merge_branches

_LARGEST_FOLDED = 1 << 24  # elements; a larger result is cheaper to compute than to store
_LARGEST_HALF = float(np.finfo(np.float16).max)


def fold_constants(graph: Graph) -> Graph:
    def fold(g: Graph, node: Node, inputs: list[Value]) -> list[Value] | None:
        if node.op == "positions" and (size := inputs[0].shape[node.attrs["axis"]]) != -1:
            return [g.constant(np.arange(size), "float32")]
        if node.op == "shape" and inputs[0].is_static:
            return [g.constant(inputs[0].shape, "int32")]
        if any(x.data is None for x in inputs) or math.prod(node.outputs[0].profile.max) > _LARGEST_FOLDED:
            return None
        if node.kind.compute and node.kind.folds(node):
            return [g.constant(node.kind.compute(*(x.data for x in inputs), **node.attrs))]
        return None

    with np.errstate(all="ignore"):  # verification reports what is not finite
        return prune(rewrite(graph, fold))


def fold_batch_norm(graph: Graph) -> Graph:
    graph = merge_branches(expand(graph, lambda node: node.op == "batch_norm"))
    # Only image models have taps. Their stored 8-bit scales go by tensors' names, which this would change.
    return graph if graph.taps else _fold_channel_arithmetic(graph)


def _fold_channel_arithmetic(graph: Graph) -> Graph:
    """A bias, or a BatchNorm spelt out: arithmetic between a convolution and one constant for each channel."""
    uses = graph.uses()

    def fold(g: Graph, node: Node, inputs: list[Value]) -> list[Value] | None:
        if node.op not in ("add", "sub", "mul", "div"):
            return None
        side = int(inputs[0].data is not None)
        x, constant, conv = inputs[side], inputs[1 - side], g.producer(inputs[side])
        is_only_reader = uses[node.inputs[side]] == 1
        if not conv or conv.op not in ("conv", "deconv") or not is_only_reader or constant.data is None:
            return None
        (source, weight, *bias), channels = conv.inputs, x.shape[1]
        if (1,) * (4 - constant.rank) + constant.shape not in ((1, 1, 1, 1), (1, channels, 1, 1)):
            return None
        values = np.broadcast_to(constant.data.ravel(), channels).astype(np.float64)
        ones, zeros = np.ones(channels), np.zeros(channels)
        gain, term = {
            "add": (ones, values),
            "sub": (-ones, values) if side else (ones, -values),
            "mul": (values, zeros),
            "div": (1 / values, zeros),
        }[node.op]
        scales = bool((gain != 1).any())
        if (node.op == "div" and side) or (scales and weight.data is None):
            return None
        offset = g.constant((bias[0].array if bias else 0) * gain + term, x.dtype, f"{g.scope} as bias")
        if scales:
            weight = g.constant(_scaled(conv, gain), x.dtype, f"{g.scope} as filter")
        # What FP16 cannot hold stays a layer of its own, which can run in FP32.
        if not all(w.data is None or np.abs(w.data).max() <= _LARGEST_HALF for w in (weight, offset)):
            return None
        g.scope = conv.scope
        return [g.op(conv.op, source, weight, offset, **conv.attrs)]

    with np.errstate(all="ignore"):
        return prune(rewrite(graph, fold))


def _scaled(conv: Node, gain: Any) -> Any:
    """The filters, times one gain for each output channel."""
    weight, groups = conv.inputs[1].array, conv.attrs.get("groups", 1)
    if conv.op == "conv":
        return weight * gain[:, None, None, None]
    grouped = weight.reshape(groups, -1, *weight.shape[1:])
    return (grouped * gain.reshape(groups, 1, -1, 1, 1)).reshape(weight.shape)
