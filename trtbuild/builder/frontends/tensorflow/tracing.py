"""A graph that computes constants as it grows, and knows which numbers are tensors' sizes.

The stored graph is resized without the .pb, so what TensorFlow computes from a size must not become a
literal. Where it has to, a `require_size` node makes another size an error instead of a wrong result.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trtbuild.builder.graph import Graph, GraphError, Op, Trait, Value
from trtbuild.builder.graph.types import require
from trtbuild.builder.ops import OPS
from trtbuild.core.errors import LimitError
from trtbuild.core.files import MIB

Axis = tuple[Value, int]
_MOST_TRACED = 64  # entries: shape arithmetic works on short vectors
_MOST_FACTORS = 8
_LARGEST_FOLDED_PRODUCT = 1 << 32  # multiply-adds
Converter = Callable[..., Value | Sequence[Value]]
"""Adds one of TensorFlow's ops. It takes the `Tracer`, the node and its operands."""
Registered = TypeVar("Registered", bound=Converter)
CONVERTERS: dict[str, Converter] = {}


class Size(NamedTuple):
    """A number at the imported size, and the axes whose sizes it comes from."""

    value: Any
    axes: tuple[Axis, ...] = ()
    is_product: bool = True
    """Whether it is a whole number times those sizes, whatever they are."""

    @classmethod
    def of(cls, x: Value, axis: int) -> "Size":
        return cls(x.shape[axis], () if x.data is not None else ((x, axis),))

    @property
    def factor(self) -> int:
        return int(self.value) // math.prod(x.shape[axis] for x, axis in self.axes)

    def times(self, factor: int) -> "Size":
        return self._replace(value=self.value * factor)


