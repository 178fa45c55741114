"""What a model that is said to take images may need at either end. Each edit is in place, and returns a note."""

from collections.abc import Iterator

import onnx_ir as ir

from trtbuild.builder.frontends.onnx.nodes import constants, maker
from trtbuild.core.heads.format import OutputFormat
from trtbuild.core.tasks import TASKS
from trtbuild.runtime.onnx.writer import Writer

_FLOAT = ir.TensorType(ir.DataType.FLOAT)
_PLANES = (1, 3, 4)
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_KEEP_RANGE = ("Resize", "Transpose", "Slice", "Gather", "Clip")
_SUPPLIED = {"orig_target_sizes": "the width and height of its own input", "pixel_mask": "every pixel"}


def supply_inputs(model: ir.Model) -> Iterator[str]:
    """DETRs' exporters add inputs that follow from the images' shape."""
    graph, write = model.graph, Writer(model, "supplied")
    extras = [x for x in graph.inputs if x.name in _SUPPLIED and x.dtype and x.shape]
    images = [x for x in graph.inputs if x not in extras]
    if len(images) != 1 or len(images[0].shape or ()) != 4 or not len(graph):
        return
    write.before = graph[0]
    for old in extras:
        shape = write("Shape", images[0])
        batch, sides = write.part(shape, 0, 0, 1), [*(old.shape or ())][1:]
        is_fixed = all(isinstance(side, int) for side in sides)
        if old.name == "pixel_mask":
            values, tail = write.constant(1), sides if is_fixed and sides else write.part(shape, 0, 2)
        else:
            values, tail = write("Gather", shape, [3, 2]), [2]
        made = write("Expand", values, write("Concat", batch, tail, axis=0))
        old.replace_all_uses_with(write("Cast", made, to=old.dtype))
        graph.inputs.remove(old)
        yield f"The engine has no input {old.name}, and uses {_SUPPLIED[str(old.name)]}."


def take_planar_floats(model: ir.Model) -> str | None:
    """Images are prepared as float32 NCHW or uint8 NHWC."""
    graph, write = model.graph, Writer(model, "image")
    old = graph.inputs[0] if len(graph.inputs) == 1 and len(graph) else None
    if old is None or old.shape is None or len(old.shape) != 4:
        return None
    is_last, is_half = (
        old.shape[3] in _PLANES and old.shape[1] not in (old.shape[3], 3),
        old.dtype == ir.DataType.FLOAT16,
    )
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


def add_output(model: ir.Model, head: OutputFormat, sigmoid: bool, channels_last: bool) -> str | None:
    """The output that the head's task reads, beside the model's own."""
    graph, write = model.graph, Writer(model, "classes")
    own = {str(y.name): y for y in graph.outputs}
    if head.output in own or not (name := head.chosen(list(own))):
        return None
    if head.is_map:
        y = _unscaled(graph, own[name]) if TASKS[head.task].has_classes else own[name]
        raw, last, name = _map_behind(write, y, name, channels_last)
    else:
        raw, last = write.as_float(own[name]), last_op(own[name])
    made, how = head.finish(write, raw, last, sigmoid)
    if clash := ir.convenience.create_value_mapping(graph).get(head.output):
        clash.name = f"{head.output} of the file"
    made.name, made.type = head.output, _FLOAT
    graph.outputs.append(made)
    return f"The engine has a further output, {head.output}: {how} of {name}."


def _unscaled(graph: ir.Graph, y: ir.Value) -> ir.Value:
    """A mask before it is multiplied to be viewed, as by 255, which would hide where its threshold is."""
    if (node := maker(y, through=_RESHAPES)) and node.op_type == "Mul":
        for x, factor in (node.inputs, node.inputs[::-1]):
            fixed = constants(graph).get(str(factor and factor.name))
            if x and fixed is not None and fixed.size == 1 and fixed.numpy().item() > 0:
                return x if last_op(x, _KEEP_RANGE) in ("Sigmoid", "Greater", "ArgMax") else y
    return y


def _map_behind(write: Writer, y: ir.Value, name: str, channels_last: bool) -> tuple[ir.Value, str, str]:
    """A map with its channels first, its last op, and its name. Labels cannot be scaled, so their scores are taken."""
    node = maker(y, through=_RESHAPES)
    if node and node.op_type in ("ArgMax", "Greater") and (scores := node.inputs[0]):
        y, name = scores, f"the scores behind {name}"
        if node.op_type == "Greater":
            y = write("Sub", *node.inputs)
    raw = write.as_float(y)
    last = last_op(y, _KEEP_RANGE)
    return write("Transpose", raw, perm=[0, 3, 1, 2]) if channels_last else raw, last, name


def last_op(y: ir.Value, through: tuple[str, ...] = ()) -> str:
    """The type of the node that computes an output's values."""
    last = maker(y, through=(*_RESHAPES, *through))
    return last.op_type if last else ""
