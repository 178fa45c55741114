"""What a model that is said to take images may need at either end. Each edit is in place, and returns a note."""

import onnx_ir as ir

from trtbuild.builder.frontends.onnx.nodes import maker
from trtbuild.core.tasks.classify import PROBABILITIES
from trtbuild.runtime.onnx.writer import Writer

_FLOAT = ir.TensorType(ir.DataType.FLOAT)


def take_planar_floats(model: ir.Model) -> str | None:
    """Images are prepared as float32 NCHW or uint8 NHWC."""
    graph, write = model.graph, Writer(model, "image")
    if (
        len(graph.inputs) != 1
        or not len(graph)
        or (old := graph.inputs[0]).shape is None
        or len(old.shape) != 4
    ):
        return None
    is_last, is_half = old.shape[3] == 3 and old.shape[1] != 3, old.dtype == ir.DataType.FLOAT16
    if not (is_half or (is_last and old.dtype == ir.DataType.FLOAT)):
        return None
    order = (0, 3, 1, 2) if is_last else range(4)
    new = ir.Value(name=old.name, type=_FLOAT, shape=ir.Shape([old.shape[axis] for axis in order]))
    write.before = graph[0]
    given = write("Transpose", new, perm=[0, 2, 3, 1]) if is_last else new
    old.replace_all_uses_with(write("Cast", given, to=old.dtype))
    graph.inputs[0] = new
    form = f"{'float16' if is_half else 'float32'} {'NHWC' if is_last else 'NCHW'}"
    return f"The file's input is {form}. The engine's is float32 NCHW, as images are prepared."


def add_probabilities(model: ir.Model, sigmoid: bool) -> str | None:
    """Beside a classifier's one output."""
    graph, write = model.graph, Writer(model, "classes")
    if len(graph.outputs) != 1 or graph.outputs[0].name == PROBABILITIES:
        return None
    scores = write("Flatten", write.as_float(graph.outputs[0]), axis=1)
    if not (ready := gives_probabilities(graph)):
        scores = write("Sigmoid", scores) if sigmoid else write("Softmax", scores, axis=1)
    _give_name(graph, scores, PROBABILITIES)
    scores.type = _FLOAT
    graph.outputs.append(scores)
    how = "a copy" if ready else "the sigmoid" if sigmoid else "the softmax"
    return f"The engine has a further output, {PROBABILITIES}: {how} of {graph.outputs[0].name}."


def gives_probabilities(graph: ir.Graph) -> bool:
    last = maker(graph.outputs[0], through=("Flatten", "Reshape", "Squeeze"))
    return last is not None and last.op_type in ("Softmax", "Sigmoid")


def _give_name(graph: ir.Graph, x: ir.Value, name: str) -> None:
    if clash := ir.convenience.create_value_mapping(graph).get(name):
        clash.name = f"{name} of the file"
    x.name = name
