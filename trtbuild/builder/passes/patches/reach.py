"""Which of a node's input pixels its output pixels depend on, one axis at a time."""

from collections.abc import Mapping
from typing import NamedTuple

from trtbuild.builder.graph import Graph, Node, Trait, Value

Span = tuple[int, int]
"""From the first pixel to just after the last."""
Axes = tuple[int, int]
"""Where a tensor has its height and its width."""


class Reach(NamedTuple):
    """Output y reads `extent` pixels from y * stride - pad on. If it `scatters`, input y writes them."""

    length: int
    """Of the whole input."""
    extent: int = 1
    stride: int = 1
    pad: int = 0
    scatters: bool = False

    def needs(self, wanted: Span) -> Span:
        """The real input pixels that `wanted` is made from."""
        first, end = self._sources(wanted)
        return max(first, 0), min(end, self.length)

    def overhang(self, wanted: Span) -> tuple[int, int]:
        """The padding before and after those pixels."""
        first, end = self._sources(wanted)
        return max(-first, 0), max(end - self.length, 0)

    def makes(self, wanted: Span) -> Span:
        """What comes out of those pixels: `wanted`, or more."""
        if self.scatters:
            return self._covered(self.needs(wanted))
        # Outputs that see only padding are made together with one that sees a pixel.
        last_real = (self.length - 1 + self.pad) // self.stride
        first_real = -((self.extent - 1 - self.pad) // self.stride)
        return min(wanted[0], last_real), max(wanted[1], first_real + 1)

    def _sources(self, wanted: Span) -> Span:
        if not self.scatters:
            return self._covered(self.makes(wanted))
        # A kernel shorter than its stride leaves gaps, which take the input on each side.
        start, last = wanted[0] + self.pad, wanted[1] - 1 + self.pad
        ends = [(n // self.stride, -((self.extent - 1 - n) // self.stride)) for n in (start, last)]
        return min(ends[0]), max(ends[1]) + 1

    def _covered(self, span: Span) -> Span:
        return span[0] * self.stride - self.pad, (span[1] - 1) * self.stride - self.pad + self.extent


class Read(NamedTuple):
    """How a node reads one operand."""

    axes: Axes
    reaches: tuple[Reach | None, ...]
    """Down and across. `None` takes all of that axis, which is broadcast."""


class Geometry(NamedTuple):
    axes: Axes
    """Of the node's output."""
    reads: dict[int, Read]
    """By position. The other operands are weights."""


def input_axes(graph: Graph) -> dict[Value, Axes]:
    """NCHW or NHWC, as the first window that reads each input sees it."""
    axes: dict[Value, Axes] = {}
    for node in reversed(graph.nodes):
        if window := node.window:
            axes[node.inputs[0]] = window.axes
        elif found := axes.get(node.outputs[0]):
            order = node.attrs["order"] if node.op == "transpose" else range(4)
            axes.update({x: (order[found[0]], order[found[1]]) for x in node.inputs if x.rank == 4})
    return {x: axes[x] for x in graph.inputs.values() if x in axes}


def geometry(node: Node, axes: Mapping[Value, Axes]) -> Geometry | None:
    """`None` if `node` cannot run on tiles. `axes` has the feature maps that are known so far."""
    maps = {index: x for index, x in enumerate(node.inputs) if x in axes}
    if len({axes[x] for x in maps.values()}) != 1 or node.outputs[0].rank != 4:
        return None
    own, (x, *_), y = axes[next(iter(maps.values()))], node.inputs, node.outputs[0]
    if node.has(Trait.ELEMENTWISE) or (node.op in ("concat", "softmax") and node.axis not in own):
        return Geometry(own, {index: _aligned(operand, y, own) for index, operand in enumerate(node.inputs)})
    if list(maps) != [0] or (reaches := _reaches(node, own)) is None:
        return None
    order = node.attrs["order"] if node.op == "transpose" else range(x.rank)
    return Geometry((order.index(own[0]), order.index(own[1])), {0: Read(own, reaches)})


def _aligned(x: Value, y: Value, axes: Axes) -> Read:
    """Broadcasting lines up the last axes."""
    own = axes[0] - y.rank + x.rank, axes[1] - y.rank + x.rank
    spans = [axis >= 0 and x.shape[axis] == y.shape[whole] for axis, whole in zip(own, axes, strict=True)]
    return Read(own, tuple(Reach(x.shape[own[i]]) if spans[i] else None for i in range(2)))


def _reaches(node: Node, axes: Axes) -> tuple[Reach, ...] | None:
    op, attrs = node.op, node.attrs
    size = [node.inputs[0].shape[axis] for axis in axes]
    if window := node.window:
        settings = zip(size, window.spans, window.strides, window.pads_for(size), strict=False)
        return tuple(Reach(*own, window.scatters) for own in settings) if axes == window.axes else None
    if op == "pad":
        return tuple(Reach(size[i], pad=attrs["before"][axes[i]]) for i in range(2))
    if op == "crop":
        return tuple(Reach(size[i], 1, attrs["steps"][axes[i]], -attrs["before"][axes[i]]) for i in range(2))
    if op == "slice" and attrs["axis"] in axes:
        if attrs.get("step", 1) < 1:
            return None
        picked = 1, attrs.get("step", 1), -attrs["start"]
        return tuple(
            Reach(size[i], *picked) if axes[i] == attrs["axis"] else Reach(size[i]) for i in range(2)
        )
    along_channels = node.has(Trait.REDUCES) and node.axis not in axes
    return tuple(map(Reach, size)) if op in ("slice", "transpose") or along_channels else None
