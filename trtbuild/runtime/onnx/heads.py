"""From a detector's own outputs to a head plan's: corners in the input's pixels, and probabilities, in FP32."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtbuild.core.bundle.head import HEAD_TENSORS, Head
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.errors import InputError
from trtbuild.core.heads import HEAD_FORMATS
from trtbuild.core.heads.format import Adapter, DetectorFormat, RawRows
from trtbuild.runtime.onnx.session import OnnxExecutor
from trtbuild.runtime.onnx.writer import Writer
from trtbuild.runtime.tensors import Outputs

BOXES, SCORES, _, EXTRAS = HEAD_TENSORS
PROTOTYPES = "prototypes"


def with_head(
    original: ir.Model, head_format: str, adapter: Adapter, head: Head, size: tuple[int, int]
) -> ir.Model:
    """A copy that ends in the head's tensors. Only a format that decodes a grid is tied to `size`."""
    if not isinstance(decoder := HEAD_FORMATS.get(head_format), DetectorFormat):
        raise InputError(
            f"This trtbuild has no detector's head format named {head_format!r:.80}. Upgrade it."
        )
    model = original.clone()
    graph, write = model.graph, Writer(model, "head")
    own = {y.name: y for y in graph.outputs}
    rows = write.as_float(own[adapter.output])
    if adapter.transposed:
        rows = write("Transpose", rows, perm=[0, 2, 1])
    if adapter.label_output:
        columns = (write("Reshape", x, [0, -1, 1]) for x in (rows, write.as_float(own[adapter.label_output])))
        rows = write("Concat", *columns, axis=2)
    if adapter.box_output:
        raw = RawRows(write.as_float(own[adapter.box_output]), rows, size)
    else:
        raw = RawRows(write.part(rows, 2, 0, 4), write.part(rows, 2, 4), size)
    scores, boxes = decoder.scores(write, raw, adapter), decoder.boxes(write, raw, adapter)
    if adapter.relative:
        top = 1 if graph.inputs[0].dtype == ir.DataType.UINT8 else 2  # NHWC or NCHW
        extent = write("Gather", write("Shape", graph.inputs[0]), [top + 1, top] * 2)
        boxes = write("Mul", boxes, write.as_float(extent))
    outputs = {BOXES: boxes, SCORES: scores}
    if head.extra:
        extras = write.part(raw.rest, 2, adapter.score_columns)
        outputs[EXTRAS] = write("Reshape", extras, [0, 0, *head.extra_shape])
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
    """Runs only the nodes that `with_head` adds, on outputs that the model has already given."""

    def __init__(self, manifest: Manifest) -> None:
        image, adapter = manifest.inputs[0], manifest.adapter
        assert adapter and manifest.head_format and manifest.head and manifest.letterbox
        ranks = {adapter.output: 2 if adapter.label_output else 3, adapter.label_output: 2}
        ranks |= {adapter.box_output: 3, adapter.prototypes: 4}
        self._image, self._names = image.name, [name for name in ranks if name]
        pixels = ir.val("image", ir.DataType.from_numpy(np.dtype(image.dtype)), ir.Shape([None] * 4))
        inputs = [ir.val(f"own {x}", ir.DataType.FLOAT, ir.Shape([None] * ranks[x])) for x in self._names]
        graph = ir.Graph([pixels, *inputs], inputs, nodes=[], opset_imports={"": 17}, name="head")
        roles = ("output", "box_output", "label_output", "prototypes")
        renamed = adapter.model_copy(
            update={x: f"own {name}" for x in roles if (name := getattr(adapter, x))}
        )
        bare, size = ir.Model(graph, ir_version=8), manifest.letterbox.size
        self._executor = OnnxExecutor(with_head(bare, manifest.head_format, renamed, manifest.head, size))

    def __call__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Outputs:
        own = {f"own {name}": np.asarray(outputs[name], np.float32) for name in self._names}
        return self._executor.infer({"image": inputs[self._image], **own})

    def after(self, run: Callable[[Any], Mapping[str, Any]]) -> Callable[[Any], Outputs]:
        return lambda inputs: self(inputs, run(inputs))
