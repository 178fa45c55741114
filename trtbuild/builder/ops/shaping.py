"""Ops that rearrange a whole tensor."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trtbuild.builder.compiler.network import Network, Tensor
from trtbuild.builder.graph import Node, Op, Trait
from trtbuild.builder.graph.op import always
from trtbuild.builder.graph.types import Type, check_axis, require, same_dtype, with_axis
from trtbuild.builder.ops import rows


def reshape(x: Type, *, shape: Sequence[int]) -> list[Type]:
    """0 copies the input's size on that axis, and one -1 takes what is left."""
    problem = f"cannot reshape {list(x.shape)} to {list(shape)}"
    require(
        0 not in shape[len(x.shape) :] and min(shape, default=0) >= -1 and list(shape).count(-1) <= 1, problem
    )
    sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    if -1 in sizes:
        require(math.prod(sizes), problem)
        sizes[sizes.index(-1)] = math.prod(x.shape) // -math.prod(sizes)
    require(math.prod(sizes) == math.prod(x.shape), problem)
    return [Type(tuple(sizes), x.dtype)]


def _lower_reshape(net: Network, node: Node, *, shape: Sequence[int]) -> Tensor:
    return net.add("shuffle", net[node.inputs[0]], reshape_dims=tuple(shape))


def reshaped(x: Any, *, shape: Sequence[int]) -> Any:
    """For a numpy array or a torch tensor."""
    return x.reshape([x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)])


def transpose(x: Type, *, order: Sequence[int]) -> list[Type]:
    require(sorted(order) == list(range(len(x.shape))), f"{list(order)} does not reorder {len(x.shape)} axes")
    return [Type(tuple(x.shape[axis] for axis in order), x.dtype)]


def _lower_transpose(net: Network, node: Node, *, order: Sequence[int]) -> Tensor:
    return net.add("shuffle", net[node.inputs[0]], first_transpose=tuple(order))


def concat(first: Type, *others: Type, axis: int) -> list[Type]:
    for other in others:
        require(
            with_axis(other, axis, 0).shape == with_axis(first, axis, 0).shape,
            f"cannot join {list(first.shape)} and {list(other.shape)} on axis {axis}",
        )
    same_dtype(first, *others)
    check_axis(first, axis)
    return [with_axis(first, axis, sum(t.shape[axis] for t in (first, *others)))]


def _lower_concat(net: Network, node: Node, *, axis: int) -> Tensor:
    return net.add("concatenation", [net[x] for x in node.inputs], axis=axis)


def unsqueeze(x: Type, *, axis: int) -> list[Type]:
    require(0 <= axis <= len(x.shape), f"axis {axis} is outside 0 to {len(x.shape)}")
    return [Type((*x.shape[:axis], 1, *x.shape[axis:]), x.dtype)]


def _lower_unsqueeze(net: Network, node: Node, *, axis: int) -> Tensor:
    return net.add("unsqueeze", net[node.inputs[0]], net.constant([axis], "int64"))


_COPIES = Trait.MOVES | Trait.COMMUTES
RECORDS = (
    Op("reshape", reshape, _lower_reshape, always, _COPIES | Trait.VIEW, compute=reshaped, folds=always),
    Op(
        "transpose",
        transpose,
        _lower_transpose,
        lambda node, _: node.attrs["order"][0] == 0,
        _COPIES,
        compute=lambda x, *, order: x.transpose(order),
        folds=always,
    ),
    Op(
        "concat",
        concat,
        _lower_concat,
        rows.other_axis,
        _COPIES | Trait.AXIS,
        compute=lambda *parts, axis: np.concatenate(parts, axis),
        folds=always,
    ),
    Op(
        "unsqueeze",
        unsqueeze,
        _lower_unsqueeze,
        rows.other_axis,
        Trait.MOVES | Trait.VIEW | Trait.AXIS,
        compute=np.expand_dims,
        folds=always,
    ),
)
