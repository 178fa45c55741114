"""`Graph`: the container, with shorthands that let a block read like its diagram."""

import copy
from collections.abc import Sequence
from typing import Self

from trtbuild.builder.graph.core import BaseGraph, Value

Operand = Value | float


class Graph(BaseGraph):
    def binary(self, op: str, a: Operand, b: Operand) -> Value:
        """A plain number takes the other operand's dtype."""
        return self.op(op, *self._values(a, b))

    def add(self, a: Operand, b: Operand) -> Value:
        return self.binary("add", a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.binary("sub", a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.binary("mul", a, b)

    def where(self, condition: Value, chosen: Operand, other: Operand) -> Value:
        return self.op("where", condition, *self._values(chosen, other))

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.op("cast", x, dtype=dtype)

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.op("reshape", x, shape=shape)

    def transpose(self, x: Value, *order: int) -> Value:
        return self.op("transpose", x, order=order)

    def concat(self, parts: Sequence[Value], axis: int = 1) -> Value:
        return parts[0] if len(parts) == 1 else self.op("concat", *parts, axis=axis)

    def slice(self, x: Value, axis: int, start: int, size: int, step: int = 1) -> Value:
        return self.op("slice", x, axis=axis, start=start, size=size, step=step)

    def split(self, x: Value, parts: int, axis: int = 1) -> list[Value]:
        """Like `torch.chunk`: when the size does not divide, the last part is the short one."""
        total = x.shape[axis]
        size = -(-total // parts)
        return [self.slice(x, axis, i * size, min(size, total - i * size)) for i in range(parts)]

    def pad_end(self, x: Value, axis: int, count: int, value: float = 0) -> Value:
        return self.pad_axis(x, axis, 0, max(count, 0), value)

    def pad_axis(self, x: Value, axis: int, before: int, after: int, value: float = 0) -> Value:
        if not before and not after:
            return x
        ends = [[count if index == axis else 0 for index in range(x.rank)] for count in (before, after)]
        return self.op("pad", x, before=ends[0], after=ends[1], value=value)

    def fit(self, x: Value, axis: int, size: int) -> Value:
        """Cut a fixed axis down to `size`, or pad its end with zeros up to it."""
        return (
            self.slice(x, axis, 0, size)
            if size < x.shape[axis]
            else self.pad_end(x, axis, size - x.shape[axis])
        )

    def take(self, x: Value, indices: Value) -> Value:
        """For each item of the batch, its own rows of `x`."""
        return self.op("gather", x, indices, axis=1, batched=True)

    def with_taps(self) -> Self:
        """The same nodes, with the taps as further outputs."""
        tapped = copy.copy(self)
        tapped.outputs = self.outputs | self.taps
        return tapped

    def _values(self, *operands: Operand) -> list[Value]:
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        return [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]
