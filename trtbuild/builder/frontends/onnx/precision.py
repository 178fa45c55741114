"""A strongly typed network has the precision of its tensors, so FP16 means rewriting the model.

ONNX Runtime's converter is not used: it passes even the ops that it leaves in FP32 their values through FP16,
which spoils sizes and coordinates above 2048.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtbuild.builder.frontends.onnx.nodes import attribute, constants, from_input_values, names
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.errors import InputError

CONVOLUTIONS = ("Conv", "ConvTranspose")
_PRODUCTS = (*CONVOLUTIONS, "Gemm", "MatMul")
# These stay in FP16 if their operands already are. So do the next, whose other inputs are not operands.
_FOLLOW = (
    "Add", "AveragePool", "Clip", "Concat", "Elu", "Gelu", "GlobalMaxPool", "HardSigmoid", "HardSwish",
    "LeakyRelu", "Max", "Min", "Mul", "PRelu", "Relu", "Sigmoid", "Sub", "Tanh",
)  # fmt: skip
_FOLLOW_FIRST = (
    "DepthToSpace", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Resize", "Slice", "SpaceToDepth",
    "Split", "Squeeze", "Transpose", "Unsqueeze",
)  # fmt: skip
# In FP16 these only pick among their operands' values, so they round nothing.
_EXACT = {"Clip", "Concat", "GlobalMaxPool", "Max", "Min", "Relu", *_FOLLOW_FIRST} - {"Resize"}
_LARGEST_HALF = float(np.finfo(np.float16).max)
_LARGEST_OFFSET = 16  # a larger constant is likely a coordinate or a mask, which needs FP32's digits


def own_precision(model: ir.Model) -> str:
    codes: set[Any] = {tensor.dtype for graph in model.graphs() for tensor in constants(graph).values()}
    codes.update(x.dtype for x in model.graph.inputs)
    nodes = list(model.graph.all_nodes())
    codes.update(attribute(node, "to") for node in nodes if node.op_type == "Cast")
    if any(node.op_type == "DequantizeLinear" for node in nodes):
        codes.update(attribute(node, "output_dtype") for node in nodes if node.op_type == "QuantizeLinear")
        return "fp8" if DataType.FLOAT8E4M3FN in codes else "int8"
    return "fp16" if DataType.FLOAT16 in codes else "fp32"


def resolve_precision(own: str, options: BuildOptions) -> str:
    if "precision" not in options.model_fields_set:
        return options.precision if own == "fp32" else own
    if options.precision == own or (own, options.precision) == ("fp32", "fp16"):
        return options.precision
    if options.is_quantized and own in ("fp32", "fp16"):
        return options.precision
    raise InputError(
        f"precision={options.precision}: this ONNX model is {own.upper()}, and "
        f"{'cannot be widened' if own == 'fp16' else 'keeps its own scales'}. Leave precision out, or export it again."
    )


def products(graph: ir.Graph) -> dict[str, ir.Node]:
    """The convolutions and matrix products, by the names of their results."""
    return {str(node.outputs[0].name): node for node in graph if node.op_type in _PRODUCTS}


def to_half(original: ir.Model, dtypes: Mapping[str, DataType], kept: Collection[str]) -> ir.Model | None:
    """A copy in which the products that are not `kept`, and the plain ops between them, are FP16. `None` if none is.

    Each FP32 name stays valid, as a cast of its FP16 twin, so outputs and subgraphs need no change.
    """
    model = original.clone()
    graph, taken = model.graph, ir.convenience.create_value_mapping(model.graph)
    fixed, data = constants(graph), from_input_values(graph)
    fresh = (f"fp16_{n}" for n in itertools.count() if f"fp16_{n}" not in taken)
    twins: dict[str, ir.Value] = {}
    born_half: set[str] = set()
    for_products = _feeding_products(graph)

    def fits(name: str, limit: float) -> bool:
        return bool(np.abs(fixed[name].numpy()).max(initial=0) <= limit)

    def operands(node: ir.Node) -> list[str]:
        """Those to take in FP16: none if the node stays as it is."""
        own = names(node.inputs[: 1 if node.op_type in _FOLLOW_FIRST else None])
        if data.isdisjoint(own) or any(dtypes.get(name) != DataType.FLOAT for name in own):
            return []
        if node.outputs[0].name in kept:
            return []
        if node.op_type in _PRODUCTS:
            return own if all(fits(name, _LARGEST_HALF) for name in own if name in fixed) else []
        if node.op_type not in _EXACT and for_products.isdisjoint(names(node.outputs)):
            return []
        ready = (name in born_half or (name in fixed and fits(name, _LARGEST_OFFSET)) for name in own)
        return own if node.op_type in (*_FOLLOW, *_FOLLOW_FIRST) and all(ready) else []

    def twin(x: ir.Value, name: str, reader: ir.Node) -> ir.Value:
        if name not in twins:
            twins[name] = half = ir.Value(name=next(fresh))
            if name in fixed:
                half.const_value = ir.tensor(fixed[name].numpy().astype(np.float16))
                graph.register_initializer(half)
            else:
                reader.prepend(ir.node("Cast", [x], {"to": DataType.FLOAT16}, outputs=[half], name=""))
        return twins[name]

    for node in list(graph):
        chosen = operands(node)
        for place, x in enumerate(node.inputs):
            if x and x.name in chosen:
                node.replace_input_with(place, twin(x, str(x.name), node))
        for y in node.outputs if chosen else ():
            if dtypes.get(name := str(y.name)) == DataType.FLOAT:
                _pass_through(y, next(fresh), "Cast", to=DataType.FLOAT)
                twins[name] = y
                born_half.add(name)
    return RemoveUnusedNodesPass()(model).model if born_half else None


def _feeding_products(graph: ir.Graph) -> set[str]:
    """The tensors that plain ops take on to a product. The others are boxes, scores, sampling points and the like."""
    feeding: set[str] = set()
    for node in reversed(graph):
        plain = node.op_type in (*_FOLLOW, *_FOLLOW_FIRST) and not feeding.isdisjoint(names(node.outputs))
        if plain or node.op_type in _PRODUCTS:
            feeding.update(names(node.inputs))
    return feeding


def with_rounding(half: ir.Model, original: ir.Model) -> ir.Model:
    """For ONNX Runtime, which runs FP16 ops in FP32 and drops the casts between them, so nothing would round.

    It does run Identity in FP16, though not a lone one, so two follow each tensor that is not in the original.
    """
    copy, old = half.clone(), ir.convenience.create_value_mapping(original.graph)
    for y in [y for node in copy.graph for y in node.outputs if y.name and y.name not in old]:
        _pass_through(y, f"{y.name} rounded", "Identity")
        _pass_through(y, f"{y.name} computed", "Identity")
    return copy


def _pass_through(y: ir.Value, name: str, op: str, **attributes: Any) -> None:
    """Put `op` between `y` and its readers. Its result takes over from `y`, which becomes `name`."""
    result, maker = ir.Value(name=y.name, type=y.type), y.producer()
    assert maker
    y.name, y.type = name, None
    maker.append(added := ir.node(op, [None], attributes, outputs=[result], name=""))
    y.replace_all_uses_with(result, replace_graph_outputs=True)
    added.replace_input_with(0, y)
