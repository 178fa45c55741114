"""The layers that run on tiles, and the part of each tensor that each tile holds."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from trtbuild.builder.graph import Graph, Node, Value
from trtbuild.builder.graph.liveness import Layer, live_bytes, tensor_bytes
from trtbuild.builder.passes.patches.reach import Geometry, Span

Band = dict[Value, Span]
"""For one row or one column of tiles, each tensor's pixels along that axis."""


class Stage:
    """The first `count` of `layers`."""

    def __init__(
        self,
        graph: Graph,
        layers: Sequence[Layer],
        count: int,
        geometries: Mapping[Node, Geometry],
        grid: tuple[int, int],
    ) -> None:
        self.graph, self.grid, self.geometries = graph, grid, geometries
        self.layers, self.rest = layers[:count], layers[count:]
        self.nodes = [node for layer in self.layers for node in layer.nodes]
        self.axes = {node.outputs[0]: geometries[node].axes for node in self.nodes}
        read_later = {x for node in graph.nodes if node.outputs[0] not in self.axes for x in node.inputs}
        read_later |= {*graph.outputs.values(), *graph.taps.values()}
        self.results = [y for y in self.axes if y in read_later]
        """The tensors that cross the cut, and so are put together."""
        self.whole_casts = [node for node in self.nodes if node.inputs[0].dtype == "uint8"]
        """TensorRT cannot slice uint8, so such an input is converted once, before the tiles."""

    def length(self, x: Value, side: int) -> int:
        """`side` is 0 for the height and 1 for the width."""
        return x.shape[self.axes[x][side]]

    def fills_grid(self) -> bool:
        return all(self.length(y, side) >= self.grid[side] for y in self.results for side in (0, 1))

    def share(self, y: Value, side: int, index: int) -> Span:
        """The part of a result that one row or column of tiles supplies."""
        length, count = self.length(y, side), self.grid[side]
        return length * index // count, length * (index + 1) // count

    @cached_property
    def bands(self) -> list[list[Band]]:
        """The rows, then the columns."""
        return [[self._band(side, index) for index in range(self.grid[side])] for side in (0, 1)]

    def _band(self, side: int, index: int) -> Band:
        band = {y: self.share(y, side, index) for y in self.results}
        for node in reversed(self.nodes):
            for position, read in self.geometries[node].reads.items():
                if (x := node.inputs[position]) in self.axes:
                    reach = read.reaches[side]
                    first, end = reach.needs(band[node.outputs[0]]) if reach else (0, 1)
                    others = band.get(x, (first, end))
                    band[x] = min(first, others[0]), max(end, others[1])
        return band

    def extra_multiply_adds(self) -> float:
        """What the halos cost. An estimate for choosing the cut, as `peak_bytes` is: it makes no graph."""
        extra = 0.0
        for node in self.nodes:
            if whole := node.multiply_adds:
                scatters = node.window and node.window.scatters
                x = node.inputs[0] if scatters and node.inputs[0] in self.axes else node.outputs[0]
                extra += whole * (sum(self._parts(x, 0)) * sum(self._parts(x, 1)) - 1)
        return extra

    def peak_bytes(self) -> int:
        """While the largest tile runs beside the finished ones, or while they are joined."""

        def in_a_tile(x: Value) -> int:
            return round(tensor_bytes(self.graph, x) * max(self._parts(x, 0)) * max(self._parts(x, 1)))

        results = [tensor_bytes(self.graph, y) for y in self.results]
        finished = sum(results) - sum(results) // (self.grid[0] * self.grid[1])
        converted = sum(tensor_bytes(self.graph, node.outputs[0]) for node in self.whole_casts)
        running = converted + finished + max(live_bytes(self.layers, (), in_a_tile))
        return max(running, sum(results) + max(results))

    def _parts(self, x: Value, side: int) -> list[float]:
        return [(band[x][1] - band[x][0]) / self.length(x, side) for band in self.bands[side]]
