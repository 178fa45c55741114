"""Where Q/DQ pairs go, so that TensorRT fuses them into 8-bit convolutions.

A pair goes before each 8-bit convolution. TensorRT moves its Q back through the ops that only copy or pick
values, into the convolutions that made them, provided that every reader of those values has the same scale.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set

from trtbuild.builder.graph import Graph, Node, Trait, Value, prune, rewrite
from trtbuild.builder.passes.filters import round_filters
from trtbuild.core.errors import InputError

_FEWEST_CHANNELS = 8


def convolutions(graph: Graph) -> dict[str, Node]:
    """By a name that does not depend on the build options."""
    named, seen = {}, Counter[str]()
    for node in graph.nodes:
        if node.op in ("conv", "quantized_conv"):
            seen[node.scope] += 1
            named[node.scope if seen[node.scope] == 1 else f"{node.scope}#{seen[node.scope]}"] = node
    return named


def quantizable(graph: Graph, format: str) -> dict[str, Node]:
    """The convolutions that TensorRT has 8-bit kernels for, less the head's last."""
    ends = [*graph.outputs.values(), *graph.taps.values()]
    last = _upstream(graph, ends, lambda node: node.op != "conv" and not node.has(Trait.SHAPE_ONLY))
    inner = {name: node for name, node in convolutions(graph).items() if node.outputs[0] not in last}
    return {
        name: node
        for name, node in inner.items()
        if has_kernel(node.inputs[1].shape, node.attrs.get("groups", 1), format)
    }


def has_kernel(weight: Sequence[int], groups: int, format: str) -> bool:
    """Whether TensorRT can run a convolution with a weight of this shape in `format`."""
    filters, group_channels, *kernel = weight
    if group_channels * groups < _FEWEST_CHANNELS:  # the image itself
        return False
    if format == "fp8":
        return groups == 1 and math.prod(kernel) <= 32 and filters % 16 == group_channels % 16 == 0
    depthwise = group_channels == 1 and filters == groups
    return groups == 1 or depthwise or group_channels % 4 == filters // groups % 4 == 0


def _upstream(graph: Graph, values: Iterable[Value], through: Callable[[Node], bool]) -> set[Value]:
    """`values`, and every tensor that leads to them through such nodes alone."""
    found = set(values)
    for node in reversed(graph.nodes):
        if through(node) and not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


def _origins(graph: Graph, values: Iterable[Value]) -> set[Value]:
    """`values`, and every tensor that they hold copies from."""
    return _upstream(graph, values, lambda node: node.has(Trait.COMMUTES))


def scale_groups(graph: Graph, layers: Mapping[str, Node]) -> list[list[str]]:
    """`layers`, grouped so that those which read any of the same values can have one scale."""
    return overlapping({name: _origins(graph, node.inputs[:1]) for name, node in layers.items()})


def overlapping(sets: Mapping[str, Set[Hashable]]) -> list[list[str]]:
    """The names, grouped so that no two groups' sets have a member in common."""
    groups: list[tuple[list[str], Set[Hashable]]] = []
    for name in sets:
        names, values = [name], sets[name]
        for group in [group for group in groups if not values.isdisjoint(group[1])]:
            groups.remove(group)
            names, values = group[0] + names, group[1] | values
        groups.append((names, values))
    return [names for names, _ in groups]


def quantize(graph: Graph, format: str, scales: Mapping[str, float]) -> Graph:
    """Make 8-bit the convolutions that `scales` names. It holds the scale of each one's input."""
    named = convolutions(graph)
    if unknown := [name for name in scales if name not in named]:
        raise InputError(
            f"There is a scale for {unknown[0][:80]!r}, which is not a convolution of this model. "
            "Build again with calibration images."
        )
    layers = {named[name] for name in scales}
    scale_of = {named[name].inputs[0]: scale for name, scale in scales.items()}
    stored_in_8_bits = _origins(graph, scale_of)
    pairs: dict[Value, Value] = {}

    def rounded(g: Graph, old: Value, new: Value) -> Value:
        if old not in pairs:
            pairs[old] = g.op("quantize", new, format=format, scale=scale_of[old])
        return pairs[old]

    def convert(g: Graph, node: Node, inputs: list[Value]) -> list[Value] | None:
        if node in layers:
            x, weight, *bias = inputs
            filters, own_scales = round_filters(weight.array, format)
            operands = rounded(g, node.inputs[0], x), g.constant(filters, name=f"{weight.name} in {format}")
            attrs = {"format": format, "scales": tuple(own_scales.tolist()), **node.attrs}
            return [g.op("quantized_conv", *operands, *bias, **attrs)]
        if node.op == "add" and node.outputs[0] in stored_in_8_bits:
            # A convolution that absorbs a residual sum can write 8 bits only if the shortcut has 8 too.
            for shortcut, branch in ((0, 1), (1, 0)):
                if node.inputs[shortcut] in scale_of and _maker(graph, node.inputs[branch]) in layers:
                    return [g.add(inputs[branch], rounded(g, node.inputs[shortcut], inputs[shortcut]))]
        return None

    return prune(rewrite(graph, convert))


def _maker(graph: Graph, x: Value) -> Node | None:
    """The node that made `x`, looking through an activation."""
    node = graph.producer(x)
    return graph.producer(node.inputs[0]) if node and node.has(Trait.ACTIVATION) else node
