"""What transformers need beyond products: normalisation, and sampling a feature map between its cells."""

from collections.abc import Sequence

import numpy as np

from trtbuild.builder.compiler.network import Network, Tensor
from trtbuild.builder.graph import Node, Op, Trait
from trtbuild.builder.graph.op import always
from trtbuild.builder.graph.types import Type, float_dtype, require
from trtbuild.builder.ops import rows
from trtbuild.builder.ops.arithmetic import along_axis, in_fp32

SMALLEST_NORM = 1e-12
_CORNERS = [[0, 0], [1, 0], [0, 1], [1, 1]]


def layer_norm(x: Type, scale: Type, shift: Type, *, epsilon: float = 1e-5) -> list[Type]:
    """Over the last axis."""
    require(len(x.shape) > 1, "needs an input with two or more axes")
    require(scale.shape == shift.shape == x.shape[-1:], f"its weights need shape [{x.shape[-1]}]")
    require(epsilon > 0, "epsilon must be positive")
    float_dtype(scale, shift)
    return [Type(x.shape, float_dtype(x))]


def _lower_layer_norm(net: Network, node: Node, *, epsilon: float) -> Tensor:
    """As one layer: spelt out in FP16, its squares overflow."""
    _, *weights = net.aligned(*node.inputs)
    scale, shift = (net.add("cast", weight, net.dtype("float32")) for weight in weights)
    kind = "normalization_v2" if hasattr(net.definition, "add_normalization_v2") else "normalization"
    axes = 1 << (node.inputs[0].rank - 1)
    return in_fp32(net, node, lambda x: net.add(kind, x, scale, shift, axes, epsilon=epsilon))


def _lower_l2_normalize(net: Network, node: Node, *, axis: int) -> Tensor:
    def layers(x: Tensor) -> Tensor:
        total = net.add("reduce", net.elementwise("PROD", x, x), net.trt.ReduceOperation.SUM, 1 << axis, True)
        floor = _constant(net, SMALLEST_NORM, "float32", node.inputs[0].rank)
        norm = net.add("unary", total, net.trt.UnaryOperation.SQRT)
        return net.elementwise("DIV", x, net.elementwise("MAX", norm, floor))

    return in_fp32(net, node, layers)


def sample(x: Type, points: Type) -> list[Type]:
    """Read [B,G*D,H,W] bilinearly at [B,G,N,2] points, for [B,G,N,D]. Each group of channels has its own.

    A point is (x, y), from 0 at one edge of the map to 1 at the other. Outside, the map is 0.
    """
    require(len(x.shape) == len(points.shape) == 4 and points.shape[3] == 2, "needs NCHW, and [B,G,N,2]")
    batch, groups, count, _ = points.shape
    require(batch == x.shape[0], "the batch sizes differ")
    require(groups and x.shape[1] % groups == 0, f"{groups} groups do not divide {x.shape[1]} channels")
    require(points.dtype == "float32", f"the points are {points.dtype}, not float32")
    return [Type((batch, groups, count, x.shape[1] // groups), float_dtype(x))]


def _lower_sample(net: Network, node: Node) -> Tensor:
    """Gather each point's four neighbours: TensorRT's GridSample can be wrong, even in FP32."""
    (x, points), (y,) = node.inputs, node.outputs
    groups, depth, reductions = y.shape[1], y.shape[3], net.trt.ReduceOperation
    sides = net.add("slice", net.add("shape", net[x]), [3], [2], [-1])
    sides = net.add("shuffle", net.add("cast", sides, net.dtype("int32")), reshape_dims=(1, 1, 1, 1, 2))
    cells, shares = _neighbours(net, net.add("shuffle", net[points], reshape_dims=(0, 0, 0, 1, 2)), sides)

    width = net.add("slice", sides, [0] * 5, [1] * 5, [1] * 5)
    steps = net.add("concatenation", [_constant(net, 1, "int32"), width], axis=4)
    places = net.add("reduce", net.elementwise("PROD", cells, steps), reductions.SUM, 1 << 4, False)
    places = net.elementwise("PROD", places, _constant(net, groups, "int32", 4))
    places = net.elementwise("SUM", places, net.constant([[[[group]] for group in range(groups)]], "int32"))

    table = net.add("shuffle", net[x], first_transpose=(0, 2, 3, 1), reshape_dims=(0, -1, depth))
    picked = net.add("gather", table, places, 1, num_elementwise_dims=1)
    weighted = net.elementwise("PROD", picked, net.add("cast", shares, net.dtype(x.dtype)))
    return net.add("reduce", weighted, reductions.SUM, 1 << 3, False)


def _neighbours(net: Network, points: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
    """For [B,G,N,1,2] points: [B,G,N,4,2] cells inside the map, and the [B,G,N,4,1] share of each."""
    zero, half, one = (_constant(net, number, "float32") for number in (0, 0.5, 1))
    unary, extents = net.trt.UnaryOperation, net.add("cast", sides, net.dtype("float32"))
    places = net.elementwise("SUB", net.elementwise("PROD", points, extents), half)
    corners = net.constant([[[_CORNERS]]], "float32")
    cells = net.elementwise("SUM", net.add("unary", places, unary.FLOOR), corners)
    inside = net.elementwise("MIN", net.elementwise("MAX", cells, zero), net.elementwise("SUB", extents, one))
    nearness = net.elementwise("SUB", one, net.add("unary", net.elementwise("SUB", places, cells), unary.ABS))
    nearness = net.add("select", net.elementwise("EQUAL", cells, inside), nearness, zero)
    shares = net.add("reduce", nearness, net.trt.ReduceOperation.PROD, 1 << 4, True)
    return net.add("cast", inside, net.dtype("int32")), shares


def _constant(net: Network, number: float, dtype: str, rank: int = 5) -> Tensor:
    return net.constant(np.full([1] * rank, number), dtype)


def _only_the_first(node: Node, batched: Sequence[bool]) -> bool:
    return not any(batched[1:])


RECORDS = (
    Op("layer_norm", layer_norm, _lower_layer_norm, _only_the_first, fp32_inputs=(1, 2)),
    Op("l2_normalize", along_axis, _lower_l2_normalize, rows.other_axis, Trait.AXIS),
    Op("sample", sample, _lower_sample, always, Trait.NCHW, fp32_inputs=(1,)),
)
