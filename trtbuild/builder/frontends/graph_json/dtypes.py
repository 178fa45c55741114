"""A document's dtypes, in a source graph whose floats are all FP32."""

from collections.abc import Sequence

import numpy as np

from trtbuild.builder.graph import Graph, Value
from trtbuild.builder.graph.types import INTEGERS

_ALWAYS_FP32 = ("cast", "positions", "PriorBox")


class Halves:
    """Remembers which tensors the document means as float16, so that outputs get that dtype back."""

    def __init__(self, g: Graph) -> None:
        self._g = g
        self._meant: set[Value] = set()

    def widened(self, x: Value) -> Value:
        if x.dtype == "float16":
            self._meant.add(x := self._g.cast(x, "float32"))
        return x

    def follow(self, op: str, inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
        """`outputs`, widened. They are float16 if every computed float operand is: weights adapt."""
        own = slice(1 if op == "PoolingModuleNoProj" else None)  # its state is always FP32
        computed = {x for x in inputs[own] if x.dtype == "float32" and x.data is None}
        if computed and computed <= self._meant and op not in _ALWAYS_FP32:
            self._meant.update(y for y in outputs[own] if y.dtype == "float32")
        return [self.widened(y) for y in outputs]

    def restored(self, y: Value) -> Value:
        return self._g.cast(y, "float16") if y in self._meant else y


def matched_integers(g: Graph, op: str, inputs: Sequence[Value]) -> list[Value]:
    """Integer weights take the width of the integers that they meet, if they fit. Indices prefer int32."""
    if op == "gather":
        return [inputs[0], _as_width(g, inputs[1], "int32")]
    integers = [x for x in inputs if x.dtype in INTEGERS]
    widths = {x.dtype for x in integers if x.data is None} or {x.dtype for x in integers}
    return [_as_width(g, x, "int64" if "int64" in widths else "int32") for x in inputs]


def _as_width(g: Graph, x: Value, dtype: str) -> Value:
    if x.data is None or x.dtype not in INTEGERS or x.dtype == dtype:
        return x
    converted = x.data.astype(dtype)
    return g.constant(converted, name=f"{x.name} as {dtype}") if np.array_equal(converted, x.data) else x
