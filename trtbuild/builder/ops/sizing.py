"""Ops whose results follow other tensors' sizes. Of a `like`, only the shape is read."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from trtbuild.builder.compiler.network import Network, Tensor
from trtbuild.builder.graph import Node, Op, Trait
from trtbuild.builder.graph.op import always, never
from trtbuild.builder.graph.types import Shape, Type, check_axis, float_dtype, require
from trtbuild.builder.ops.shaping import reshape


def resize(
    x: Type,
    like: Type | None = None,
    *,
    mode: Literal["nearest", "linear"],
    coordinates: Literal["asymmetric", "align_corners", "half_pixel"],
    factors: Sequence[int] = (),
    size: Sequence[int] = (),
) -> list[Type]:
    """To `size`, or to `factors` times the height and width of `like`, or else of `x`."""
    require(len(x.shape) == len((like or x).shape) == 4, "needs NCHW inputs")
    require(not size or not (factors or like), "size goes with neither factors nor a second input")
    require(
        all(len(sides) == 2 and min(sides) >= 1 for sides in (factors, size) if sides),
        "factors and size need 2 values of at least 1",
    )
    return [Type((*x.shape[:2], *resized((like or x).shape, factors, size)), float_dtype(x))]


def resized(like: Sequence[int], factors: Sequence[int], size: Sequence[int]) -> Shape:
    return tuple(size) or tuple(n * factor for n, factor in zip(like[2:], factors or (1, 1), strict=True))


def _lower_resize(
    net: Network, node: Node, *, mode: str, coordinates: str, factors: Sequence[int], size: Sequence[int]
) -> Tensor:
    x, like, (y,), trt = node.inputs[0], node.inputs[-1], node.outputs, net.trt
    layer = net.layer(
        "resize",
        net[x],
        resize_mode=getattr(trt.InterpolationMode, mode.upper()),
        coordinate_transformation=getattr(trt.ResizeCoordinateTransformation, coordinates.upper()),
        nearest_rounding=getattr(trt.ResizeRoundMode, "FLOOR" if coordinates == "asymmetric" else "HALF_UP"),
    )
    if y.is_static:
        layer.shape = y.shape
    else:
        varying = [(axis, x if axis < 2 else like, axis) for axis in range(4) if y.shape[axis] == -1]
        scales = (1, 1, *(factors or (1, 1)))
        fixed = [scale if side == -1 else side for side, scale in zip(y.shape, scales, strict=True)]
        layer.set_input(1, net.shape_tensor(fixed, varying))
    return layer.get_output(0)


def reshape_like(x: Type, like: Type) -> list[Type]:
    """For a result with two sizes that vary, which `reshape` cannot name."""
    require(
        math.prod(x.shape) == math.prod(like.shape), f"cannot reshape {list(x.shape)} to {list(like.shape)}"
    )
    return [Type(like.shape, x.dtype)]


def _lower_reshape_like(net: Network, node: Node) -> Tensor:
    return _reshape_to(net, node, lambda: net.add("shape", net[node.inputs[1]]))


def _reshape_to(net: Network, node: Node, sizes: Callable[[], Tensor]) -> Tensor:
    if (y := node.outputs[0]).is_static:
        return net.add("shuffle", net[node.inputs[0]], reshape_dims=y.shape)
    computed, layer = sizes(), net.layer("shuffle", net[node.inputs[0]])
    layer.set_input(1, computed)
    return layer.get_output(0)


def reshape_from(
    x: Type, like: Type, *others: Type, shape: Sequence[int], factors: Sequence[Sequence[int]]
) -> list[Type]:
    """`reshape`, after each factor [i, j, k] has multiplied `shape[i]` by axis k of the j-th `like`."""
    likes = [t.shape for t in (like, *others)]
    for factor in factors:
        require(len(factor) == 3 and min(factor) >= 0, "a factor needs 3 values, none negative")
        place, index, axis = factor
        require(
            place < len(shape) and shape[place] > 0 and index < len(likes) and axis < len(likes[index]),
            f"the factor {list(factor)} does not name a positive size, an input and its axis",
        )
    return reshape(x, shape=multiplied(shape, factors, likes))


def multiplied(
    shape: Sequence[int], factors: Sequence[Sequence[int]], likes: Sequence[Sequence[int]]
) -> Shape:
    sizes = list(shape)
    for place, index, axis in factors:
        sizes[place] *= likes[index][axis]
    return tuple(sizes)


def _lower_reshape_from(
    net: Network, node: Node, *, shape: Sequence[int], factors: Sequence[Sequence[int]]
) -> Tensor:
    sides = [(place, node.inputs[1 + index], axis) for place, index, axis in factors]
    return _reshape_to(net, node, lambda: net.shape_tensor(shape, sides))


def require_size(x: Type, like: Type, *, axis: int, size: int | None = None) -> list[Type]:
    """`x`, provided that `like` has `size` entries on `axis`, or else as many as `x`."""
    check_axis(like, axis)
    if size is None:
        check_axis(x, axis)
        size = x.shape[axis]
    require(
        like.shape[axis] == size,
        f"it holds only for {size} entries on axis {axis} of {list(like.shape)}. "
        "If the model leaves that size open, build from the model with it",
    )
    return [x]


def shape_(x: Type) -> list[Type]:
    return [Type((len(x.shape),), "int32")]


def _lower_shape(net: Network, node: Node) -> Tensor:
    return net.add("cast", net.add("shape", net[node.inputs[0]]), net.dtype("int32"))


def positions(like: Type, *, axis: int) -> list[Type]:
    """0, 1, 2, ... for each entry of one of `like`'s axes."""
    check_axis(like, axis)
    return [Type((like.shape[axis],), "float32")]


def _lower_positions(net: Network, node: Node, *, axis: int) -> Tensor:
    count = net.add("slice", net.add("shape", net[node.inputs[0]]), [axis], [1], [1])
    layer = net.layer("fill", [1], net.trt.FillOperation.LINSPACE, net.dtype("int32"))
    for index, tensor in enumerate([count, net.constant(0, "int32"), net.constant([1], "int32")]):
        layer.set_input(index, tensor)
    return net.add("cast", layer.get_output(0), net.dtype("float32"))


RECORDS = (
    Op("resize", resize, _lower_resize, always, Trait.SIZED_BY_OTHERS | Trait.NCHW),
    Op("reshape_like", reshape_like, _lower_reshape_like, always, Trait.VIEW),
    Op("reshape_from", reshape_from, _lower_reshape_from, always, Trait.SIZED_BY_OTHERS),
    Op("require_size", require_size, None, always, expand=lambda g, node, inputs: inputs[:1]),
    Op("shape", shape_, _lower_shape, never, Trait.SHAPE_ONLY),
    Op("positions", positions, _lower_positions, never, Trait.SHAPE_ONLY),
)
