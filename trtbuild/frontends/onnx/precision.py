"""A strongly typed network has the precision of its tensors, so FP16 means rewriting the model.

ONNX Runtime's converter is not used: it passes even the ops that it leaves in FP32 their values through FP16,
which spoils sizes and coordinates above 2048.
"""

import itertools
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto

from trtbuild.bundle.options import BuildOptions
from trtbuild.errors import InputError
from trtbuild.reference.onnx.nodes import (
    all_graphs,
    all_nodes,
    attribute,
    constants,
    from_input_values,
    reads,
)

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# These stay in FP16 if their operands already are. So do the next, whose other inputs are not operands.
_FOLLOW = (
    "Add", "AveragePool", "Clip", "Concat", "Elu", "Gelu", "GlobalMaxPool", "HardSigmoid", "HardSwish",
    "LeakyRelu", "Max", "Min", "Mul", "PRelu", "Relu", "Sigmoid", "Sub", "Tanh",
)  # fmt: skip
_FOLLOW_FIRST = (
    "DepthToSpace", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Resize", "Slice", "SpaceToDepth",
    "Split", "Squeeze", "Transpose", "Unsqueeze",
)  # fmt: skip
_LARGEST_HALF = float(np.finfo(np.float16).max)
_LARGEST_OFFSET = 16  # a larger constant is likely a coordinate or a mask, which needs FP32's digits


def own_precision(model: onnx.ModelProto) -> str:
    codes = {tensor.data_type for graph in all_graphs(model.graph) for tensor in constants(graph).values()}
    codes.update(x.type.tensor_type.elem_type for x in model.graph.input)
    nodes = all_nodes(model.graph)
    codes.update(attribute(node, "to") for node in nodes if node.op_type == "Cast")
    if any(node.op_type == "DequantizeLinear" for node in nodes):
        codes.update(attribute(node, "output_dtype") for node in nodes if node.op_type == "QuantizeLinear")
        return "fp8" if TensorProto.FLOAT8E4M3FN in codes else "int8"
    return "fp16" if TensorProto.FLOAT16 in codes else "fp32"


def resolve_precision(own: str, options: BuildOptions) -> str:
    if "precision" not in options.model_fields_set:
        return options.precision if own == "fp32" else own
    if options.precision == own or (own, options.precision) == ("fp32", "fp16"):
        return options.precision
    fix = (
        "give a model with QuantizeLinear and DequantizeLinear nodes" if own == "fp32" else "export it again"
    )
    raise InputError(
        f"precision={options.precision}: this ONNX model is {own.upper()}, and only FP32 to FP16 is converted. "
        f"Leave precision out, or {fix}."
    )


def to_half(model: onnx.ModelProto, codes: Mapping[str, int]) -> bool:
    """Move the products, and the plain ops between them, to FP16 in place. False if there is none to move.

    Each FP32 name stays valid, as a cast of its FP16 twin, so outputs and subgraphs need no change.
    """
    graph = model.graph
    fixed, data = constants(graph), from_input_values(graph)
    taken = {*codes, *(name for node in all_nodes(graph) for name in node.output)}
    fresh = (name for n in itertools.count() if (name := f"fp16_{n}") not in taken)
    twins: dict[str, str] = {}
    born_half: set[str] = set()
    nodes: list[onnx.NodeProto] = []

    def fits(name: str, limit: float) -> bool:
        return bool(np.abs(onnx.numpy_helper.to_array(fixed[name])).max(initial=0) <= limit)

    def operands(node: onnx.NodeProto) -> list[str]:
        """Those to take in FP16: none if the node stays as it is."""
        names = [name for name in node.input[: 1 if node.op_type in _FOLLOW_FIRST else None] if name]
        if data.isdisjoint(names) or any(codes.get(name) != TensorProto.FLOAT for name in names):
            return []
        if node.op_type in _PRODUCTS:
            return names if all(fits(name, _LARGEST_HALF) for name in names if name in fixed) else []
        ready = (name in born_half or (name in fixed and fits(name, _LARGEST_OFFSET)) for name in names)
        return names if node.op_type in (*_FOLLOW, *_FOLLOW_FIRST) and all(ready) else []

    def twin(name: str) -> str:
        if name not in twins:
            twins[name] = next(fresh)
            if name in fixed:
                half = onnx.numpy_helper.to_array(fixed[name]).astype(np.float16)
                graph.initializer.append(onnx.numpy_helper.from_array(half, twins[name]))
            else:
                nodes.append(onnx.helper.make_node("Cast", [name], [twins[name]], to=TensorProto.FLOAT16))
        return twins[name]

    for node in graph.node:
        results = []
        if chosen := operands(node):
            node.input[:] = [twin(name) if name in chosen else name for name in node.input]
            results = [name for name in node.output if codes.get(name) == TensorProto.FLOAT]
            twins.update({name: next(fresh) for name in results})
            born_half.update(results)
            node.output[:] = [twins.get(name, name) for name in node.output]
        nodes.append(node)
        nodes += [onnx.helper.make_node("Cast", [twins[y]], [y], to=TensorProto.FLOAT) for y in results]
    _keep_used(graph, nodes)
    return bool(born_half)


def with_rounding(half: onnx.ModelProto, original: onnx.ModelProto) -> onnx.ModelProto:
    """For ONNX Runtime, which runs FP16 ops in FP32 and drops the casts between them, so nothing would round.

    It does run Identity in FP16, though not a lone one, so two follow each tensor that `to_half` made.
    """
    copy = onnx.ModelProto()
    copy.CopyFrom(half)
    copy.graph.ClearField("node")
    old = {name for node in original.graph.node for name in node.output}
    for node in half.graph.node:
        copy.graph.node.append(node)
        results = copy.graph.node[-1].output
        for index, name in enumerate(node.output):
            if name not in old:
                results[index] = f"{name} computed"
                for x, y in itertools.pairwise([results[index], f"{name} rounded", name]):
                    copy.graph.node.append(onnx.helper.make_node("Identity", [x], [y]))
    return copy


def _keep_used(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    used, kept = {y.name for y in graph.output}, onnx.GraphProto()
    for node in reversed(nodes):
        if not used.isdisjoint(node.output):
            used.update(reads(node))
            kept.node.append(node)
    graph.ClearField("node")
    graph.node.extend(reversed(kept.node))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