class Tracer(Graph):
    def __init__(self, byte_limit: int) -> None:
        super().__init__(OPS)
        self._byte_limit, self._bytes = byte_limit, 0
        self._traced: dict[Value, list[Size]] = {}
        self._relied_on: dict[Axis, None] = {}

    def reserve(self, count: int) -> None:
        self._bytes += count
        if self._bytes > self._byte_limit:
            raise LimitError(
                f"{self.scope}: the graph's constants would take {self._bytes // MIB} MiB, over the limit of "
                f"{self._byte_limit // MIB} MiB for a file of its size. Store large weights in full."
            )

    def node(self, op: str, inputs: Sequence[Value], **attrs: Any) -> tuple[Value, ...]:
        outputs = super().node(op, inputs, **attrs)
        y, count = outputs[0], math.prod(outputs[0].shape)
        if op == "shape":
            self._traced[y] = [Size.of(inputs[0], axis) for axis in range(inputs[0].rank)]
        if (compute := OPS[op].compute) is None or not all(map(self.is_known, inputs)):
            return outputs
        if op == "matmul" and count * inputs[0].shape[-1] > _LARGEST_FOLDED_PRODUCT:
            return outputs
        if all(x.data is not None for x in inputs):
            self.reserve(count * np.dtype(y.dtype).itemsize)
            del self._producers[y], self.nodes[-1]
            return (self.constant(compute(*(x.data for x in inputs), **attrs), y.dtype, self.scope),)
        if all(math.prod(x.shape) <= _MOST_TRACED for x in (*inputs, y)):
            self._traced[y] = self._trace(OPS[op], inputs, attrs, y)
        return outputs

    def is_known(self, x: Value) -> bool:
        return x.data is not None or x in self._traced

    def sizes(self, x: Value, what: str = "an operand") -> list[Size]:
        """The entries of a short tensor that does not depend on the inputs' values."""
        require(self.is_known(x), f"{what} must come from constants and shapes, not from an input's values")
        require(math.prod(x.shape) <= _MOST_TRACED, f"{what} has over {_MOST_TRACED} values")
        return self._traced[x] if x.data is None else list(map(Size, x.data.ravel().tolist()))

    def literal(self, x: Value, what: str) -> list[Any]:
        """`x`'s entries as plain numbers, which ties the current node to the sizes that they come from."""
        sizes = self.sizes(x, what)
        self.rely_on(axis for size in sizes for axis in size.axes)
        return [size.value for size in sizes]

    def integers(self, x: Value, what: str, count: int | None = None) -> list[int]:
        require(x.dtype.startswith("int"), f"{what} is {x.dtype}, not integers")
        values = self.literal(x, what)
        require(count in (None, len(values)), f"{what} needs {count} values, and has {len(values)}")
        return values

    def axis(self, x: Value, rank: int) -> int:
        return axis_of(self.integers(x, "the axis", 1)[0], rank)

    def rely_on(self, axes: Iterable[Axis]) -> None:
        """The current node's results hold only while these axes keep their sizes."""
        self._relied_on.update((axis, None) for axis in axes if not self.is_known(axis[0]))

    def guarded(self, outputs: Sequence[Value]) -> list[Value]:
        """The current node's outputs, behind a check of each size that it relied on."""
        axes, self._relied_on = tuple(self._relied_on), {}
        checked = list(outputs)
        for index, y in enumerate(outputs if axes else ()):
            for x, axis in axes:
                checked[index] = self.op("require_size", checked[index], x, axis=axis, size=x.shape[axis])
            if self.is_known(y) and math.prod(y.shape) <= _MOST_TRACED:
                self._traced[checked[index]] = [
                    Size(size.value, (*size.axes, *axes), False) for size in self.sizes(y)
                ]
        return checked

    def reshaped(self, x: Value, target: Sequence[Size]) -> Value:
        """The plainest reshape that means `target` at every size."""
        literal = [int(size.value) for size in target]
        if self.is_known(x):
            self.rely_on(axis for size in target for axis in size.axes)
            return self.reshape(x, *literal)
        self.reshape(x, *literal)  # reports a mismatch in TensorFlow's own numbers; pruned later
        shape = [0 if _copies(x, axis, size) else literal[axis] for axis, size in enumerate(target)]
        varying = [axis for axis, size in enumerate(target) if size.axes and shape[axis]]
        if not varying:
            return self.reshape(x, *shape)
        like = target[varying[0]].axes[0][0]
        if list(target) == [Size.of(like, axis) for axis in range(like.rank)]:
            return self.op("reshape_like", x, like)
        free = varying if len(varying) == 1 else [axis for axis in varying if not target[axis].is_product]
        if free and -1 not in shape:
            shape[free[0]] = -1
        likes: dict[Value, int] = {}
        factors = []
        for axis in (axis for axis in varying if shape[axis] != -1):
            if target[axis].is_product:
                shape[axis] = target[axis].factor
                factors += [[axis, likes.setdefault(y, len(likes)), own] for y, own in target[axis].axes]
            else:
                self.rely_on(target[axis].axes)
        if not factors:
            return self.reshape(x, *shape)
        return self.op("reshape_from", x, *likes, shape=shape, factors=factors)

    def _trace(self, kind: Op, inputs: Sequence[Value], attrs: dict[str, Any], y: Value) -> list[Size]:
        op, compute = kind.name, kind.compute
        assert compute
        operands = [self.sizes(x) for x in inputs]
        numbers = [
            np.array([size.value for size in sizes], x.dtype).reshape(x.shape)
            for x, sizes in zip(inputs, operands, strict=True)
        ]
        values = np.asarray(compute(*numbers, **attrs), y.dtype).ravel().tolist()
        pool = [size for sizes in operands for size in sizes]
        starts = np.cumsum([0, *map(len, operands)])
        places = [np.arange(*starts[i : i + 2]).reshape(x.shape) for i, x in enumerate(inputs)]
        if op == "gather" and inputs[1].data is not None:
            return [pool[place] for place in np.ravel(compute(places[0], numbers[1], **attrs))]
        if kind.has(Trait.MOVES) and op not in ("gather", "pad"):
            return [pool[place] for place in np.ravel(compute(*places, **attrs))]
        if not kind.has(Trait.ELEMENTWISE):
            return [_combined(op, value, pool) for value in values]
        return [
            _combined(op, value, [pool[place] for place in sources])
            for value, *sources in zip(values, *map(np.ravel, np.broadcast_arrays(*places)), strict=True)
        ]


def _copies(x: Value, axis: int, size: Size) -> bool:
    """Whether `size` is `x`'s own on this axis. Tensors whose first sizes agree share the batch."""
    if axis >= x.rank or not size.is_product or size.value != x.shape[axis] or len(size.axes) != 1:
        return False
    source, own = size.axes[0]
    return own == axis and size.factor == 1 and (source is x or axis == 0)


def _combined(op: str, value: Any, operands: Sequence[Size]) -> Size:
    axes = tuple(axis for size in operands for axis in size.axes)
    whole = all(size.is_product and size.value >= 1 and size.value % 1 == 0 for size in operands)
    if op in ("mul", "cast") and whole and len(axes) <= _MOST_FACTORS and not isinstance(value, bool):
        return Size(value, axes)
    return Size(value, tuple(dict.fromkeys(axes)), not axes)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise GraphError(f"axis {axis} is outside a tensor of {rank} axes")
    return axis % rank


def converts(*ops: str) -> Callable[[Registered], Registered]:
    def register(function: Registered) -> Registered:
        CONVERTERS.update(dict.fromkeys(ops, function))
        return function

    return register
