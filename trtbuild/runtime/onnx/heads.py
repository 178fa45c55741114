"""From a detector's own outputs to a head plan's: corners in the input's pixels, and probabilities, in FP32."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtbuild.core.bundle.adapter import Adapter
from trtbuild.core.bundle.head import HEAD_TENSORS, Head
from trtbuild.core.bundle.manifest import TensorInfo
from trtbuild.runtime.onnx.session import OnnxExecutor
from trtbuild.runtime.onnx.writer import Writer
from trtbuild.runtime.tensors import Outputs

BOXES, SCORES, _, EXTRAS = HEAD_TENSORS
PROTOTYPES = "prototypes"


def with_head(original: ir.Model, adapter: Adapter, head: Head, size: tuple[int, int]) -> ir.Model:
    """A copy that ends in the head's tensors. Only YOLOX's grid is tied to `size`."""
    model = original.clone()
    graph, write = model.graph, Writer(model, "head")
    own = {y.name: y for y in graph.outputs}
    rows = write.as_float(own[adapter.output])
    if adapter.transposed:
        rows = write("Transpose", rows, perm=[0, 2, 1])
    if adapter.box_output:
        boxes, rest = write.as_float(own[adapter.box_output]), rows
    else:
        boxes, rest = write.part(rows, 2, 0, 4), write.part(rows, 2, 4)
    scores, used = _probabilities(write, rest, adapter)
    outputs = {BOXES: _corners(write, boxes, adapter, graph.inputs[0], size), SCORES: scores}
    if head.extra:
        outputs[EXTRAS] = write("Reshape", write.part(rest, 2, used), [0, 0, *head.extra_shape])
    if adapter.prototypes:
        outputs[PROTOTYPES] = write("Identity", write.as_float(own[adapter.prototypes]))
    graph.outputs.clear()
    for name, x in ir.convenience.create_value_mapping(graph).items():
        if name in outputs:
            x.name = f"{name} of the file"
    for name, y in outputs.items():
        y.name, y.type = name, ir.TensorType(ir.DataType.FLOAT)
    graph.outputs.extend(outputs.values())
    return RemoveUnusedNodesPass()(model).model


class HeadOnCpu:
    """The same nodes alone, for outputs that the model has already given."""

    def __init__(self, image: TensorInfo, adapter: Adapter, head: Head, size: tuple[int, int]) -> None:
        ranks = {adapter.output: 3, adapter.box_output: 3, adapter.prototypes: 4}
        self._image, self._names = image.name, [name for name in ranks if name]
        pixels = ir.val("image", ir.DataType.from_numpy(np.dtype(image.dtype)), ir.Shape([None] * 4))
        inputs = [ir.val(f"own {x}", ir.DataType.FLOAT, ir.Shape([None] * ranks[x])) for x in self._names]
        nodes = [ir.node("Identity", [x], outputs=[ir.Value(name=f"{x.name} read")]) for x in inputs]
        outputs = [node.outputs[0] for node in nodes]
        graph = ir.Graph([pixels, *inputs], outputs, nodes=nodes, opset_imports={"": 17}, name="head")
        roles = ("output", "box_output", "prototypes")
        renamed = adapter.model_copy(
            update={x: f"own {name} read" for x in roles if (name := getattr(adapter, x))}
        )
        self._executor = OnnxExecutor(with_head(ir.Model(graph, ir_version=8), renamed, head, size))

    def __call__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Outputs:
        own = {f"own {name}": np.asarray(outputs[name], np.float32) for name in self._names}
        return self._executor.infer({"image": inputs[self._image], **own})

    def after(self, run: Callable[[Any], Mapping[str, Any]]) -> Callable[[Any], Outputs]:
        return lambda inputs: self(inputs, run(inputs))


def _probabilities(write: Writer, columns: ir.Value, adapter: Adapter) -> tuple[ir.Value, int]:
    """And how many of the columns they come from."""
    classes = adapter.classes
    if adapter.ranked:  # Equal takes no floats before opset 11
        labels = write("Cast", write.part(columns, 2, 1, 2), to=ir.DataType.INT32)
        chosen = write("Equal", labels, np.arange(classes, dtype=np.int32).reshape(1, 1, -1))
        return write("Mul", write.part(columns, 2, 0, 1), write.as_float(chosen)), 2
    if adapter.activation == "softmax":
        return write.part(write("Softmax", columns, axis=2), 2, 0, classes), classes + 1
    used = adapter.objectness + classes
    scores = write.part(columns, 2, 0, used)
    if adapter.activation == "sigmoid":
        scores = write("Sigmoid", scores)
    if adapter.objectness:
        scores = write("Mul", write.part(scores, 2, 0, 1), write.part(scores, 2, 1))
    return scores, used


def _corners(
    write: Writer, boxes: ir.Value, adapter: Adapter, image: ir.Value, size: tuple[int, int]
) -> ir.Value:
    if not adapter.corners:
        centres, sides = write.part(boxes, 2, 0, 2), write.part(boxes, 2, 2)
        if adapter.strides:
            cells = _cells(size, adapter.strides)[None]
            centres = write("Mul", write("Add", centres, cells[..., :2]), cells[..., 2:])
            sides = write("Mul", write("Exp", sides), cells[..., 2:])
        half = write("Mul", sides, 0.5)
        boxes = write("Concat", write("Sub", centres, half), write("Add", centres, half), axis=2)
    if adapter.relative:
        top = 1 if image.dtype == ir.DataType.UINT8 else 2  # NHWC or NCHW
        extent = write("Gather", write("Shape", image), [top + 1, top] * 2)
        boxes = write("Mul", boxes, write.as_float(extent))
    return boxes


def _cells(size: tuple[int, int], strides: tuple[int, ...]) -> NDArray[np.float32]:
    """Each anchor's column, row and stride."""
    cells = [(x, y, step) for step in strides for y in range(size[0] // step) for x in range(size[1] // step)]
    return np.array(cells, np.float32)
