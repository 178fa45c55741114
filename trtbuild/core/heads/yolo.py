"""The YOLO families' heads: one output, with a row for each anchor."""

import math
from collections.abc import Iterator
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
_STRIDES = (*_YOLOX_STRIDES, (4, 8, 16, 32), (16, 32))
_BACKGROUND = 0.005  # a probability of an object is below this in most cells


class Yolo(DetectorFormat):
    """Ultralytics' head, from YOLOv8 on."""

    name = "yolo"
    layout = "[batch, 4 + classes, anchors], or [batch, rows, 6] of corners, score and label"
    preprocessing: ClassVar[dict[str, Any]] = {"fit": "pad"}
    may_have_nms = True

    def recognise(self, outputs: RawOutputs) -> Adapter | None:
        adapter = one_table(outputs, rows_last=True)
        if adapter and outputs.has_metadata and not (adapter.transposed or adapter.ranked):
            return None  # Ultralytics puts the anchors last
        return adapter

    def faults(self, outputs: RawOutputs, adapter: Adapter) -> Iterator[str]:
        yield from super().faults(outputs, adapter)
        quarter = tuple(side // 4 for side in outputs.size)
        if not self.extra and any(shape[2:] == quarter for shape in outputs.shapes.values()):
            yield "a segmenter's prototypes"
        if adapter.ranked:
            return
        if (count := _anchors_of_a_cell(outputs, adapter)) > 1:
            yield f"{count} anchors for each cell"
        first, others = _usual_scores(outputs, adapter)
        if not adapter.transposed and first < _BACKGROUND < others / 4:
            yield "an objectness before its classes"


class YoloSegment(Yolo):
    name, extra = "yolo-seg", "mask_coefficients"
    layout = "[batch, 4 + classes + masks, anchors] and prototypes of [batch, masks, height, width]"


class Yolov5(DetectorFormat):
    name = "yolov5"
    layout = "[batch, anchors, 5 + classes]"
    preprocessing: ClassVar[dict[str, Any]] = {"fit": "pad"}
    thresholds: ClassVar[dict[str, Any]] = {"iou": 0.45, "max_det": 1000}

    def recognise(self, outputs: RawOutputs) -> Adapter | None:
        return one_table(outputs, objectness=True)

    def faults(self, outputs: RawOutputs, adapter: Adapter) -> Iterator[str]:
        yield from super().faults(outputs, adapter)
        if adapter.ranked or _anchors_of_a_cell(outputs, adapter) > 1:
            return
        if adapter.transposed or _lacks_objectness(outputs, adapter):
            yield "one anchor for each cell, and no objectness"
        elif "Exp" in outputs.ops and _anchors_of_a_cell(outputs, adapter):
            yield "one anchor for each cell, whose size is an exponential"


class Yolox(DetectorFormat):
    """YOLOv5's rows. Its usual export leaves out the decoding of the boxes."""

    name = "yolox"
    layout = "[batch, anchors, 5 + classes], with an anchor for each cell at strides 8, 16 and 32"
    preprocessing: ClassVar[dict[str, Any]] = {"fit": "top_left", "channels": "BGR", "divide_by": 1}
    # Its demo has no limit on the detections.
    thresholds: ClassVar[dict[str, Any]] = {"conf": 0.3, "iou": 0.45, "agnostic": True, "max_det": 1000}

    def recognise(self, outputs: RawOutputs) -> Adapter | None:
        adapter = one_table(outputs, objectness=True)
        if adapter is None or adapter.ranked or "Exp" in outputs.ops:
            return adapter
        anchors = outputs.shapes[adapter.output][1 + adapter.transposed]
        height, width = outputs.size
        for strides in _YOLOX_STRIDES:
            if sum((height // step) * (width // step) for step in strides) == anchors:
                return adapter.model_copy(update={"strides": strides})
        return None

    def faults(self, outputs: RawOutputs, adapter: Adapter) -> Iterator[str]:
        yield from super().faults(outputs, adapter)
        if adapter.strides and adapter.table(outputs)[:, 2:4].max() > math.log(max(outputs.size)) + 4:
            yield "boxes in pixels, and not as offsets from their cells"
        if (count := _anchors_of_a_cell(outputs, adapter)) > 1:
            yield f"{count} anchors for each cell"
        if not adapter.ranked and _lacks_objectness(outputs, adapter):
            yield "no objectness"

    def boxes(self, write: Write, rows: RawRows, adapter: Adapter) -> Tensor:
        if not adapter.strides:
            return super().boxes(write, rows, adapter)
        height, width = rows.size
        grid = [(x, y, n) for n in adapter.strides for y in range(height // n) for x in range(width // n)]
        cells, strides = np.split(np.array([grid], np.float32), [2], axis=2)
        centres = write("Mul", write("Add", write.part(rows.boxes, 2, 0, 2), cells), strides)
        return corners(write, centres, write("Mul", write("Exp", write.part(rows.boxes, 2, 2)), strides))


def _anchors_of_a_cell(outputs: RawOutputs, adapter: Adapter) -> int:
    """0 if the rows are of no usual grid."""
    anchors = outputs.shapes[adapter.output][1 + adapter.transposed]
    grids = (sum(math.prod(math.ceil(side / n) for side in outputs.size) for n in each) for each in _STRIDES)
    return min((count for cells in grids for count in (1, 2, 3, 4) if count * cells == anchors), default=0)


def _usual_scores(outputs: RawOutputs, adapter: Adapter) -> tuple[float, float]:
    """The medians of the first score, and of the best of the others.

    Most cells have no object. There an objectness is near 0, but the classes after it are not: they say which
    object it would be.
    """
    scores = adapter.table(outputs)[:, 4 : 4 + adapter.score_columns]
    return float(np.median(scores[:, 0])), float(np.median(scores[:, 1:].max(axis=1, initial=0)))


def _lacks_objectness(outputs: RawOutputs, adapter: Adapter) -> bool:
    return max(_usual_scores(outputs, adapter)) < _BACKGROUND / 10
