"""Whether separate requests may share a batch. Whatever is not known to be safe is not."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from trtbuild.builder.frontends.onnx.nodes import attribute, constants, names, reads, subgraphs
from trtbuild.builder.graph import Shape
from trtbuild.core.bundle.manifest import TensorInfo
from trtbuild.core.errors import InputError
from trtbuild.runtime.onnx.session import OnnxExecutor

Constants = Mapping[str, ir.TensorProtocol]

_ELEMENTWISE = (
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Div", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu", "Greater",
    "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Less", "Log", "Max", "Min", "Mish", "Mul", "Neg", "Not",
    "Or", "Pow", "PRelu", "Reciprocal", "Relu", "Selu", "Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh", "Where",
)  # fmt: skip
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_PER_ROW = (
    "AveragePool", "Conv", "ConvTranspose", "DepthToSpace", "GlobalAveragePool", "GlobalMaxPool",
    "GroupNormalization", "InstanceNormalization", "LRN", "SpaceToDepth",
)  # fmt: skip
_DEFAULT_AXES = {
    "ArgMax": 0, "ArgMin": 0, "Concat": 0, "Gather": 0, "LayerNormalization": -1, "LogSoftmax": -1, "Softmax": -1,
    "Split": 0, "TopK": -1,
}  # fmt: skip


def rows_are_independent(model: ir.Model, inputs: Sequence[TensorInfo], most: int) -> bool:
    """True only if row i of each output depends on row i of the inputs alone."""
    if most == 1 or any((x.min_shape[:1], x.max_shape[:1]) != ((1,), (most,)) for x in inputs):
        return False
    try:
        measured = _measure(model, inputs, most)
    except InputError:
        return False
    graph, shapes = model.graph, measured[2, 0]
    batched, fixed = {x.name for x in inputs}, constants(graph)
    counting: set[str] = set()  # tensors that may hold the batch's size
    whole_shapes: dict[str, int] = {}  # those that are a batched tensor's shape, with its rank
    for node in graph:
        sources, results = _slots(node), names(node.outputs)
        if node.op_type == "Shape" and sources[0] in batched:
            if attribute(node, "start", 0) < 1:
                counting.update(results)
            if not node.attributes:
                whole_shapes[results[0]] = len(shapes[sources[0]])
        elif batched.isdisjoint(reads(node)):
            if not counting.isdisjoint(reads(node)) and not _drops_the_batch(node, whole_shapes, fixed):
                counting.update(results)
        else:
            # A target shape may hold the batch's size: the result's shape shows what came of it.
            operands = sources[: 1 if node.op_type in _RESHAPES else 3 if node.op_type == "Resize" else None]
            rows_stay = all(
                own[y][:1] == (rows,) and (corner or own[y][1:] == shapes[y][1:])
                for (rows, corner), own in measured.items()
                for y in results
            )
            flags = [name in batched for name in sources]
            if not (rows_stay and counting.isdisjoint(operands) and _keeps_rows(node, flags, shapes, fixed)):
                return False
            batched.update(results)
    return batched.issuperset(names(graph.outputs))


def _measure(
    model: ir.Model, inputs: Sequence[TensorInfo], most: int
) -> dict[tuple[int, int], dict[str, Shape]]:
    """Every tensor's shape, by batch and corner of the profile. ONNX's own inference leaves too many open."""
    probe = model.clone()
    graph = probe.graph
    values = [*graph.inputs, *(y for node in graph for y in node.outputs if y.name)]
    graph.outputs[:] = [ir.Value(name=f"trtbuild shape {index}") for index in range(len(values))]
    graph.extend(
        [ir.node("Shape", [x], outputs=[y], name="") for x, y in zip(values, graph.outputs, strict=True)]
    )
    executor = OnnxExecutor(probe)
    weights = {name: tuple(x.shape.numpy()) for name, x in constants(graph).items()}
    cases = {(1, 0), (2, 0), (most, 0)}
    if any(-1 in x.shape[1:] for x in inputs):
        cases |= {(2, 1), (2, 2)}
    measured = {}
    for rows, corner in cases:
        found = executor.probe({x.name: (rows, *x.profile[corner][1:]) for x in inputs}).values()
        measured[rows, corner] = weights | {
            name: tuple(y.tolist()) for name, y in zip(names(values), found, strict=True)
        }
    return measured


def _slots(node: ir.Node) -> list[str]:
    """Its inputs' names, with an empty one for each that is left out."""
    return [str(x.name) if x else "" for x in node.inputs]


def _integers(node: ir.Node, name: str, place: int, fixed: Constants) -> list[int]:
    """An attribute in old opsets, and an input in new ones. Empty unless it is constant."""
    tensor = fixed.get(_slots(node)[place]) if place < len(node.inputs) else None
    return list(attribute(node, name, []) if tensor is None else tensor.numpy().flat)


def _drops_the_batch(node: ir.Node, whole_shapes: Mapping[str, int], fixed: Constants) -> bool:
    """Whether it picks only later axes' sizes from a shape."""
    rank = whole_shapes.get(_slots(node)[0])
    if not rank or not (node.op_type == "Gather" or (node.op_type == "Slice" and len(node.inputs) < 5)):
        return False
    picks = _integers(node, "starts", 1, fixed)
    ends_are_fixed = all(name in fixed for name in _slots(node)[2:])
    return bool(picks) and ends_are_fixed and all(pick > 0 or -rank < pick < 0 for pick in picks)


def _keeps_rows(node: ir.Node, batched: list[bool], shapes: Mapping[str, Shape], fixed: Constants) -> bool:
    op, only_first = node.op_type, not any(batched[1:])
    if subgraphs(node):
        return False
    rank = len(shapes[_slots(node)[0]])
    if op in _ELEMENTWISE or op == "MatMul":
        widest = len(shapes[names(node.outputs)[0]])
        aligned = all(len(shapes[x]) == widest for x, own in zip(_slots(node), batched, strict=True) if own)
        return aligned and (op != "MatMul" or widest > 2 or (only_first and rank == 2))
    if op == "Gather" and batched == [False, True]:
        return bool(attribute(node, "axis", 0) == 0)
    if op in _DEFAULT_AXES:
        return bool(attribute(node, "axis", _DEFAULT_AXES[op]) % rank) and (only_first or op == "Concat")
    if not only_first:
        return False
    if op.startswith("Reduce") or op == "Slice":
        axes = _integers(node, "axes", 3 if op == "Slice" else 1, fixed)
        return bool(axes) and all(axis % rank for axis in axes)
    if op == "Pad":
        pads = _integers(node, "pads", 1, fixed)
        return len(pads) == 2 * rank and len(node.inputs) < 4 and pads[0] == 0
    if op == "Transpose":
        return bool(attribute(node, "perm", [1])[0] == 0)
    if op == "Gemm":
        return not attribute(node, "transA", 0)
    if op == "Resize":
        return bool(attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize")
    if op in ("BatchNormalization", "MaxPool"):  # further outputs are about the whole batch
        return len(node.outputs) == 1 and not attribute(node, "training_mode", 0)
    return op in (*_PER_ROW, *_RESHAPES, "QuantizeLinear", "DequantizeLinear")
