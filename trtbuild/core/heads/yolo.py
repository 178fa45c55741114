"""The YOLO families' heads: one output, with a row for each anchor."""

from typing import Any, ClassVar

import numpy as np

from trtbuild.core.heads.format import (
    Adapter,
    DetectorFormat,
    RawOutputs,
    RawRows,
    Tensor,
    Write,
    corners,
    one_table,
)

_YOLOX_STRIDES = ((8, 16, 32), (8, 16, 32, 64))


class Yolo(DetectorFormat):
    """Ultralytics' head, from YOLOv8 on."""

    name = "yolo"
    layout = "[batch, 4 + classes, anchors], or [batch, rows, 6] if it is end to end"
    preprocessing: ClassVar[dict[str, Any]] = {"fit": "pad"}
    may_have_nms = True

    def recognise(self, outputs: RawOutputs) -> Adapter | None:
        adapter = one_table(outputs, rows_last=True)
        if adapter and adapter.ranked:  # a rotated box keeps its centre
            return adapter.model_copy(update={"corners": adapter.corners or outputs.extra != "angles"})
        if adapter and outputs.has_metadata and not adapter.transposed:
            return None  # Ultralytics puts the anchors last
        return adapter


class Yolov5(DetectorFormat):
    name = "yolov5"
    layout = "[batch, anchors, 5 + classes]"
    preprocessing: ClassVar[dict[str, Any]] = {"fit": "pad"}

    def recognise(self, outputs: RawOutputs) -> Adapter | None:
        return one_table(outputs, objectness=True)


class Yolox(DetectorFormat):
    """YOLOv5's rows. Its usual export leaves out the decoding of the boxes."""

    name = "yolox"
    layout = "[batch, anchors, 5 + classes], with an anchor for each cell at strides 8, 16 and 32"
    preprocessing: ClassVar[dict[str, Any]] = {"fit": "pad", "channels": "BGR", "divide_by": 1}

    def recognise(self, outputs: RawOutputs) -> Adapter | None:
        adapter = one_table(outputs, objectness=True)
        if adapter is None or "Exp" in outputs.ops:
            return adapter
        anchors = outputs.shapes[adapter.output][1 + adapter.transposed]
        height, width = outputs.size
        for strides in _YOLOX_STRIDES:
            if sum((height // step) * (width // step) for step in strides) == anchors:
                return adapter.model_copy(update={"strides": strides})
        return None

    def boxes(self, write: Write, rows: RawRows, adapter: Adapter) -> Tensor:
        if not adapter.strides:
            return super().boxes(write, rows, adapter)
        height, width = rows.size
        grid = [(x, y, n) for n in adapter.strides for y in range(height // n) for x in range(width // n)]
        cells, strides = np.split(np.array([grid], np.float32), [2], axis=2)
        centres = write("Mul", write("Add", write.part(rows.boxes, 2, 0, 2), cells), strides)
        return corners(write, centres, write("Mul", write("Exp", write.part(rows.boxes, 2, 2)), strides))
