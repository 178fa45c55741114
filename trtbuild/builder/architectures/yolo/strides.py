"""How far a detector shrinks its image."""

import math
from fractions import Fraction
from typing import NamedTuple

from trtbuild.builder.graph import Graph, Node, Trait, Value


class _Scale(NamedTuple):
    here: Fraction
    """Pixels for each cell of a feature map."""
    multiple: int
    """The image's side must be a multiple of this, for every map up to here to have whole cells."""


def largest_stride(graph: Graph) -> int:
    """The number that the image's height and width must be multiples of."""
    return math.lcm(*(_multiple(graph, side) for side in range(2)))


def _multiple(graph: Graph, side: int) -> int:
    scales = dict.fromkeys(graph.inputs.values(), _Scale(Fraction(1), 1))
    for node in graph.nodes:
        if found := [scales[x] for x in _maps(node, [x for x in node.inputs if x in scales])]:
            here = found[0].here * _step(node, side)
            multiple = math.lcm(here.numerator, *(scale.multiple for scale in found))
            scales.update(dict.fromkeys(node.outputs, _Scale(here, multiple)))
    return math.lcm(*(scales[y].multiple for y in graph.outputs.values() if y in scales))


def _maps(node: Node, operands: list[Value]) -> list[Value]:
    """An operand that is broadcast, such as a squeeze-excite gate, says nothing about the result's cells."""
    if not node.has(Trait.ELEMENTWISE):
        return operands
    return [x for x in operands if x.profile.opt == node.outputs[0].profile.opt] or operands


def _step(node: Node, side: int) -> Fraction:
    if window := node.window:
        return Fraction(window.strides[side]) ** (-1 if window.scatters else 1)
    if node.op == "resize":
        return Fraction(1, node.attrs["factors"][side])
    return Fraction(node.attrs["steps"][2 + side] if len(node.attrs.get("steps", ())) == 4 else 1)
