"""Ops that compute along an axis, and the matrix product."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.builder.compiler.network import Network, Tensor, outputs_of
from trtbuild.builder.graph import Node, Op, Trait
from trtbuild.builder.graph.types import (
    Type,
    broadcast,
    check_axis,
    float_dtype,
    number_dtype,
    require,
    with_axis,
)
from trtbuild.builder.ops import rows
from trtbuild.core.bundle.tensors import MAX_TOP_K


def along_axis(x: Type, *, axis: int) -> list[Type]:
    check_axis(x, axis)
    return [Type(x.shape, float_dtype(x))]


def _lower_cumsum(net: Network, node: Node, *, axis: int) -> Tensor:
    total = net.trt.CumulativeOperation.SUM
    return net.add("cumulative", net[node.inputs[0]], net.constant(axis, "int32"), total, False, False)


def in_fp32(net: Network, node: Node, layers: Callable[[Tensor], Tensor]) -> Tensor:
    """`layers` of the first operand, computed in FP32 whatever its dtype."""
    x = node.inputs[0]
    if x.dtype == "float32":
        return layers(net[x])
    return net.add("cast", layers(net.add("cast", net[x], net.dtype("float32"))), net.dtype(x.dtype))


def _lower_softmax(net: Network, node: Node, *, axis: int) -> Tensor:
    return in_fp32(net, node, lambda x: net.add("softmax", x, axes=1 << axis))


def top_k(x: Type, *, k: int, axis: int) -> list[Type]:
    """The `k` largest, in order, and their indices."""
    values = with_axis(x, axis, k)
    require(k <= MAX_TOP_K, f"k is {k}, and TensorRT allows {MAX_TOP_K}")
    require(len(x.shape) > 1, "TensorRT sorts only tensors of two or more axes; unsqueeze it first")
    require(axis >= len(x.shape) - 4, "TensorRT sorts only along the last four axes")
    require(1 <= k <= x.shape[axis], f"cannot take {k} of {x.shape[axis]} entries")
    return [Type(values.shape, float_dtype(x)), Type(values.shape, "int32")]


def _lower_top_k(net: Network, node: Node, *, k: int, axis: int) -> list[Tensor]:
    return outputs_of(net.layer("topk", net[node.inputs[0]], net.trt.TopKOperation.MAX, k, 1 << axis))


def reduce(x: Type, *, axis: int, keep: bool = False) -> list[Type]:
    number_dtype(x)
    kept = with_axis(x, axis, 1)
    return [kept if keep else Type((*x.shape[:axis], *x.shape[axis + 1 :]), x.dtype)]


def reduce_mean(x: Type, *, axis: int, keep: bool = False) -> list[Type]:
    float_dtype(x)
    return reduce(x, axis=axis, keep=keep)


def _reduction(name: str, operation: str, rule: Callable[..., list[Type]], traits: Trait = Trait.NONE) -> Op:
    def lower(net: Network, node: Node, *, axis: int, keep: bool) -> Tensor:
        return net.add(
            "reduce", net[node.inputs[0]], getattr(net.trt.ReduceOperation, operation), 1 << axis, keep
        )

    def compute(x: NDArray[Any], *, axis: int, keep: bool = False) -> Any:
        return getattr(x, name)(axis, keepdims=keep)

    traits |= Trait.AXIS | Trait.REDUCES
    return Op(f"reduce_{name}", rule, lower, rows.other_axis, traits, compute=compute)


def matmul(a: Type, b: Type) -> list[Type]:
    require(
        min(len(a.shape), len(b.shape)) >= 2 and a.shape[-1] == b.shape[-2],
        f"cannot multiply {list(a.shape)} by {list(b.shape)}",
    )
    return [Type((*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), float_dtype(a, b))]


def _lower_matmul(net: Network, node: Node) -> Tensor:
    (a, b), as_is = net.aligned(*node.inputs), net.trt.MatrixOperation.NONE
    return net.add("matrix_multiply", a, as_is, b, as_is)


def _matmul_keeps_rows(node: Node, batched: Sequence[bool]) -> bool:
    return rows.aligned(node, batched) and (node.outputs[0].rank > 2 or not batched[1])


RECORDS = (
    Op("cumsum", along_axis, _lower_cumsum, rows.other_axis, Trait.AXIS),
    Op("softmax", along_axis, _lower_softmax, rows.other_axis, Trait.AXIS),
    Op("top_k", top_k, _lower_top_k, rows.other_axis, Trait.AXIS | Trait.CHOOSES),
    _reduction("max", "MAX", reduce, Trait.CHOOSES),
    _reduction("sum", "SUM", reduce),
    _reduction("mean", "AVG", reduce_mean),
    Op("matmul", matmul, _lower_matmul, _matmul_keeps_rows, Trait.PRODUCT, compute=np.matmul),
)
