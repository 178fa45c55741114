"""Each input's range of shapes, from the file and from `shapes`, `size` and `max_batch`."""

from dataclasses import dataclass
from typing import Any, Self

import onnx_ir as ir

from trtbuild.builder.graph.types import DTYPES
from trtbuild.builder.passes.sizes import Size, size_range
from trtbuild.core.bundle.manifest import TensorInfo
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.errors import InputError, listed

Range = tuple[int, int, int]
_CHANNELS = range(1, 5)


@dataclass
class _Input:
    name: str
    dtype: str
    symbols: list[str]
    sides: list[Range | None]
    """`None` while the axis is open."""

    @classmethod
    def of(cls, x: ir.Value, options: BuildOptions) -> Self:
        name, dtype, given = str(x.name), dtype_of(x), options.shapes or {}
        if x.shape is None and name not in given:
            raise InputError(f"The input {name!r} has no shape. Give one, as shapes={name}:1x3x224x224.")
        dims = ir.Shape([None] * len(given[name])) if x.shape is None else x.shape
        symbols = ["" if isinstance(n, int) else n.value or "" for n in dims]
        sides = [(n, n, n) if isinstance(n, int) and n > 0 else None for n in dims]
        # Exporters write "?" and the like for axes that have nothing to do with each other.
        return cls(name, dtype, [symbol if symbol[:1].isalpha() else "" for symbol in symbols], sides)

    def settle(self, axis: int, side: Range, option: str) -> None:
        if (fixed := self.sides[axis]) not in (None, side):
            raise InputError(
                f"{option} makes axis {axis} of {self.name!r} {_written(side)}, and it is fixed at "
                f"{_written(fixed)}. Leave that out, or export the model with this axis dynamic."
            )
        self.sides[axis] = side

    def image_axes(self) -> Size | None:
        """Height and width, if this looks like NCHW or NHWC."""
        if len(self.sides) != 4:
            return None
        _, first, middle, last = (side[2] if side else 0 for side in self.sides)
        if first in _CHANNELS or (first and not middle and not last):
            return 2, 3
        return (1, 2) if last in _CHANNELS or (last and not first and not middle) else None

    def info(self) -> TensorInfo:
        low, tuned, high = (tuple(side[i] for side in self.sides if side) for i in range(3))
        return TensorInfo.spanning(self.name, self.dtype, low, tuned, high)


def dtype_of(x: ir.Value) -> str:
    """Of an input or an output."""
    kind = type(x.type).__name__.removesuffix("Type").lower()
    if kind == "tensor" and x.dtype:
        kind = x.dtype.numpy().name.replace("object", "string")
    if kind not in DTYPES:
        raise InputError(
            f"{x.name!r} has the type {kind}, and an engine's inputs and outputs are {', '.join(DTYPES)}. "
            "Export the model with one of those."
        )
    return kind


def resolve_inputs(
    graph: ir.Graph, options: BuildOptions, old_size: Size | None = None
) -> tuple[tuple[TensorInfo, ...], tuple[str, ...], dict[str, Any]]:
    """The inputs, the names of those that follow `max_batch`, and the options that this resolves."""
    inputs = [_Input.of(x, options) for x in graph.inputs]
    _apply_shapes(inputs, options)
    sizes = _apply_sizes(inputs, options, old_size)
    _share_symbols(inputs)
    batch = _apply_batch(inputs, options)
    _share_symbols(inputs)
    if unsettled := [_advice(x) for x in inputs if None in x.sides]:
        raise InputError(listed("The model leaves axes open, and an engine needs their sizes", unsettled))
    batched = tuple(x.name for x in inputs if x.sides[:1] == [batch] and batch[2] > 1)
    return tuple(x.info() for x in inputs), batched, sizes | {"opt_batch": batch[1], "max_batch": batch[2]}


def _apply_shapes(inputs: list[_Input], options: BuildOptions) -> None:
    by_name = {x.name: x for x in inputs}
    for name, shape in (options.shapes or {}).items():
        if name not in by_name:
            raise InputError(f"shapes: {name[:80]!r} is not an input. The inputs are {', '.join(by_name)}.")
        x = by_name[name]
        if len(shape) != len(x.sides):
            raise InputError(f"shapes gives {name!r} {len(shape)} axes, and it has {len(x.sides)}.")
        for axis, side in enumerate(shape):
            if side != -1:
                x.settle(axis, (side, side, side) if isinstance(side, int) else side, "shapes")


def _apply_sizes(inputs: list[_Input], options: BuildOptions, old_size: Size | None) -> dict[str, Size]:
    low, size, high = options.min_size, options.size, options.max_size
    if not (low or size or high):
        return {}
    images = [(x, axes) for x in inputs if (axes := x.image_axes())]
    if not images:
        raise InputError(
            "size, min_size and max_size are for NCHW or NHWC inputs, and there is none. Use shapes."
        )
    if not (default := size or old_size or high):
        raise InputError("min_size needs size or max_size: an ONNX model has no size of its own.")
    sizes = size_range(options, default)
    still_open = [(x, axes) for x, axes in images if any(x.sides[axis] is None for axis in axes)]
    for x, axes in still_open or images:
        for i, axis in enumerate(axes):
            x.settle(axis, (sizes.min_size[i], sizes.size[i], sizes.max_size[i]), "size")
    return sizes._asdict()


def _apply_batch(inputs: list[_Input], options: BuildOptions) -> Range:
    batch = options.batch
    with_axes = [x for x in inputs if x.sides]
    still_open = [x for x in with_axes if x.sides[0] is None]
    if options.max_batch > 1 and not with_axes:
        raise InputError("max_batch needs an input with a first axis, and these are all scalars.")
    for x in still_open:
        x.sides[0] = batch
    if options.max_batch > 1:
        if all(x.sides[0] != batch for x in with_axes):
            with_axes[0].settle(0, batch, "max_batch")
        return batch
    # `shapes` can give the batch too, as 1..8.
    first = next(iter(firsts)) if len(firsts := {x.sides[0] for x in with_axes}) == 1 else None
    return first if first and first[0] == 1 else batch


def _share_symbols(inputs: list[_Input]) -> None:
    """Axes with one name have one size."""
    known = {
        name: side for x in inputs for name, side in zip(x.symbols, x.sides, strict=True) if name and side
    }
    for x in inputs:
        x.sides = [side or known.get(name) for name, side in zip(x.symbols, x.sides, strict=True)]


def _advice(x: _Input) -> str:
    axes = [axis for axis, side in enumerate(x.sides) if side is None]
    names = ", ".join(f"axis {axis}" + (f" ({x.symbols[axis]})" if x.symbols[axis] else "") for axis in axes)
    example = "x".join(_written(side) if side else "N" for side in x.sides)
    by_size = "size=HEIGHTxWIDTH, or " if set(axes) <= set(x.image_axes() or ()) else ""
    return f"{x.name!r}, {names}: give {by_size}shapes={x.name}:{example}, each N a size or a range as 1..64"


def _written(side: Range | None) -> str:
    return "..".join(map(str, dict.fromkeys(side or ())))
