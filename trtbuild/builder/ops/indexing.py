"""Ops that pick entries of a tensor, or add some."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.builder.compiler.network import Network, Tensor
from trtbuild.builder.graph import Node, Op, Trait, Value
from trtbuild.builder.graph.op import always
from trtbuild.builder.graph.types import FLOATS, INTEGERS, Type, check_axis, require, with_axis
from trtbuild.builder.ops import rows


def slice_(x: Type, *, axis: int, start: int, size: int, step: int = 1) -> list[Type]:
    """`size` entries of one axis, from `start`, `step` apart. A step of 0 repeats one entry."""
    check_axis(x, axis)
    last = start + (size - 1) * step
    require(
        size >= 1 and min(start, last) >= 0 and max(start, last) < x.shape[axis],
        f"entries {start} to {last} are outside axis {axis} of {list(x.shape)}",
    )
    return [with_axis(x, axis, size)]


def _lower_slice(net: Network, node: Node, *, axis: int, start: int, size: int, step: int) -> Tensor:
    (x,), (y,) = node.inputs, node.outputs
    starts, steps = [0] * x.rank, [1] * x.rank
    starts[axis], steps[axis] = start, step
    return net.window(x, starts, y, steps).get_output(0)


def _sliced(x: NDArray[Any], *, axis: int, start: int, size: int, step: int = 1) -> NDArray[Any]:
    return x.take(start + step * np.arange(size, dtype=np.int32), axis)


def crop(x: Type, *, before: Sequence[int], after: Sequence[int], steps: Sequence[int]) -> list[Type]:
    """Drop entries from both ends of each axis, and take every `step`-th of the rest."""
    require(
        len(before) == len(after) == len(steps) == len(x.shape) > 0, f"each list needs {len(x.shape)} values"
    )
    require(
        min(*before, *after) >= 0 and min(steps) >= 1,
        "before and after cannot be negative, nor steps below 1",
    )
    shape = tuple(
        (n - a - b + step - 1) // step for n, a, b, step in zip(x.shape, before, after, steps, strict=True)
    )
    require(min(shape) >= 1, f"nothing is left of {list(x.shape)}")
    return [Type(shape, x.dtype)]


def _lower_crop(
    net: Network, node: Node, *, before: Sequence[int], after: Sequence[int], steps: Sequence[int]
) -> Tensor:
    (x,), (y,) = node.inputs, node.outputs
    layer = net.layer("slice", net[x], before, y.profile.opt, steps)
    if not y.is_static:
        lost = net.constant(np.add(before, after) - steps + 1, "int64")
        left = net.elementwise("SUB", net.add("shape", net[x]), lost)
        layer.set_input(2, net.elementwise("FLOOR_DIV", left, net.constant(steps, "int64")))
    return layer.get_output(0)


def cropped(x: Any, *, before: Sequence[int], after: Sequence[int], steps: Sequence[int]) -> Any:
    """For a numpy array or a torch tensor."""
    return x[tuple(map(slice, before, np.subtract(x.shape, after).tolist(), steps))]


def _holds(dtype: str, value: float) -> bool:
    if dtype in FLOATS:
        return math.isinf(value) or abs(value) <= float(np.finfo(dtype).max)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value == int(value)


def pad(x: Type, *, before: Sequence[int], after: Sequence[int], value: float = 0) -> list[Type]:
    require(x.shape, "a scalar has no axis to pad; reshape it to [1] first")
    require(_holds(x.dtype, value), f"{x.dtype} cannot hold the value {value:g}")
    require(len(before) == len(after) == len(x.shape), f"before and after need {len(x.shape)} values")
    require(min([*before, *after], default=0) >= 0, "pads cannot be negative")
    return [Type(tuple(map(sum, zip(before, x.shape, after, strict=True))), x.dtype)]


def _lower_pad(
    net: Network, node: Node, *, before: Sequence[int], after: Sequence[int], value: float
) -> Tensor:
    (x,), (y,) = node.inputs, node.outputs
    layer = net.window(x, [-count for count in before], y, [1] * x.rank)
    layer.mode = net.trt.SampleMode.FILL
    layer.set_input(4, net.constant(value, x.dtype))
    return layer.get_output(0)


def _padded(x: NDArray[Any], *, before: Sequence[int], after: Sequence[int], value: float = 0) -> Any:
    return np.pad(x, list(zip(before, after, strict=True)), constant_values=value)


def gather(x: Type, indices: Type, *, axis: int, batched: bool = False) -> list[Type]:
    """Pick entries of one axis. With `batched`, each item of the batch has its own indices."""
    check_axis(x, axis)
    require(indices.dtype in INTEGERS, f"indices are {indices.dtype}, not int32 or int64")
    require(not batched or (axis > 0 and indices.shape[:1] == x.shape[:1]), "the batch sizes differ")
    return [Type((*x.shape[:axis], *indices.shape[batched:], *x.shape[axis + 1 :]), x.dtype)]


def _check_indices(inputs: Sequence[Value], attrs: Mapping[str, Any]) -> None:
    if (indices := inputs[1].data) is not None and 0 <= attrs["axis"] < inputs[0].rank:
        size = inputs[0].profile.min[attrs["axis"]]
        require(((indices >= 0) & (indices < size)).all(), f"an index is out of range for {size} entries")


def _lower_gather(net: Network, node: Node, *, axis: int, batched: bool) -> Tensor:
    return net.add("gather", *(net[x] for x in node.inputs), axis, num_elementwise_dims=int(batched))


def _gather_keeps_rows(node: Node, batched: Sequence[bool]) -> bool:
    return bool(node.attrs.get("batched")) or list(batched) == [node.axis != 0, node.axis == 0]


_PICKS = Trait.MOVES | Trait.COMMUTES
RECORDS = (
    Op(
        "slice",
        slice_,
        _lower_slice,
        rows.other_axis,
        _PICKS | Trait.AXIS,
        compute=_sliced,
        folds=lambda node: node.attrs.get("step") != 0,  # a repeat stays a layer, and so stays small
    ),
    Op("crop", crop, _lower_crop, rows.other_edges, _PICKS | Trait.EDGES, compute=cropped),
    Op("pad", pad, _lower_pad, rows.other_edges, Trait.MOVES | Trait.EDGES, compute=_padded, folds=always),
    Op(
        "gather",
        gather,
        _lower_gather,
        _gather_keeps_rows,
        Trait.MOVES,
        check=_check_indices,
        compute=np.take,
    ),
)
