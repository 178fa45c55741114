"""Add nodes to an ONNX graph, in the form that its opset wants."""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

_END = np.iinfo(np.int64).max
_BOUNDS_AS_INPUTS = 10  # before this opset, Slice takes its bounds as attributes


class Writer:
    """`write("Add", x, 1.0)` adds a node and returns its result. A number or a list becomes a constant."""

    def __init__(self, model: ir.Model, prefix: str) -> None:
        self._graph = model.graph
        self.opset = model.opset_imports.get("") or model.opset_imports.get("ai.onnx", 0)
        taken = set(ir.convenience.create_value_mapping(model.graph))
        self._names = (name for n in itertools.count() if (name := f"{prefix}_{n}") not in taken)
        self.before: ir.Node | None = None
        """Where nodes go, if not at the end."""

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        operands = [x if isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        result = ir.Value(name=next(self._names))
        node = ir.node(op, operands, attributes, outputs=[result], name=result.name)
        (self.before.prepend if self.before else self._graph.append)(node)
        return result

    def constant(self, values: Any) -> ir.Value:
        array = np.asarray(values)
        return self("Constant", value=ir.tensor(array.astype(np.float32) if array.dtype == float else array))

    def as_float(self, x: ir.Value) -> ir.Value:
        return self("Cast", x, to=ir.DataType.FLOAT)

    def part(self, x: ir.Value, axis: int, start: int, end: int = _END) -> ir.Value:
        if self.opset >= _BOUNDS_AS_INPUTS:
            return self("Slice", x, [start], [end], [axis])
        return self("Slice", x, starts=[start], ends=[end], axes=[axis])


def take_over(old: ir.Value, new: ir.Value) -> None:
    """`new` gets the name, the type and the readers of `old`."""
    new.type, (new.name, old.name) = old.type, (old.name, new.name)
    old.replace_all_uses_with(new, replace_graph_outputs=True)
