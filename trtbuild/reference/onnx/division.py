"""The lowest integer divided by -1 traps the CPU, so one request could end a server that runs ONNX Runtime."""

import itertools
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import TensorProto, helper

from trtbuild.reference.onnx.nodes import all_graphs, all_nodes, subgraphs

_DIVISIONS = ("Div", "Mod")
_TRAPPING = (TensorProto.INT32, TensorProto.INT64)


def with_safe_division(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same function, in which no integer is divided by -1."""
    if not any(node.op_type in _DIVISIONS for node in all_nodes(model.graph)):
        return model
    typed = onnx.shape_inference.infer_shapes(model)
    _rewrite(typed.graph, {}, (f"trtbuild division {n}" for n in itertools.count()))
    for graph in all_graphs(typed.graph):
        graph.ClearField("value_info")
    return typed


def _rewrite(graph: onnx.GraphProto, outer: dict[str, int], fresh: Iterator[str]) -> None:
    values = (*graph.input, *graph.value_info, *graph.output)
    codes = outer | {x.name: x.data_type for x in graph.initializer}
    codes |= {x.name: x.type.tensor_type.elem_type for x in values}
    made = onnx.GraphProto()

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        made.node.append(helper.make_node(op, inputs, [name := next(fresh)], **attributes))
        return name

    for node in graph.node:
        for inner in subgraphs(node):
            _rewrite(inner, codes, fresh)
        if node.op_type not in _DIVISIONS or (code := codes.get(node.input[1], 0)) not in _TRAPPING:
            made.node.append(node)
            continue
        one = add("Cast", add("Constant", value=helper.make_tensor("", TensorProto.FLOAT, [], [1])), to=code)
        flips = add("Cast", add("Equal", node.input[1], add("Neg", one)), to=code)
        sign = add("Sub", add("Sub", one, flips), flips)  # -1 where the divisor is -1, else 1
        if node.op_type == "Div":
            node.input[0] = add("Mul", node.input[0], sign)
        node.input[1] = add("Mul", node.input[1], sign)
        made.node.append(node)
    graph.ClearField("node")
    graph.node.extend(made.node)
