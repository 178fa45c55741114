"""Write a stage out once for each tile. Every copy reads the same weights and scales."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from trtbuild.builder.graph import Graph, Node, Trait, Value
from trtbuild.builder.graph.rewrite import keep_input
from trtbuild.builder.passes.patches.reach import Axes, Reach, Span
from trtbuild.builder.passes.patches.stage import Band, Stage


class Tiled(NamedTuple):
    graph: Graph
    layer_numbers: dict[Node, int]
    """Which layer of the whole graph each node does the work of. Joining counts as the stage's last."""


class _Piece(NamedTuple):
    value: Value
    origin: tuple[int, int] = (0, 0)
    """Its top left corner in the whole tensor."""


def tile(stage: Stage) -> Tiled:
    return _Tiler(stage).run()


class _Tiler:
    def __init__(self, stage: Stage) -> None:
        self.stage, self.g = stage, Graph(stage.graph.ops)
        self.whole = {x: keep_input(self.g, x) for x in stage.graph.inputs.values()}
        self.numbers: dict[Node, int] = {}

    def run(self) -> Tiled:
        g, stage = self.g, self.stage
        rows = [
            self._joined([self._tile(row, column) for column in range(stage.grid[1])], side=1)
            for row in range(stage.grid[0])
        ]
        self.whole |= self._joined(rows, side=0)
        for number, layer in enumerate(stage.rest, len(stage.layers) + 1):
            self._copy(layer.nodes)
            self._credit(number)
        done = {node for layer in (*stage.layers, *stage.rest) for node in layer.nodes}
        self._copy([node for node in stage.graph.nodes if node not in done])  # these make only taps
        g.outputs = {name: self._moved(y) for name, y in stage.graph.outputs.items()}
        g.taps = {name: self._moved(y) for name, y in stage.graph.taps.items()}
        return Tiled(g, self.numbers)

    def _copy(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.g.scope = node.scope
            made = self.g.copy_node(node, [self._moved(x) for x in node.inputs])
            self.whole.update(zip(node.outputs, made, strict=True))

    def _tile(self, row: int, column: int) -> dict[Value, Value]:
        """This tile's share of each result."""
        stage, pieces = self.stage, dict[Value, _Piece]()
        bands = stage.bands[0][row], stage.bands[1][column]
        for number, layer in enumerate(stage.layers, 1):
            for node in layer.nodes:
                self.g.scope = f"{node.scope}/tile {row},{column}"
                pieces[node.outputs[0]] = self._run(node, bands, pieces)
            self._credit(number)
        return {
            y: self._part(pieces[y], stage.axes[y], (stage.share(y, 0, row), stage.share(y, 1, column)))
            for y in stage.results
        }

    def _run(self, node: Node, bands: Sequence[Band], pieces: dict[Value, _Piece]) -> _Piece:
        if node in self.stage.whole_casts:
            (y,) = node.outputs
            if y not in self.whole:
                self.whole[y] = self.g.cast(self._moved(node.inputs[0]), y.dtype)
            return _Piece(self.whole[y])
        axes, reads = self.stage.geometries[node]
        wanted = [band[node.outputs[0]] for band in bands]
        operands = []
        for position, x in enumerate(node.inputs):
            piece = pieces.get(x) or _Piece(self._moved(x))
            if read := reads.get(position):
                spans = [
                    reach and reach.needs(span) for reach, span in zip(read.reaches, wanted, strict=True)
                ]
                operands.append(self._part(piece, read.axes, spans))
            else:
                operands.append(piece.value)
        reaches = [reach or Reach(span[1]) for reach, span in zip(reads[0].reaches, wanted, strict=True)]
        (top, bottom), (left, right) = (reaches[side].overhang(wanted[side]) for side in (0, 1))
        y = _apply(self.g, node, operands, axes, (top, left, bottom, right))
        made = _Piece(y, (reaches[0].makes(wanted[0])[0], reaches[1].makes(wanted[1])[0]))
        return _Piece(self._part(made, axes, wanted), (wanted[0][0], wanted[1][0]))

    def _part(self, piece: _Piece, axes: Axes, spans: Sequence[Span | None]) -> Value:
        x = piece.value
        before, after = [0] * x.rank, [0] * x.rank
        for axis, span, origin in zip(axes, spans, piece.origin, strict=True):
            if span:
                before[axis], after[axis] = span[0] - origin, origin + x.shape[axis] - span[1]
        if not any(before + after):
            return x
        return self._rounded_like(x, self.g.op("crop", x, before=before, after=after, steps=[1] * x.rank))

    def _joined(self, tiles: list[dict[Value, Value]], side: int) -> dict[Value, Value]:
        self.g.scope = f"{self.stage.layers[-1].name}/tiles"
        joined = {}
        for y in self.stage.results:
            parts = [own[y] for own in tiles]
            joined[y] = self._rounded_like(parts[0], self.g.concat(parts, self.stage.axes[y][side]))
        self._credit(len(self.stage.layers))
        return joined

    def _rounded_like(self, x: Value, copy: Value) -> Value:
        """TensorRT runs a convolution in 8 bits only right after a Q/DQ pair. A second pair changes no value."""
        maker = self.g.producer(x)
        if copy is x or maker is None or maker.op != "quantize":
            return copy
        return self.g.op("quantize", copy, **maker.attrs)

    def _moved(self, x: Value) -> Value:
        if x not in self.whole:
            self.whole[x] = self.g.copy_constant(x)
        return self.whole[x]

    def _credit(self, number: int) -> None:
        self.numbers.update(dict.fromkeys(self.g.nodes[len(self.numbers) :], number))


def _apply(g: Graph, node: Node, operands: list[Value], axes: Axes, pads: tuple[int, ...]) -> Value:
    """`node` on a tile, which is padded only where it meets the edge of the whole tensor."""
    op, attrs, x = node.op, dict[str, Any](node.attrs), operands[0]

    def placed(values: Sequence[int], others: Sequence[int] = (0, 0, 0, 0)) -> list[int]:
        return [values[axes.index(axis)] if axis in axes else others[axis] for axis in range(4)]

    if op == "Dilation2D":
        if any(pads):
            operands[0] = g.op("pad", x, before=placed(pads[:2]), after=placed(pads[2:]), value=-math.inf)
        attrs["padding"] = "VALID"
    elif (window := node.window) and window.scatters:
        attrs.pop("pads", None)
    elif window:
        attrs["pads"] = pads
    elif node.has(Trait.EDGES):
        attrs |= {"before": placed(pads[:2], attrs["before"]), "after": placed(pads[2:], attrs["after"])}
    elif op == "slice" and attrs["axis"] in axes:
        attrs |= {"start": 0, "size": (x.shape[attrs["axis"]] - 1) // attrs.get("step", 1) + 1}
    return g.op(op, *operands, **attrs)
